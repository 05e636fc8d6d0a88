"""Whether the start-up's budget holds on a real allocator, which fragments."""

import torch

from octavo.bench.gpu.models import drain, random_adapter, start_engine, submit
from octavo.engine.sampling_params import SamplingParams

_BUDGET = 16 * 2**30  # so small that the KV cache fills all that is left


def check_peak(device: torch.device) -> str:
    _, total = torch.cuda.mem_get_info()
    share = min(_BUDGET / total, 0.9)
    engine = start_engine("1B", device, dtype="bfloat16", gpu_memory_utilization=share)
    limits = engine.limits
    params = SamplingParams(
        max_tokens=8,
        top_p=0.9,
        repetition_penalty=1.1,
        logprobs=limits.max_logprobs,
        prompt_logprobs=limits.max_logprobs,
        logprobs_mode="processed_logprobs",
    )
    adapters = [random_adapter(engine, limits.max_lora_rank, seed=seed) for seed in range(9)]
    count = engine.runner.rows.count
    prompts = [[index] * (1 + 37 * index % 900) for index in range(count)]
    extras = [
        {"adapter": adapters[index % len(adapters)], "draft_token_ids": [1, 2]}
        for index in range(count)
    ]
    submit(engine, prompts, [params] * count, extras)
    drain(engine)
    peak = torch.cuda.max_memory_reserved()
    seen = f"a peak of {peak / 1e9:.2f} GB, of {share * total / 1e9:.2f} GB allowed"
    assert peak <= share * total, seen
    return seen
