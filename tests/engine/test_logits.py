import numpy as np
import pytest

from octavo import LLM, AsyncLLM, InvalidRequestError, SamplingParams
from octavo.engine.runtime import runner
from tests.support import oracle
from tests.support.forking import forked_children
from tests.support.tiny_models import VOCAB_SIZE, random_prompts

BOTH = {"return_logits": True, "return_prompt_logits": True}
EDITED = {"seed": 0, "temperature": 0.5, "top_k": 9, "repetition_penalty": 2, "ignore_eos": True}


def assert_logits_match(model, output):
    prompt = output.decoder_prompt_token_ids or output.prompt_token_ids
    source = output.prompt_token_ids if output.decoder_prompt_token_ids else None
    for sample in output.outputs:
        expected = oracle.logits(model, prompt + sample.token_ids, source).numpy()
        np.testing.assert_allclose(output.prompt_logits, expected[: len(prompt)], atol=1e-4)
        np.testing.assert_allclose(sample.logits, expected[len(prompt) - 1 : -1], atol=1e-4)


@pytest.mark.parametrize("model", ["gpt2", "flan-t5"])
@pytest.mark.parametrize(
    "options", [{}, {"max_num_batched_tokens": 7, "num_kv_blocks": 7, "overlap_steps": True}]
)
def test_logits_are_raw_and_whole_cached_or_not(tiny, monkeypatch, model, options):
    monkeypatch.setitem(runner._LOGITS_PER_SLICE, "cpu", 5 * VOCAB_SIZE)
    llm = LLM(tiny(model), dtype="float32", **options)
    prompts = random_prompts(1, 33, 9, 16)
    wanting = SamplingParams(n=2, max_tokens=20, **BOTH, **EDITED)
    for _ in range(2):
        *outputs, silent, last = llm.generate(
            prompts, [wanting, wanting, SamplingParams(), wanting]
        )
        for output in [*outputs, last]:
            assert_logits_match(tiny(model), output)
        assert (silent.prompt_logits, silent.outputs[0].logits) == (None, None)


async def test_logits_cross_the_wire(tiny):
    with forked_children():
        llm = AsyncLLM(tiny("llama"), dtype="float32")
    async with llm:
        outputs = [output async for output in llm.generate("Hi", SamplingParams(**BOTH, **EDITED))]
    assert_logits_match(tiny("llama"), outputs[-1])


def test_too_many_logits_are_refused_at_admission(tiny):
    llm = LLM(tiny("llama"), max_logits_bytes=10 * VOCAB_SIZE * 4)
    [output] = llm.generate([1] * 10, SamplingParams(max_tokens=0, **BOTH))
    assert output.prompt_logits.shape == (10, VOCAB_SIZE)
    for prompt, options, param in [
        ([1] * 11, {"max_tokens": 0}, "return_prompt_logits"),
        ([1], {"max_tokens": 5, "n": 2}, "return_logits"),
        ([1], {"max_tokens": None}, "return_logits"),
    ]:
        with pytest.raises(InvalidRequestError, match="max_logits_bytes") as refusal:
            llm.generate(prompt, SamplingParams(**BOTH, **options))
        assert refusal.value.param == param
