import copy
import subprocess
import sys

import numpy as np
import pytest

from octavo import LLM, EngineError, InvalidRequestError, SamplingParams
from octavo.text.tokenizer import Tokenizer
from tests.support.tiny_models import BOS, VOCAB_SIZE

GREEDY = SamplingParams(temperature=0, max_tokens=5, logprobs=2, prompt_logprobs=0)


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny("llama"))


def test_every_form_of_prompt_gives_the_same_result(llm):
    ids = llm.get_tokenizer().encode("Hello")
    forms = [
        "Hello",
        {"prompt": "Hello"},
        {"prompt_token_ids": ids},
        ids,
        np.array(ids),
        list(np.array(ids)),
    ]
    outputs = llm.generate(forms, GREEDY) + [llm.generate(form, GREEDY)[0] for form in forms]
    outputs += llm.generate(prompt_token_ids=[ids], sampling_params=GREEDY)
    assert all(output.prompt_token_ids == ids and output.finished for output in outputs)
    assert all(output.outputs == outputs[0].outputs for output in outputs)
    assert llm.generate([]) == []


def test_logprobs_read_as_floats_and_as_objects(llm):
    [output] = llm.generate("Hello", GREEDY)
    sample = output.outputs[0]
    chosen = [
        position[token_id]
        for position, token_id in zip(sample.logprobs, sample.token_ids, strict=True)
    ]
    assert sum(chosen) == pytest.approx(sample.cumulative_logprob)
    assert [(entry.logprob, entry.rank) for entry in chosen] == [
        (float(entry), 1) for entry in chosen
    ]
    assert [next(iter(p.values())).decoded_token for p in output.prompt_logprobs[1:]] == list(
        "Hello"
    )
    assert copy.deepcopy(output) == output
    assert copy.deepcopy(output).prompt_logprobs[-1].popitem()[1].decoded_token == "o"


@pytest.mark.parametrize(
    ("prompt", "params", "param"),
    [
        ("", {}, "prompt"),
        ([], {}, "prompt"),
        ([1, VOCAB_SIZE], {}, "prompt"),
        ([-1], {}, "prompt"),
        ([1.5], {}, "prompt"),
        (None, {}, "prompt"),
        ("\ud800", {}, "prompt"),
        ([1] * 256, {}, "prompt"),
        ({"prompt": "a", "draft_token_ids": [-1]}, {}, "draft_token_ids"),
        ({"prompt": "a", "decoder_prompt_token_ids": [1]}, {}, "decoder_prompt_token_ids"),
        ("a", {"logit_bias": {VOCAB_SIZE: 1}}, "logit_bias"),
        ("a", {"logit_bias": {-1: 1}}, "logit_bias"),
        ("a", {"logit_bias": {1: float("nan")}}, "logit_bias"),
        ("a", {"stop_token_ids": [VOCAB_SIZE]}, "stop_token_ids"),
        ("a", {"stop_token_ids": [-1]}, "stop_token_ids"),
        ("a", {"stop": [""]}, "stop"),
        ("a", {"logprobs": 21}, "logprobs"),
        ("a", {"temperature": float("inf")}, "temperature"),
        ("a", {"top_p": 1.5}, "top_p"),
        ("a", {"n": 0}, "n"),
        ("a", {"seed": 2**64}, "seed"),
        ("a", {"max_tokens": 2.5}, "max_tokens"),
        ("a", {"min_tokens": 17}, "min_tokens"),
        ("a", {"logprobs_mode": "raw"}, "logprobs_mode"),
    ],
)
def test_bad_input_is_named_before_any_work(llm, prompt, params, param):
    changed = SamplingParams()
    vars(changed).update(params)  # as a caller who edits the settings later would
    steps = llm._engine.scheduler.stats().num_steps
    with pytest.raises(InvalidRequestError, match="entry 1 of the batch") as refusal:
        llm.generate(["fine", prompt], [GREEDY, changed])
    assert refusal.value.param == param
    assert llm._engine.scheduler.stats().num_steps == steps


def test_output_ends_with_the_context(llm):
    sample = llm.generate([1] * 250, SamplingParams(max_tokens=100, ignore_eos=True))[0].outputs[0]
    assert (len(sample.token_ids), sample.finish_reason) == (6, "length")
    score_only = SamplingParams(max_tokens=0, prompt_logprobs=0)
    [scored] = llm.generate([1] * 257, score_only)  # the last token needs no position
    assert (len(scored.prompt_logprobs), scored.outputs[0].token_ids) == (257, [])
    with pytest.raises(InvalidRequestError, match="max_model_len"):
        llm.generate([1] * 258, score_only)


def test_truncation_keeps_the_end_of_the_prompt(llm):
    [output] = llm.generate(list(range(260)), SamplingParams(truncate_prompt_tokens=2))
    assert output.prompt_token_ids == [258, 259]


def test_other_containers_are_not_mistaken_for_prompts(llm):
    for call, argument in [(llm.generate, b"Hi"), (llm.chat, None), (llm.chat, {"role": "user"})]:
        with pytest.raises(InvalidRequestError):
            call(argument)


def test_chat_has_one_bos(llm):
    plain, parts = llm.chat(
        [[{"role": "user", "content": c}] for c in ("Hi", [{"type": "text", "text": "Hi"}])]
    )
    assert plain.prompt == "<s>user: Hi\nassistant:"
    assert plain.prompt_token_ids == parts.prompt_token_ids
    assert plain.prompt_token_ids.count(BOS) == 1


def test_without_text_the_decoder_is_never_called(llm, monkeypatch):
    [expected] = copy.deepcopy(llm.generate("Hello", GREEDY))  # copying spells the lazy logprobs
    monkeypatch.delattr(Tokenizer, "decode")
    monkeypatch.delattr(Tokenizer, "token_bytes")
    [output] = llm.generate("Hello", SamplingParams(**vars(GREEDY) | {"detokenize": False}))
    assert output.outputs[0].text == ""
    assert output.outputs[0].logprobs == expected.outputs[0].logprobs
    assert output.prompt_logprobs == expected.prompt_logprobs


def test_without_a_tokenizer(tiny, llm):
    bare = LLM(tiny("llama"), skip_tokenizer_init=True)
    sample = bare.generate([1, 2], GREEDY)[0].outputs[0]
    assert (sample.token_ids, sample.text) == (
        llm.generate([1, 2], GREEDY)[0].outputs[0].token_ids,
        "",
    )
    for prompt, params in [("text", {}), ([1], {"stop": "a"}), ([1], {"bad_words": ["a"]})]:
        with pytest.raises(InvalidRequestError, match="skip_tokenizer_init"):
            bare.generate(prompt, SamplingParams(**params))


def test_an_interrupted_call_leaves_no_unwritten_block_in_the_cache(tiny, llm, monkeypatch):
    def interrupt(plan):
        raise KeyboardInterrupt

    interrupted = LLM(tiny("llama"))
    prompt = list(range(40))
    with monkeypatch.context() as patch:
        patch.setattr(interrupted._engine.runner, "launch", interrupt)
        with pytest.raises(KeyboardInterrupt):
            interrupted.generate(prompt, GREEDY)
    assert (
        interrupted.generate(prompt, GREEDY)[0].outputs == llm.generate(prompt, GREEDY)[0].outputs
    )


def test_a_closed_llm_says_so(tiny):
    with LLM(tiny("llama")) as llm:
        pass
    with pytest.raises(EngineError, match="closed"):
        llm.generate("Hi")


@pytest.mark.slow
def test_llm_runs_without_the_serving_packages(tiny):
    program = f"""
import sys
sys.modules.update(dict.fromkeys(["ray", "pydantic", "grpc", "fastapi", "msgspec"]))
import octavo
assert "torch" not in sys.modules
print(octavo.LLM({tiny("t5")!r}).generate("Hi")[0].finished)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "True\n"


def test_results_are_reported_as_they_finish(llm):
    params = [SamplingParams(max_tokens=count, ignore_eos=True, n=2) for count in (9, 1, 5)]
    seen = []
    outputs = llm.generate(["a", "b", "c"], params, on_result=lambda *pair: seen.append(pair))
    assert seen == [(index, outputs[index]) for index in (1, 2, 0)]

    with pytest.raises(EngineError, match="on_result cannot use"):
        llm.generate("a", on_result=lambda *_: llm.generate("b"))
    assert llm.generate("a")[0].finished
