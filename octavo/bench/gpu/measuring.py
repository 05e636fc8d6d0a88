"""Clocks, and the kernel launches that are timed. On a CPU all is tiny, and times mean nothing."""

import math
from collections.abc import Callable
from typing import Any

import torch
import triton.testing

from octavo.bench.timing import seconds_of
from octavo.kernels.interface import (
    AttentionSpec,
    CacheShape,
    Kernels,
    LinearSpec,
    PagedLayout,
    RoutingSpec,
)
from octavo.kernels.packing import PackedParameter, Packing
from octavo.kernels.parameter import DenseParameter, Parameter
from octavo.kernels.recurrence import Decay, ScanLayout, StateShape

# Llama-3.1-8B's
HEADS = 32
KV_HEADS = 8

ROUTING = RoutingSpec(top_k=8, renormalize=True, local_experts=range(128))  # Qwen3-30B-A3B's

STATE_DIM = 128  # Qwen3.5's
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


def share_of_bandwidth(device: torch.device, num_bytes: float, seconds: float) -> str:
    """Of that of a copy, which reads and writes."""
    source = normal(device, 2**29 if device.type == "cuda" else 2**10)
    target = torch.empty_like(source)
    bandwidth = 2 * source.nbytes / kernel_time(device, lambda: target.copy_(source))
    return f"{num_bytes / seconds / bandwidth:.0%} of {bandwidth / 1e9:.0f} GB/s"


def normal(device: torch.device, *size: int) -> torch.Tensor:
    return torch.randn(size, dtype=half_precision(device), device=device)


def attention_launch(
    kernels: Kernels,
    device: torch.device,
    head_dim: int,
    size: tuple[int, int, int],
    cache_dtype: torch.dtype | None = None,
) -> Launch:
    """`size` is the number of spans, and each one's queries and keys."""
    spans, query_length, kv_length = size
    width = kv_length // _BLOCK_SIZE
    shape = CacheShape(_BLOCK_SIZE, KV_HEADS, head_dim)
    dtype = cache_dtype or half_precision(device)
    cache = kernels.allocate_cache(spans * width, shape, dtype, device)
    for tensor in (cache.keys, cache.values):
        tensor.copy_(normal(device, *tensor.shape))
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


def matmul_launch(
    kernels: Kernels,
    device: torch.device,
    size: tuple[int, int, int],
    packing: Packing | None = None,
) -> Launch:
    rows, inputs, outputs = size
    dtype = half_precision(device)
    spec = LinearSpec(outputs, inputs, False, dtype, dtype, device, packing)
    linear = kernels.allocate_linear(spec)
    _randomize(linear.weight)
    x = normal(device, rows, inputs)
    return lambda: linear(x)


def experts_launch(kernels: Kernels, device: torch.device, size: tuple[int, int, int]) -> Launch:
    """Routing, one product and the weighted sum, as `ROUTING` says. `size` starts with tokens."""
    tokens, inputs, outputs = size
    dtype = half_precision(device)
    experts = len(ROUTING.local_experts)
    spec = LinearSpec(outputs, inputs, False, dtype, dtype, device, num_experts=experts)
    linear = kernels.allocate_grouped_linear(spec)
    _randomize(linear.weight)
    x = normal(device, tokens, inputs)
    logits = normal(device, tokens, experts).float()
    count = torch.tensor([tokens], dtype=torch.int32, device=device)

    def launch() -> torch.Tensor:
        routing = kernels.route(logits, ROUTING, count)
        return kernels.combine(linear(x, routing.starts, routing.tokens), routing)

    return launch


def scan_launch(kernels: Kernels, device: torch.device, size: tuple[int, int, int]) -> Launch:
    """The delta rule. `size` is the number of spans, each one's tokens, and the value heads."""
    spans, length, heads = size
    head_dim = STATE_DIM if device.type == "cuda" else 16
    shape = StateShape(heads // 2, head_dim, heads, head_dim, taps=4)
    state = kernels.allocate_states(spans + 1, shape, device)
    state.matrices.normal_()
    slots = torch.arange(spans + 1, dtype=torch.int32, device=device)
    targets = slots.new_zeros((spans, length))
    targets[:, -1] = slots[1:]
    layout = ScanLayout(slots * length, slots[1:], targets.flatten(), length)
    qkv = normal(device, spans * length, shape.channels).float() * head_dim**-0.5
    gates = normal(device, spans * length, 2 * heads)
    decay = Decay(qkv.new_full((heads,), 0.1), qkv.new_zeros(heads))
    return lambda: kernels.delta_rule(qkv, gates, decay, state, layout)


def four_bit(inputs: int) -> Packing:
    """As AWQ and GPTQ usually are."""
    return Packing("int4", math.ceil(inputs / 128), 128, torch.float16, has_zeros=True)


def _randomize(weight: Parameter) -> None:
    """A GPU multiplies zeros faster, since they draw less power."""
    if isinstance(weight, DenseParameter):
        weight.tensor.normal_()
        return
    assert isinstance(weight, PackedParameter)
    weight.codes.tensor.random_(0, 0x7F)  # below FP8's NaN
    weight.scales.tensor.fill_(0.01)
    weight.row_scales.tensor.fill_(1)
    inputs = torch.arange(weight.groups.shape[1], device=weight.groups.device)
    weight.groups[:] = inputs // weight.packing.run % weight.packing.num_groups
