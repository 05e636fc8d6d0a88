"""Results match transformers, and do not depend on how the engine got to them."""

import shutil

import numpy as np
import pytest

from octavo import LLM, SamplingParams
from octavo.engine.runtime.runner import running_on
from tests.support import oracle
from tests.support.tiny_models import TINY_MODELS, edit_config, random_prompts
from tests.support.workloads import assert_close, featured_workload, generate_all, samples

SETTINGS = {
    "plain": {},
    "chunked": {"max_num_batched_tokens": 7},
    "one at a time": {"max_num_seqs": 1, "enable_prefix_caching": False},
    "overlapped": {"overlap_steps": True, "max_num_batched_tokens": 24},
    "preempted": {"num_kv_blocks": 32, "block_size": 5},
    "preempted and overlapped": {
        "num_kv_blocks": 8,
        "overlap_steps": True,
        "max_num_batched_tokens": 19,
    },
    "padded for graphs": {"max_num_seqs": 20, "overlap_steps": True},
    "prompt lookup": {"prompt_lookup_tokens": 4, "overlap_steps": True, "max_loras": 1},
    "reference kernels": {"kernel_backend": "reference"},
}


def run(folder, model, settings, padded=False):
    with LLM(folder, device="cpu", **settings) as llm:
        if padded:
            with running_on(llm._engine.runner.device):
                llm._engine.runner.capture_graphs()
        (cold, featured_cold), (warm, featured_warm) = (generate_all(llm, model) for _ in range(2))
        return cold + warm, featured_cold + featured_warm, llm._engine.scheduler.stats()


MODELS = [
    pytest.param(name, marks=[] if name == "llama" else pytest.mark.slow) for name in TINY_MODELS
]


@pytest.fixture(scope="module", params=MODELS)
def baseline(request, tiny):
    return request.param, *run(tiny(request.param), request.param, {})[:2]


@pytest.mark.parametrize("name", SETTINGS)
def test_results_do_not_depend_on_settings(tiny, baseline, name):
    model, expected, expected_featured = baseline
    outputs, featured, stats = run(tiny(model), model, SETTINGS[name], padded="graphs" in name)

    assert [s.token_ids for s in samples(outputs)] == [s.token_ids for s in samples(expected)]
    assert_close(featured, expected_featured)
    for output in outputs:
        oracle.assert_logprobs_match(tiny(model), output, tolerance=1e-4)
    assert (stats.num_preemptions > 0) == ("preempted" in name or name == "one at a time")
    if "preempted" not in name:  # so small a pool may keep nothing for long
        assert any(output.num_cached_tokens for output in outputs) == (name != "one at a time")
    assert stats.num_used_blocks == 0
    if name != "reference kernels" and "block_size" not in SETTINGS[name]:
        for ours, theirs in zip(samples(outputs), samples(expected), strict=True):
            np.testing.assert_array_equal(
                ours.logprobs.arrays.logprobs, theirs.logprobs.arrays.logprobs
            )


@pytest.mark.parametrize("model", TINY_MODELS)
def test_greedy_tokens_are_transformers(tiny, model):
    prompts = random_prompts(1, 16, 50)
    outputs = LLM(tiny(model), dtype="float32").generate(
        prompts, SamplingParams(temperature=0, max_tokens=30)
    )
    assert [o.outputs[0].token_ids for o in outputs] == [
        oracle.greedy(tiny(model), p, 30) for p in prompts
    ]


@pytest.mark.slow
@pytest.mark.parametrize("model", ["llama", "gpt2", "flan-t5"])
@pytest.mark.filterwarnings("ignore:overflow encountered")  # in padding, which may hold anything
def test_whole_engine_on_triton(tiny, model):
    prompts = random_prompts(3, 21, 18)
    params = SamplingParams(seed=3, max_tokens=4, logprobs=2, prompt_logprobs=1)
    llm = LLM(
        tiny(model),
        dtype="float32",
        kernel_backend="triton",
        max_num_batched_tokens=24,
        max_num_seqs=4,
        max_model_len=64,  # more would only add idle programs for the interpreter to run
    )
    with running_on(llm._engine.runner.device):
        llm._engine.runner.capture_graphs()
    outputs = llm.generate(prompts, params)

    on_cpu = LLM(tiny(model), device="cpu")
    *job, loras = (column[3::2] for column in featured_workload(tiny(model), max_tokens=2))
    assert_close(*(each.generate(*job, lora_request=loras) for each in (llm, on_cpu)))
    expected = on_cpu.generate(prompts, params)
    assert [s.token_ids for s in samples(outputs)] == [s.token_ids for s in samples(expected)]
    for output in outputs:
        oracle.assert_logprobs_match(tiny(model), output, tolerance=1e-4)


@pytest.mark.parametrize("model", ["llama", "gpt2", "flan-t5"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_half_precision_rounds_about_as_little_as_transformers(tiny, model, dtype, backend):
    params = SamplingParams(seed=0, logprobs=2, prompt_logprobs=2)
    llm = LLM(tiny(model), dtype=dtype, kernel_backend=backend)
    for output in llm.generate(random_prompts(5, 40), params):
        tolerance = 1.5 * oracle.rounding_error(tiny(model), output, dtype)
        oracle.assert_logprobs_match(tiny(model), output, tolerance)


@pytest.mark.parametrize("activation", ["gelu", "gelu_new", "relu", "silu"])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("name", ["gpt-neox", "gemma2"])  # plain, and gated
def test_on_a_cpu_neighbours_change_no_bit(tiny, tmp_path, name, dtype, activation):
    folder = shutil.copytree(tiny(name), tmp_path / "model")
    edit_config(folder, hidden_act=activation, hidden_activation=activation)
    # Steps stay below the size from which bfloat16 may go to oneDNN.
    options = {"enable_prefix_caching": False, "max_num_batched_tokens": 100, "num_kv_blocks": 64}
    llm = LLM(folder, device="cpu", dtype=dtype, **options)
    prompts = random_prompts(1, 2, 3, 5, 7, 11, 13, 17, 19)
    params = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, return_logits=True)

    together = llm.generate(prompts, params, use_tqdm=False)
    for prompt, batched in zip(prompts, together, strict=True):
        [alone] = llm.generate(prompt, params, use_tqdm=False)
        assert alone.outputs[0].logits.tobytes() == batched.outputs[0].logits.tobytes()
