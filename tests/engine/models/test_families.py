"""Each family against transformers and PEFT, with contexts beyond its sliding window."""

import pytest

from octavo import LLM, LoRARequest, SamplingParams
from tests.support import oracle, peft_oracle
from tests.support.forking import forked_children
from tests.support.tiny_models import FAMILIES, VARIANTS, random_prompts

[LONG] = random_prompts(37)
PROMPTS = [LONG, LONG[:3], [*LONG[:33], 7]]
WAYS = {
    "cpu": {"max_num_batched_tokens": 11},
    "reference": {"kernel_backend": "reference", "max_num_batched_tokens": 11},
    "triton": {
        "kernel_backend": "triton",
        "max_num_batched_tokens": 24,
        "device": "auto",
        "max_loras": 1,
    },
    "two ranks": {"tensor_parallel_size": 2, "max_num_batched_tokens": 11},
}
CASES = [
    *((family, way) for family in FAMILIES for way in ("cpu", "reference")),
    *(
        pytest.param(f, way, marks=pytest.mark.slow)
        for f in FAMILIES
        for way in ("triton", "two ranks")
    ),
    *((variant, "cpu") for variant in VARIANTS),
]


@pytest.mark.parametrize(("model", "way"), CASES)
def test_tokens_logprobs_and_lora(tiny, tmp_path, model, way):
    folder = tiny(model)
    count = 2 if way == "triton" else 12
    params = SamplingParams(temperature=0, max_tokens=count, logprobs=2, prompt_logprobs=1)
    adapted = peft_oracle.with_lora(folder)
    adapted.save_pretrained(tmp_path)
    options = {"device": "cpu", "dtype": "float32", "max_model_len": 64} | WAYS[way]
    with forked_children(), LLM(folder, **options) as llm:
        loras = [None, LoRARequest("a", 1, tmp_path), None]
        cold, tuned, cached = llm.generate(PROMPTS, params, lora_request=loras)

    assert cached.num_cached_tokens == 32
    for output in (cold, cached):
        assert output.outputs[0].token_ids == oracle.greedy(folder, output.prompt_token_ids, count)
        oracle.assert_logprobs_match(folder, output, tolerance=2e-4)
    [sample] = tuned.outputs
    expected = peft_oracle.logprobs(adapted, PROMPTS[1], sample.token_ids)
    assert sample.logprobs.arrays.logprobs[:, 0].tolist() == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize("model", [*FAMILIES, "opt-350m"])
def test_bfloat16_rounds_about_as_little_as_transformers(tiny, model):
    [output] = LLM(tiny(model), dtype="bfloat16").generate(LONG, SamplingParams(seed=0, logprobs=1))
    tolerance = 1.5 * oracle.rounding_error(tiny(model), output, "bfloat16")
    oracle.assert_logprobs_match(tiny(model), output, tolerance)
