import numpy as np
import pytest

from octavo import LLM, SamplingParams
from tests.support import oracle
from tests.support.names import CAT, FLAN_T5, GPT2, HOUSE, SMOL, T5

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("several_threads")]

STORY = (
    "summarize: The lighthouse keeper climbed the stairs each night, trimmed the wick, and wrote"
    " the weather in a ledger that nobody had asked him to keep. After forty years the ledger"
    " filled nine shelves, and a visiting scientist found in it the one record of the great storms."
)
PROMPTS = [CAT, HOUSE, "Hi", STORY, STORY + " What did the keeper write?", STORY * 3]
PARAMS = SamplingParams(temperature=0, max_tokens=24, logprobs=3, prompt_logprobs=1)


@pytest.mark.parametrize("model", [GPT2, SMOL, T5, FLAN_T5])
def test_float32_matches_transformers(model):
    with LLM(model, dtype="float32") as llm:
        runs = {"alone": []}
        for prompt in PROMPTS:
            runs["alone"] += llm.generate(prompt, PARAMS)
            llm.reset_prefix_cache()
        runs["ragged"] = llm.generate(PROMPTS, PARAMS)
        runs["cached"] = llm.generate(PROMPTS, PARAMS)
    with LLM(model, dtype="float32", max_num_batched_tokens=13) as llm:
        runs["chunked"] = llm.generate(PROMPTS, PARAMS)
    longest = max(len(output.prompt_token_ids) for output in runs["alone"])
    with LLM(
        model, dtype="float32", block_size=4, num_kv_blocks=(longest + 32) // 4, overlap_steps=True
    ) as llm:
        runs["preempted"] = llm.generate(PROMPTS * 3, PARAMS)
        assert llm._engine.scheduler.stats().num_preemptions > 0
    assert runs["cached"][-1].num_cached_tokens > longest - 17

    for output in runs["alone"]:
        oracle.assert_greedy(model, output, PARAMS.max_tokens)
    expected = [output.outputs[0].token_ids for output in runs["alone"]]
    for name, outputs in runs.items():
        repeats = len(outputs) // len(expected)
        assert [output.outputs[0].token_ids for output in outputs] == expected * repeats, name
        for output in outputs:
            oracle.assert_logprobs_match(model, output, tolerance=1e-3)


def test_flan_t5_does_not_overflow_float16():
    [half], [full] = (
        LLM(FLAN_T5, dtype=dtype).generate(HOUSE, PARAMS) for dtype in ("float16", "float32")
    )
    assert half.outputs[0].token_ids == full.outputs[0].token_ids
    chosen = [output.outputs[0].logprobs.arrays.logprobs[:, 0] for output in (half, full)]
    np.testing.assert_allclose(*chosen, atol=0.03)
