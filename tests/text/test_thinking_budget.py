"""`thinking_token_budget` and waiting grammars in the engine, where a tag is several tokens."""

import re
from dataclasses import replace

import pytest

from octavo import LLM, ConfigError, InvalidRequestError, SamplingParams
from octavo.calls.blocking_loop import run_blocking
from octavo.calls.call import Call
from octavo.text.markup import THINK
from octavo.text.reasoning import Thinking, block_after

OPEN = "Hi <think>"
DIGITS = {"regex": "[0-9]{4}"}


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny("llama"), device="cpu")


def samples(llm, prompt, **settings):
    params = SamplingParams(**{"seed": 0, "max_tokens": 40} | settings)
    return llm.generate(prompt, params, use_tqdm=False)[0].outputs


def ids(llm, text):
    return llm.get_tokenizer().encode(text, add_special_tokens=False)


@pytest.mark.parametrize("budget", [0, 5])
def test_the_tag_is_forced_after_tokens_that_are_unchanged(llm, budget):
    [free] = samples(llm, OPEN, ignore_eos=True)
    [cut] = samples(llm, OPEN, ignore_eos=True, thinking_token_budget=budget)
    assert cut.token_ids[: budget + 8] == free.token_ids[:budget] + ids(llm, "</think>")
    assert "</think>" not in cut.text.partition("</think>")[2]


@pytest.mark.parametrize(
    "prompt", ["Hi", "<think>a</think>\n", "<think>a</think> b", "<think></s>"]
)
def test_a_budget_changes_nothing_outside_reasoning(llm, prompt):
    assert samples(llm, prompt, thinking_token_budget=0) == samples(llm, prompt)


def test_a_grammar_waits_whether_or_not_the_model_opens_the_tag(llm):
    structure = {"regex": "<t?[0-9]|[0-9]"}  # it may begin like the tag
    found = samples(
        llm, "Hi", n=300, temperature=9, thinking_token_budget=1, structured_outputs=structure
    )
    for sample in found:
        assert re.fullmatch(r"(?s)(<think>.?</think>)?(<t?[0-9]|[0-9])", sample.text)
    assert {sample.text[:2] for sample in found} > {"<t", "<1", "7"}


def test_an_opening_tag_of_several_tokens_is_followed(llm):
    bias = dict.fromkeys(ids(llm, "<"), 30)
    [sample] = samples(
        llm, "Hi", thinking_token_budget=0, structured_outputs=DIGITS, logit_bias=bias
    )
    assert re.fullmatch(r"<think></think>[0-9]{4}", sample.text)


def test_drafts_beams_and_a_failover_give_the_same(llm):
    settings = {"thinking_token_budget": 3, "structured_outputs": DIGITS}
    [plain] = samples(llm, OPEN, **settings)
    assert re.fullmatch(r"(?s).{0,3}</think>[0-9]{4}", plain.text)
    for draft in (plain.token_ids, [*plain.token_ids[:11], *ids(llm, "abc")]):
        [drafted] = samples(llm, {"prompt": OPEN, "draft_token_ids": draft}, **settings)
        assert (drafted, drafted.num_accepted_tokens >= 11) == (plain, True)
    for beam in samples(llm, OPEN, n=2, beam_width=2, **settings):
        assert beam.token_ids[3:11] == ids(llm, "</think>")

    request = llm._requests.build("r", OPEN, SamplingParams(seed=0, max_tokens=40, **settings))
    for count in (2, 6, 12):
        call = Call([replace(request, resumed={0: plain.token_ids[:count]})])
        run_blocking(call, llm._engine, None, llm._local._guide_for, lambda _: None)
        [(_, rest)] = call.take().deltas
        assert rest.token_ids == plain.token_ids[count:]


def test_a_named_parser_makes_raw_grammars_wait(tiny, llm):
    assert samples(llm, OPEN, structured_outputs=DIGITS)[0].text.isdigit()
    named = LLM(tiny("llama"), device="cpu", reasoning_parser="qwen3")
    [waiting] = samples(named, OPEN, structured_outputs=DIGITS, max_tokens=5)
    assert waiting.token_ids == samples(llm, OPEN, max_tokens=5, min_tokens=5)[0].token_ids

    with pytest.raises(InvalidRequestError, match="needs a reasoning_parser"):
        samples(LLM(tiny("llama"), reasoning_parser="none"), OPEN, thinking_token_budget=1)
    with pytest.raises(ConfigError, match="tool_call_parser 'pythonic' is not supported"):
        LLM(tiny("llama"), tool_call_parser="pythonic")


@pytest.mark.parametrize(
    ("pieces", "count"),
    [("<think>|a|b|</think>|c", 2), ("\n<|think|>a|b.</|think|>\n|c", 1), ("<|b|</think>", 0)],
)
def test_only_tokens_between_the_tags_count(pieces, count):
    thinking = Thinking.at_start(block_after(THINK, ""))
    for piece in pieces.split("|"):
        thinking.advance(piece.encode())
    assert (thinking.num_tokens, thinking.phase) == (count, "answer")
