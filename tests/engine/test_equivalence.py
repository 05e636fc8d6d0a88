"""Results match transformers, and do not depend on how the engine got to them."""

import numpy as np
import pytest

from octavo import LLM, SamplingParams
from octavo.engine.runtime.runner import running_on
from tests.support import oracle, peft_oracle
from tests.support.tiny_models import TINY_MODELS, VOCAB_SIZE, random_prompts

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


def workload(model):
    shared, *tails = random_prompts(35, 1, 13, 29)
    prompts = [
        *random_prompts(1, 15, 16, 17, seed=1),
        *(shared + tail for tail in tails),
        shared + tails[0],
    ]
    if "t5" in model:
        prompts = [
            {"prompt_token_ids": p, "decoder_prompt_token_ids": shared[: 5 * i]}
            for i, p in enumerate(prompts)
        ]
    sampling = [
        {"temperature": 0},
        {"seed": 1, "n": 2, "top_p": 0.9},
        {"temperature": 0, "repetition_penalty": 1.5, "frequency_penalty": 0.5},
        {"seed": 2, "top_k": 20, "min_tokens": 5, "stop_token_ids": list(range(0, 250, 12))},
    ]
    params = [
        SamplingParams(
            max_tokens=20 + i,
            logprobs=i % 3,
            prompt_logprobs=(None, 2, 0)[i % 3],
            **sampling[i % 4],
        )
        for i in range(len(prompts))
    ]
    return prompts, params


def featured_workload(folder, max_tokens=9):
    """Beams, a draft, two adapters and a prompt table: prompts, their params and their adapters."""
    [shared], [first, second] = random_prompts(35), peft_oracle.lora_requests(folder)
    table = peft_oracle.prompt_table(folder)
    virtual = {"prompt_token_ids": [*range(VOCAB_SIZE, VOCAB_SIZE + len(table)), *shared]}
    common = {"max_tokens": max_tokens, "logprobs": 1}
    beams = SamplingParams(n=3, beam_width=3, **common)
    seeded = SamplingParams(seed=0, repetition_penalty=1.2, **common)
    jobs = [
        (shared, beams, None),
        (shared, seeded, first),
        (shared[:20], beams, second),
        ({"prompt_token_ids": shared, "draft_token_ids": shared}, seeded, second),
        (virtual | {"prompt_embedding_table": table}, seeded, None),
        (virtual | {"prompt_embedding_table": -table}, beams, first),
    ]
    return [list(column) for column in zip(*jobs, strict=True)]


def generate_all(llm, model):
    """The plain workload's outputs, and the featured one's, from one batch."""
    (prompts, params), (more, more_params, loras) = (
        workload(model),
        featured_workload(llm.config.model),
    )
    loras = [None] * len(prompts) + loras
    outputs = llm.generate(prompts + more, params + more_params, lora_request=loras, use_tqdm=False)
    return outputs[: len(prompts)], outputs[len(prompts) :]


def assert_close(actual, expected):
    for ours, theirs in zip(samples(actual), samples(expected), strict=True):
        assert ours.token_ids == theirs.token_ids
        assert ours.cumulative_logprob == pytest.approx(theirs.cumulative_logprob, abs=1e-3)


def run(folder, model, settings, padded=False):
    with LLM(folder, device="cpu", **settings) as llm:
        if padded:
            with running_on(llm._engine.runner.device):
                llm._engine.runner.capture_graphs()
        (cold, featured_cold), (warm, featured_warm) = (generate_all(llm, model) for _ in range(2))
        return cold + warm, featured_cold + featured_warm, llm._engine.scheduler.stats()


def samples(outputs):
    return [sample for output in outputs for sample in output.outputs]


@pytest.fixture(scope="module", params=TINY_MODELS)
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


@pytest.mark.parametrize("model", ["llama", "gpt2", "flan-t5"])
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
