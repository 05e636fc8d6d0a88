import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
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


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(403 if "gated" in self.path else 404)
        self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound")
        self.end_headers()

    do_GET = do_HEAD


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gated", "accept its terms"),
        ("missing", "no such model"),
        ("unreachable", "could not be reached"),
    ],
)
def test_a_model_that_cannot_be_fetched_is_one_message(tmp_path, name, message):
    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        env["HF_HUB_OFFLINE"] = str(int(name == "unreachable"))  # without its 23 s of retries
        command = [sys.executable, "-m", "octavo", "generate", f"a/{name}", "Hi"]
        result = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
        hub.shutdown()
    [_, error] = result.stderr.splitlines()
    assert (result.returncode, error.startswith("error: "), message in error) == (1, True, True)
