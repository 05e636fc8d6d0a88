import json

from typer.testing import CliRunner

from octavo import LLM, SamplingParams
from octavo.cli.main import app


def generate(*arguments, **options):
    result = CliRunner().invoke(app, ["generate", *arguments], catch_exceptions=False, **options)
    assert result.exit_code == 0
    return result.stdout


def test_text_and_json_are_llms(tiny):
    flags = ["--temperature", "1", "--seed", "3", "--max-tokens", "5", "--block-size", "4"]
    [expected] = LLM(tiny("llama"), block_size=4).generate(
        "Hi", SamplingParams(seed=3, max_tokens=5, logprobs=1)
    )
    sample = expected.outputs[0]

    assert generate(tiny("llama"), "-", *flags, input="\ufeffHi") == sample.text + "\n"
    printed = json.loads(generate(tiny("llama"), "Hi", *flags, "--json", "--logprobs", "1"))
    assert printed["prompt_token_ids"] == expected.prompt_token_ids
    assert printed["outputs"][0]["token_ids"] == sample.token_ids
    assert printed["outputs"][0]["logprobs"] == sample.logprobs.to_json()


def test_chat_applies_the_template(tiny):
    assert (
        json.loads(generate(tiny("llama"), "Hi", "--chat", "--json"))["prompt"]
        == "<s>user: Hi\nassistant:"
    )
