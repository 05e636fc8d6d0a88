"""The GPU table of docs/performance.md. On a CPU all is tiny, and the figures mean nothing."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from random import Random
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

from octavo.bench.baselines import CPU_CONTINUOUS_BATCHING, run_continuous_batching
from octavo.bench.gpu.measuring import (
    HEADS,
    KV_HEADS,
    attention_launch,
    half_precision,
    kernel_time,
    normal,
    wall_time,
)
from octavo.bench.gpu.models import SHAPES, drain, start_engine, submit
from octavo.bench.workloads import Job
from octavo.engine.engine import Engine
from octavo.engine.runtime.memory import release_memory
from octavo.engine.sampling_params import SamplingParams
from octavo.kernels import load_kernels

_HEAD_DIM = 128
_DENSE_BACKENDS = (
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
)


def decode(shape: str, target: float, device: torch.device) -> str:
    steps = 128 if device.type == "cuda" else 2
    engine = _decoding_engine(device, shape, batch=1, steps=steps)
    seconds = wall_time(device, lambda: [engine.step() for _ in range(steps)]) / steps
    weights = engine.runner.weights.weights
    sizes = {name: math.prod(weight.shape) for name, weight in weights.items()}
    if "lm_head.weight" in sizes:  # then a step reads only one row of the embedding
        del sizes["model.embed_tokens.weight"]
    share = _share(device, sum(sizes.values()) * engine.runner.dtype.itemsize, seconds)
    return f"{seconds * 1e3:.2f} ms a token, {share} (target {target:.0%})"


def paged_decode_attention(device: torch.device) -> str:
    spans, length = (64, 2048) if device.type == "cuda" else (2, 32)
    seconds = _attention_time(device, (spans, 1, length))
    read = spans * length * 2 * KV_HEADS * _HEAD_DIM * half_precision(device).itemsize
    return f"{seconds * 1e6:.0f} us, {_share(device, read, seconds)} (target 80%)"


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


def idle(device: torch.device) -> str:
    """Kernel time comes from the profiler, and wall time from a run that it does not slow."""
    steps, batch = (100, 64) if device.type == "cuda" else (2, 2)
    engine = _decoding_engine(device, "gpt2-full", batch, steps=2 * steps)

    def run() -> None:
        for _ in range(steps):
            engine.step()

    wall = wall_time(device, run)
    with torch.profiler.profile() as profile:
        wall_time(device, run)
    on_gpu = [event for event in profile.events() or () if event.device_type.name == "CUDA"]
    assert on_gpu or device.type == "cpu", "the profiler saw no kernels"
    busy = sum(event.time_range.elapsed_us() for event in on_gpu) / 1e6
    share = max(1 - busy / wall, 0)
    return f"{wall / steps * 1e3:.2f} ms a step, GPU idle {share:.0%} (target under 10%)"


def invariance_cost(device: torch.device) -> str:
    jobs = _jobs(device)
    ordinary = _batch_time(device, jobs)
    invariant = _batch_time(device, jobs, batch_invariant=True)
    rate = sum(job.new_tokens for job in jobs) / ordinary
    return f"{rate:.0f} new tokens a second without it, and {ordinary / invariant:.2f}x with it"


def throughput(device: torch.device) -> str:
    is_gpu = device.type == "cuda"
    jobs = _jobs(device)
    ours = _batch_time(device, jobs)
    config = transformers.AutoConfig.for_model(**SHAPES["1B" if is_gpu else "tiny"])
    with device:
        peer = transformers.AutoModelForCausalLM.from_config(config, dtype=half_precision(device))
    settings = {} if is_gpu else CPU_CONTINUOUS_BATCHING
    print(f"      Octavo took {ours:.1f} s", flush=True)  # in case its peer never finishes
    theirs, _ = run_continuous_batching(peer.eval(), jobs, settings)
    return f"{ours:.1f} s, {theirs / ours:.1f}x transformers' continuous batching (target 2x)"


MEASURES: dict[str, Callable[[torch.device], str]] = {
    "paged decode attention": paged_decode_attention,
    "prefill attention": prefill_attention,
    "top-k and top-p": cutoffs,
    "decode 1B": partial(decode, "1B", 0.55),
    "decode 8B": partial(decode, "8B", 0.75),
    "idle between steps": idle,
    "batch invariance": invariance_cost,
    "throughput": throughput,  # last, since its peer may be slow
}


def _engine(device: torch.device, shape: str, **options: Any) -> Engine:
    shape = shape if device.type == "cuda" else "tiny"
    dtype = half_precision(device)
    return start_engine(
        shape, device, dtype=dtype, kernel_backend="triton", enable_lora=False, **options
    )


def _decoding_engine(device: torch.device, shape: str, batch: int, steps: int) -> Engine:
    """An engine in mid-decode, with at least `steps` to go."""
    length, warm_steps = (32, 8) if device.type == "cuda" else (1, 1)
    engine = _engine(device, shape, max_num_seqs=batch, num_kv_blocks=32 * batch)
    submit(engine, [[i] * length for i in range(batch)], [_greedy(steps + 16)] * batch)
    for _ in range(warm_steps):
        engine.step()
    return engine


def _jobs(device: torch.device) -> list[Job]:
    rng = Random(0)
    count, low, high = (256, 100, 1024) if device.type == "cuda" else (2, 2, 3)
    jobs = []
    for _ in range(count):
        prompt = [rng.randrange(1000) for _ in range(rng.randint(low, high))]
        jobs.append(Job(prompt, rng.randint(low, high)))
    return jobs


def _batch_time(device: torch.device, jobs: list[Job], **options: Any) -> float:
    engine = _engine(device, "1B", **options)
    submit(engine, [job.prompt for job in jobs], [_greedy(job.new_tokens) for job in jobs])
    seconds = wall_time(device, partial(drain, engine))
    del engine
    release_memory()
    return seconds


def _attention_time(device: torch.device, size: tuple[int, int, int]) -> float:
    launch = attention_launch(load_kernels("triton", device), device, _HEAD_DIM, size)
    return kernel_time(device, launch)


def _share(device: torch.device, num_bytes: float, seconds: float) -> str:
    """Of the bandwidth of a copy, which reads and writes."""
    source = normal(device, 2**29 if device.type == "cuda" else 2**10)
    target = torch.empty_like(source)
    bandwidth = 2 * source.nbytes / kernel_time(device, lambda: target.copy_(source))
    return f"{num_bytes / seconds / bandwidth:.0%} of {bandwidth / 1e9:.0f} GB/s"


def _greedy(max_tokens: int) -> SamplingParams:
    return SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
