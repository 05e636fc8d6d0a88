"""The host tier under real models. test_random_traffic.py checks every copy with a fake one."""

import numpy as np
import pytest

from octavo import LLM, SamplingParams
from octavo.engine.config import EngineConfig
from octavo.engine.errors import ConfigError
from octavo.engine.runtime import host_cache
from tests.support import oracle
from tests.support.forking import forked_children
from tests.support.tiny_models import random_prompts

SMALL = {"dtype": "float32", "block_size": 4, "num_kv_blocks": 10, "max_num_seqs": 1}
PROMPTS = random_prompts(*[25] * 6)  # four times the pool
SCORED = SamplingParams(temperature=0, max_tokens=3, logprobs=1, prompt_logprobs=2, ignore_eos=True)


def run(llm):
    return llm.generate(PROMPTS, SCORED, use_tqdm=False)


def cached(outputs):
    return [output.num_cached_tokens for output in outputs]


def assert_same(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.outputs[0].token_ids == theirs.outputs[0].token_ids
        for scores in (lambda each: each.prompt_logprobs, lambda each: each.outputs[0].logprobs):
            np.testing.assert_array_equal(
                scores(ours).arrays.logprobs, scores(theirs).arrays.logprobs
            )


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("llama", {}),
        ("llama", {"kv_cache_dtype": "fp8"}),
        ("llama", {"overlap_steps": True}),
        pytest.param("llama", {"tensor_parallel_size": 2}, marks=pytest.mark.slow),
        ("gemma3", {}),
        ("qwen3.5", {}),
    ],
)
def test_evicted_prefixes_come_back_with_their_scores(tiny, monkeypatch, model, options):
    monkeypatch.setattr(host_cache, "_CHUNK_BYTES", 2**14)
    monkeypatch.setattr(host_cache, "_STAGING_BYTES", 2**13)
    with forked_children(), LLM(tiny(model), kv_offloading_size=0.01, **SMALL, **options) as llm:
        computed = run(llm)
        loaded = run(llm)
    assert cached(computed) == [0] * 6
    assert cached(loaded) == [24] * 6
    assert_same(loaded, computed)
    if "kv_cache_dtype" not in options:
        oracle.assert_logprobs_match(tiny(model), loaded[0])


def test_an_encoders_output_comes_back(tiny):
    with LLM(tiny("t5"), kv_offloading_size=0.01, **SMALL) as llm:
        computed = run(llm)
        loaded = run(llm)
    assert cached(loaded) == [25] * 6
    assert_same(loaded, computed)


def test_whatever_empties_the_device_empties_the_host(tiny):
    def nap():
        llm.sleep()
        llm.wake_up()

    with LLM(tiny("llama"), kv_offloading_size=0.01, **SMALL) as llm:
        first = run(llm)
        for empty in (llm.reset_prefix_cache, lambda: llm.update_weights(tiny("llama")), nap):
            empty()
            assert cached(run(llm)) == [0] * 6
        loaded = run(llm)
    assert cached(loaded) == [24] * 6
    assert_same(loaded, first)


def test_the_size_is_the_sum_of_all_blocks(tiny):
    with LLM(tiny("llama"), kv_offloading_size=0.01, **SMALL) as llm:
        engine = llm._engine
        block_bytes = engine.runner.cache_layout.block_bytes
        assert engine.limits.num_host_blocks == int(0.01 * 2**30 / block_bytes)


@pytest.mark.parametrize("size", [-1, float("nan"), "4", True])
def test_a_size_that_is_no_size(size):
    with pytest.raises(ConfigError, match="kv_offloading_size must be"):
        EngineConfig("model", kv_offloading_size=size)


def test_what_cannot_be_offloaded_is_refused_by_name(tiny, pooling_model):
    for model, options, problem in [
        (tiny("llama"), {"kv_offloading_size": 1e-9}, "is too small"),
        (tiny("llama"), {"kv_offloading_size": 1e6}, "needs 1000000.0 GiB"),
        (tiny("llama"), {"kv_offloading_size": 1, "enable_prefix_caching": False}, "needs enable"),
        (pooling_model("bert", "sequence"), {"kv_offloading_size": 1}, "is not supported for an"),
    ]:
        with pytest.raises(ConfigError, match=f"kv_offloading_size {problem}"):
            LLM(model, **options)
