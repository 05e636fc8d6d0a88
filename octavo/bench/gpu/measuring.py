"""Clocks, and the kernel launches that are timed. On a CPU all is tiny, and times mean nothing."""

from collections.abc import Callable
from typing import Any

import torch
import triton.testing

from octavo.bench.timing import seconds_of
from octavo.kernels.interface import AttentionSpec, CacheShape, Kernels, LinearSpec, PagedLayout

# Llama-3.1-8B's
HEADS = 32
KV_HEADS = 8

_BLOCK_SIZE = 16

Launch = Callable[[], object]


def half_precision(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if device.type == "cuda" else torch.float16


def kernel_time(device: torch.device, launch: Launch) -> float:
    """In seconds: the median of many runs, each with a cold L2 cache."""
    if device.type == "cpu":
        return seconds_of(launch)
    launch()
    graph = torch.cuda.CUDAGraph()  # or a short kernel's time would be Python's
    with torch.cuda.graph(graph):
        launch()
    return float(triton.testing.do_bench(graph.replay, return_mode="median")) / 1e3


def wall_time(device: torch.device, work: Launch) -> float:
    if device.type == "cpu":
        return seconds_of(work)
    torch.cuda.synchronize()
    return seconds_of(work) + seconds_of(torch.cuda.synchronize)


def normal(device: torch.device, *size: int) -> torch.Tensor:
    return torch.randn(size, dtype=half_precision(device), device=device)


def attention_launch(
    kernels: Kernels, device: torch.device, head_dim: int, size: tuple[int, int, int]
) -> Launch:
    """`size` is the number of spans, and each one's queries and keys."""
    spans, query_length, kv_length = size
    width = kv_length // _BLOCK_SIZE
    shape = CacheShape(_BLOCK_SIZE, KV_HEADS, head_dim)
    cache = kernels.allocate_cache(spans * width, shape, half_precision(device), device)
    cache.keys.normal_()
    cache.values.normal_()
    indices: dict[str, Any] = {"dtype": torch.int32, "device": device}
    layout = PagedLayout(
        torch.arange(spans + 1, **indices) * query_length,
        torch.full((spans,), kv_length, **indices),
        torch.randperm(spans * width, **indices).view(spans, width),
        query_length,
    )
    queries = normal(device, spans * query_length, HEADS, head_dim)
    spec = AttentionSpec(head_dim**-0.5)
    return lambda: kernels.attention(queries, cache, layout, spec)


def matmul_launch(kernels: Kernels, device: torch.device, size: tuple[int, int, int]) -> Launch:
    rows, inputs, outputs = size
    dtype = half_precision(device)
    linear = kernels.allocate_linear(LinearSpec(outputs, inputs, False, dtype, dtype, device))
    linear.weight.write(slice(None), normal(device, outputs, inputs))
    x = normal(device, rows, inputs)
    return lambda: linear(x)
