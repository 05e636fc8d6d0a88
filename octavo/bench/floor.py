"""The least time in which this machine could run some jobs exactly."""

import time
from collections.abc import Callable
from os.path import commonprefix
from typing import Any

import torch
import transformers

from octavo.bench.workloads import Job


def floor_seconds(model: str, jobs: list[Job]) -> float:
    """Matrix products at torch's best rate, or else one read of the stored weights per step.

    Shared prefixes count once. Attention and everything else count as free.
    """
    config = transformers.AutoConfig.from_pretrained(model)
    per_input, per_output = _products(config)
    head = config.vocab_size * config.hidden_size
    prompts = sorted(job.prompt for job in jobs)
    shared = sum(len(commonprefix(pair)) for pair in zip(prompts, prompts[1:], strict=False))  # noqa: RUF071, RUF007
    inputs, outputs = sum(map(len, prompts)) - shared, sum(job.new_tokens for job in jobs)
    operations = 2 * (inputs * per_input + outputs * per_output + (outputs or inputs) * head)
    num_bytes = (
        max(job.new_tokens for job in jobs)
        * (per_output + head)
        * (config.dtype or torch.float32).itemsize
    )

    square, long = torch.randn(2048, 2048), torch.ones(2**28)
    operations_per_s = 2 * len(square) ** 3 / _best_time(lambda: square @ square)
    return max(operations / operations_per_s, num_bytes / long.nbytes * _best_time(long.sum))


def _products(config: Any) -> tuple[int, int]:
    """The weights that a prompt's token meets, and those that a new token meets."""
    with torch.device("meta"):
        parameters = transformers.AutoModel.from_config(config).named_parameters()
    sizes = {n: p.numel() for n, p in parameters if p.ndim == 2 and any(map(str.isdigit, n))}
    if not config.is_encoder_decoder:
        return sum(sizes.values()), sum(sizes.values())
    once = ("encoder.", "EncDecAttention.k", "EncDecAttention.v")
    encoding = sum(size for name, size in sizes.items() if any(part in name for part in once))
    return encoding, sum(sizes.values()) - encoding


def _best_time(run: Callable[[], object]) -> float:
    times = []
    for _ in range(10):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)
