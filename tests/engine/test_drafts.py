import pytest

from octavo import LLM, InvalidRequestError, SamplingParams
from tests.support.tiny_models import VOCAB_SIZE, random_prompts

[PROMPT, WRONG] = random_prompts(14, 40)


@pytest.fixture(scope="module", params=["llama", "t5"])
def llm(request, tiny):
    return LLM(tiny(request.param), device="cpu", overlap_steps=request.param == "llama")


def generate(llm, draft, **settings):
    """The first sample, and the number of steps that it took."""
    params = SamplingParams(**{"max_tokens": 30, "ignore_eos": True, "logprobs": 2} | settings)
    before = llm._engine.scheduler.stats().num_steps
    [output] = llm.generate({"prompt_token_ids": PROMPT, "draft_token_ids": draft}, params)
    return output.outputs[0], llm._engine.scheduler.stats().num_steps - before


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0, "frequency_penalty": 1},
        {"seed": 1, "top_p": 0.9, "repetition_penalty": 1.3},
    ],
    ids=["greedy", "seeded"],
)
def test_a_draft_changes_only_the_number_of_steps(llm, settings):
    plain, plain_steps = generate(llm, None, **settings)
    right = plain.token_ids
    drafts = {
        "right": (right + WRONG, 29, 1),
        "wrong": (WRONG, 0, plain_steps),
        "half right": (right[:15] + WRONG, 15, 15),
    }
    for name, (draft, num_accepted, num_steps) in drafts.items():
        sample, steps = generate(llm, draft, **settings)
        assert (sample, sample.num_accepted_tokens, steps) == (plain, num_accepted, num_steps), name
        assert sample.num_draft_tokens >= 29

    edited, steps = generate(llm, [*right[:10], 0, *right[11:]], **settings)
    assert (edited, steps < 8) == (plain, True)  # it finds its place in the draft again

    letter = next(c for c in plain.text[3:] if c.isascii())
    for stop in ({"stop_token_ids": [right[7]]}, {"stop": letter}):
        stopped, _ = generate(llm, None, **settings, **stop)
        assert stopped.finish_reason == "stop"
        assert generate(llm, right, **settings, **stop)[0] == stopped


@pytest.mark.parametrize("overlap", [False, True])
def test_prompt_lookup_saves_steps_on_repetition(tiny, overlap):
    llm = LLM(tiny("gpt2"), device="cpu", prompt_lookup_tokens=8, overlap_steps=overlap)
    sample, steps = generate(llm, None, logit_bias={7: 100})
    assert sample.token_ids == [7] * 30
    assert (sample.num_accepted_tokens > 18, steps < 12) == (True, True)


@pytest.mark.parametrize(
    ("draft", "settings"), [([VOCAB_SIZE], {}), ([-1], {}), ([1], {"beam_width": 2})]
)
def test_a_bad_draft_is_refused(llm, draft, settings):
    with pytest.raises(InvalidRequestError, match="draft_token_ids"):
        generate(llm, draft, **settings)
