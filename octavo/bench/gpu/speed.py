"""The speed of whole engines. On a CPU all is tiny, and the figures mean nothing."""

import math
from collections.abc import Callable
from functools import partial
from random import Random
from typing import Any

import torch
import transformers

from octavo.bench.baselines import CPU_CONTINUOUS_BATCHING, run_continuous_batching
from octavo.bench.gpu.measuring import half_precision, share_of_bandwidth, wall_time
from octavo.bench.gpu.models import SHAPES, drain, start_engine, submit
from octavo.bench.workloads import Job
from octavo.engine.engine import Engine
from octavo.engine.runtime.memory import release_memory
from octavo.engine.sampling_params import SamplingParams


def decode(shape: str, target: float, device: torch.device) -> str:
    steps = 128 if device.type == "cuda" else 2
    engine = _decoding_engine(device, shape, batch=1, steps=steps)
    seconds = wall_time(device, lambda: [engine.step() for _ in range(steps)]) / steps
    weights = engine.runner.weights.weights
    sizes = {name: math.prod(weight.shape) for name, weight in weights.items()}
    if "lm_head.weight" in sizes:  # then a step reads only one row of the embedding
        del sizes["model.embed_tokens.weight"]
    read = sum(sizes.values()) * engine.runner.dtype.itemsize
    share = share_of_bandwidth(device, read, seconds)
    return f"{seconds * 1e3:.2f} ms a token, {share} (target {target:.0%})"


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


def _greedy(max_tokens: int) -> SamplingParams:
    return SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
