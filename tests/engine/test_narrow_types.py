"""Packed experts and the fp8 cache, together with the engine's other features."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from transformers.models.llama import modeling_llama
from transformers.models.llama.modeling_llama import eager_attention_forward

from octavo import LLM, SamplingParams
from octavo.engine.runtime import memory
from tests.support import oracle
from tests.support.forking import forked_children
from tests.support.tiny_models import random_prompts
from tests.support.workloads import assert_close, featured_workload, samples, workload

MODEL = "qwen2-moe-wide"
OPTIONS = {"device": "cpu", "dtype": "float32"}


def run_everything(folder, plain, **options):
    """Scores, beams, drafts, adapters and prompt tables: cold, and then from the cache."""
    prompts, params = workload(MODEL)
    more_prompts, more_params, loras = featured_workload(plain)
    job = (prompts + more_prompts, params + more_params)
    loras = [None] * len(prompts) + loras
    with LLM(folder, **OPTIONS, **options) as llm:
        return [output for _ in range(2) for output in llm.generate(*job, lora_request=loras)]


def test_every_feature_gives_the_results_of_the_unpacked_twin(quantized):
    folder, plain = quantized(MODEL, "awq")
    outputs = run_everything(folder, plain)
    assert any(output.num_cached_tokens and output.prompt_logprobs for output in outputs)
    assert_close(outputs, run_everything(plain, plain))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["awq", "gptq desc_act", "NVFP4", "FP8_DYNAMIC"])
def test_on_a_cpu_neighbours_and_chunks_change_no_bit(quantized, name):
    """Few rows decode weights in registers, and more rows decode them into the cache."""
    runs = [
        run_everything(*quantized(MODEL, name), kv_cache_dtype="fp8", max_num_batched_tokens=tokens)
        for tokens in (5, 512)
    ]
    for few, many in zip(*map(samples, runs), strict=True):
        assert few.token_ids == many.token_ids
        np.testing.assert_array_equal(few.logprobs.arrays.logprobs, many.logprobs.arrays.logprobs)


def attend_to_rounded(module, queries, keys, values, *arguments, **options):
    rounded = (each.to(torch.float8_e4m3fn).float() for each in (keys, values))
    return eager_attention_forward(module, queries, *rounded, *arguments, **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"kernel_backend": "reference"},
        pytest.param({"kernel_backend": "triton", "device": "auto"}, marks=pytest.mark.slow),
        pytest.param({"tensor_parallel_size": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_the_fp8_cache_rounds_keys_and_values_and_nothing_else(tiny, options):
    [prompt] = random_prompts(21)
    params = SamplingParams(max_tokens=1, return_prompt_logits=True)
    options = OPTIONS | {"kv_cache_dtype": "fp8", "max_model_len": 32} | options
    with forked_children(), LLM(tiny("llama"), **options) as llm:
        [output] = llm.generate(prompt, params)

    exact = oracle.logits(tiny("llama"), prompt)
    with patch.object(modeling_llama, "eager_attention_forward", attend_to_rounded):
        rounded = oracle.logits(tiny("llama"), prompt)
    np.testing.assert_allclose(output.prompt_logits, rounded, atol=1e-3)
    assert (rounded - exact).abs().max() > 1e-2


def test_the_fp8_cache_holds_twice_the_tokens_of_a_16_bit_one(tiny, monkeypatch):
    def count_blocks(**options):
        llm = LLM(tiny("llama"), device="cpu", dtype="bfloat16", **options)
        return len(llm._engine.runner.caches[0].keys)

    monkeypatch.setattr(memory, "free_host_memory", lambda: 2**23)
    assert count_blocks(kv_cache_dtype="fp8") == 2 * count_blocks()
