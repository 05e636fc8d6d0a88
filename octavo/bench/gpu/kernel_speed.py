"""The speed of single kernels. On a CPU all is tiny, and the figures mean nothing."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from octavo.bench.gpu.measuring import (
    HEADS,
    KV_HEADS,
    ROUTING,
    STATE_DIM,
    attention_launch,
    experts_launch,
    four_bit,
    half_precision,
    kernel_time,
    matmul_launch,
    normal,
    scan_launch,
    share_of_bandwidth,
)
from octavo.kernels import load_kernels
from octavo.kernels.packing import FP8, Packing

_HEAD_DIM = 128
_DENSE_BACKENDS = (
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
)


def paged_decode_attention(device: torch.device, cache_dtype: torch.dtype | None = None) -> str:
    spans, length = (64, 2048) if device.type == "cuda" else (2, 32)
    seconds = _attention_time(device, (spans, 1, length), cache_dtype)
    itemsize = (cache_dtype or half_precision(device)).itemsize
    read = spans * length * 2 * KV_HEADS * _HEAD_DIM * itemsize
    return f"{seconds * 1e6:.0f} us, {share_of_bandwidth(device, read, seconds)} (target 80%)"


def prefill_attention(device: torch.device) -> str:
    spans, length = (4, 2048) if device.type == "cuda" else (1, 16)
    ours = _attention_time(device, (spans, length, length))
    dense = normal(device, spans, HEADS, length, _HEAD_DIM)
    launch = partial(F.scaled_dot_product_attention, dense, dense, dense, is_causal=True)
    times = []
    for backend in _DENSE_BACKENDS:
        with suppress(RuntimeError), sdpa_kernel(backend):
            times.append(kernel_time(device, launch))
    return f"{ours * 1e6:.0f} us, {min(times) / ours:.2f}x torch's fastest SDPA (target 0.8x)"


def cutoffs(device: torch.device) -> str:
    rows, vocab_size = (256, 128256) if device.type == "cuda" else (1, 1000)
    scores = normal(device, rows, vocab_size).float() * 3
    scores -= scores.amax(dim=1, keepdim=True)
    top_k = torch.full((rows,), 50, dtype=torch.int32, device=device)
    top_p = torch.full((rows,), 0.9, device=device)
    launch = partial(load_kernels("triton", device).cutoffs, scores, top_k, top_p)
    return f"{kernel_time(device, launch) * 1e6:.0f} us for {rows} rows"


def packed_products(device: torch.device) -> str:
    """Llama-3.1-8B's gate and up projections."""
    inputs, outputs = (4096, 28672) if device.type == "cuda" else (128, 32)
    kernels = load_kernels("triton", device)
    packings = {"int4": four_bit(inputs), "int8": Packing("int8"), "fp8": Packing("fp8")}
    lines = []
    for rows in (1, 32, 2048) if device.type == "cuda" else (1,):
        launch = partial(matmul_launch, kernels, device, (rows, inputs, outputs))
        plain = kernel_time(device, launch())
        times = {name: kernel_time(device, launch(each)) for name, each in packings.items()}
        speeds = ", ".join(f"{name} {plain / seconds:.2f}x" for name, seconds in times.items())
        lines.append(f"{rows} rows: cuBLAS {plain * 1e6:.0f} us, {speeds}")
    return "; ".join(lines)


def experts(device: torch.device) -> str:
    """Qwen3-30B-A3B's gate and up projections."""
    tokens, inputs, outputs = (2048, 2048, 1536) if device.type == "cuda" else (2, 16, 16)
    kernels = load_kernels("triton", device)
    decode = kernel_time(device, experts_launch(kernels, device, (1, inputs, outputs)))
    read = ROUTING.top_k * inputs * outputs * half_precision(device).itemsize
    prefill = kernel_time(device, experts_launch(kernels, device, (tokens, inputs, outputs)))
    as_much = (tokens * ROUTING.top_k, inputs, outputs)
    dense = kernel_time(device, matmul_launch(kernels, device, as_much))
    return (
        f"1 token: {decode * 1e6:.0f} us, {share_of_bandwidth(device, read, decode)}; "
        f"{tokens} tokens: {prefill * 1e6:.0f} us, {dense / prefill:.2f}x cuBLAS on one expert"
    )


def delta_rule(device: torch.device) -> str:
    spans, length, heads = (64, 4096, 32) if device.type == "cuda" else (1, 9, 2)
    kernels = load_kernels("triton", device)
    decode = kernel_time(device, scan_launch(kernels, device, (spans, 1, heads)))
    moved = 2 * spans * heads * STATE_DIM**2 * torch.float32.itemsize
    prefill = kernel_time(device, scan_launch(kernels, device, (1, length, heads)))
    return (
        f"{spans} decoding: {decode * 1e6:.0f} us, {share_of_bandwidth(device, moved, decode)}; "
        f"{length} tokens of one prompt: {prefill * 1e6:.0f} us"
    )


MEASURES: dict[str, Callable[[torch.device], str]] = {
    "paged decode attention": paged_decode_attention,
    "decode attention with an fp8 cache": partial(paged_decode_attention, cache_dtype=FP8),
    "prefill attention": prefill_attention,
    "top-k and top-p": cutoffs,
    "packed products": packed_products,
    "experts": experts,
    "delta rule": delta_rule,
}


def _attention_time(
    device: torch.device, size: tuple[int, int, int], cache_dtype: torch.dtype | None = None
) -> float:
    launch = attention_launch(load_kernels("triton", device), device, _HEAD_DIM, size, cache_dtype)
    return kernel_time(device, launch)
