"""The GPU table of docs/performance.md. On a CPU all is tiny, and the figures mean nothing."""

import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from random import Random
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

from octavo.bench.baselines import CPU_CONTINUOUS_BATCHING, run_continuous_batching
from octavo.bench.gpu.models import SHAPES, drain, start_engine, submit
from octavo.bench.workloads import Job
from octavo.engine.engine import Engine
from octavo.engine.runtime.memory import release_memory
from octavo.engine.sampling_params import SamplingParams
from octavo.kernels import load_kernels
from octavo.kernels.interface import AttentionSpec, CacheShape, PagedLayout

_HEADS, _SHAPE = 32, CacheShape(block_size=16, kv_heads=8, head_dim=128)  # Llama-3.1-8B's


class Timings:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._real = device.type == "cuda"
        self._dtype = torch.bfloat16 if self._real else torch.float32
        self._bandwidth = cache(self._measure_bandwidth)

    def decode(self, shape: str, target: float) -> str:
        steps = 128 if self._real else 2
        engine = self._decoding_engine(shape, batch=1, steps=steps)
        seconds = self._wall_time(lambda: [engine.step() for _ in range(steps)]) / steps
        config = SHAPES[shape if self._real else "llama"]
        hidden, kv_share = (
            config["hidden_size"],
            config["num_key_value_heads"] / config["num_attention_heads"],
        )
        layer = hidden * (hidden * (2 + 2 * kv_share) + 3 * config["intermediate_size"])
        read = (
            layer * config["num_hidden_layers"] + hidden * config["vocab_size"]
        ) * self._dtype.itemsize
        return f"{seconds * 1e3:.2f} ms a token, {self._share(read, seconds)} (target {target:.0%})"

    def paged_decode_attention(self) -> str:
        spans, length = (64, 2048) if self._real else (2, 32)
        seconds = self._attention_time(spans, 1, length)
        read = spans * length * 2 * _SHAPE.kv_heads * _SHAPE.head_dim * self._dtype.itemsize
        return f"{seconds * 1e6:.0f} us, {self._share(read, seconds)} (target 80%)"

    def prefill_attention(self) -> str:
        spans, length = (4, 2048) if self._real else (1, 16)
        ours = self._attention_time(spans, length, length)
        dense = self._normal(spans, _HEADS, length, _SHAPE.head_dim)
        times = []
        for backend in (
            SDPBackend.FLASH_ATTENTION,
            SDPBackend.CUDNN_ATTENTION,
            SDPBackend.EFFICIENT_ATTENTION,
        ):
            with suppress(RuntimeError), sdpa_kernel(backend):
                times.append(
                    self._kernel_time(
                        lambda: F.scaled_dot_product_attention(dense, dense, dense, is_causal=True)
                    )
                )
        return f"{ours * 1e6:.0f} us, {min(times) / ours:.2f}x torch's fastest SDPA (target 0.8x)"

    def throughput(self) -> str:
        rng = Random(0)
        count, low, high = (256, 100, 1024) if self._real else (3, 2, 6)
        jobs = [
            Job(
                [rng.randrange(1000) for _ in range(rng.randint(low, high))], rng.randint(low, high)
            )
            for _ in range(count)
        ]
        ours = self._batch_time(jobs)
        release_memory()
        print(
            f"      Octavo: {sum(job.new_tokens for job in jobs) / ours:.0f} new tokens a second",
            flush=True,
        )
        config = transformers.AutoConfig.for_model(**SHAPES["1B" if self._real else "llama"])
        with self._device:
            peer = transformers.AutoModelForCausalLM.from_config(config, dtype=self._dtype).eval()
        theirs, _ = run_continuous_batching(
            peer, jobs, {} if self._real else CPU_CONTINUOUS_BATCHING
        )
        return f"{ours:.1f} s, {theirs / ours:.1f}x transformers' continuous batching (target 2x)"

    def idle(self) -> str:
        """Kernel time comes from the profiler, and wall time from a run that it does not slow."""
        steps = 100 if self._real else 2
        engine = self._decoding_engine("gpt2-full", batch=64 if self._real else 2, steps=2 * steps)

        def run() -> None:
            for _ in range(steps):
                engine.step()

        wall = self._wall_time(run)
        with torch.profiler.profile() as profile:
            self._wall_time(run)
        on_gpu = [event for event in profile.events() or () if event.device_type.name == "CUDA"]
        assert on_gpu or not self._real, "the profiler saw no kernels"
        busy = sum(event.time_range.elapsed_us() for event in on_gpu) / 1e6
        idle = max(1 - busy / wall, 0)
        return f"{wall / steps * 1e3:.2f} ms a step, GPU idle {idle:.0%} (target under 10%)"

    def _engine(self, shape: str, **options: Any) -> Engine:
        return start_engine(
            shape if self._real else "llama", self._device, dtype=self._dtype, **options
        )

    def _decoding_engine(self, shape: str, batch: int, steps: int) -> Engine:
        """An engine in mid-decode, with at least `steps` to go."""
        engine = self._engine(shape, max_num_seqs=batch, num_kv_blocks=32 * batch)
        submit(engine, [[i] * 32 for i in range(batch)], [_greedy(steps + 16)] * batch)
        for _ in range(8):
            engine.step()
        return engine

    def _batch_time(self, jobs: list[Job]) -> float:
        engine = self._engine("1B")
        submit(engine, [job.prompt for job in jobs], [_greedy(job.new_tokens) for job in jobs])
        return self._wall_time(lambda: drain(engine))

    def _attention_time(self, spans: int, query_length: int, kv_length: int) -> float:
        kernels, width = load_kernels("triton"), kv_length // _SHAPE.block_size
        kv = kernels.allocate_cache(spans * width, _SHAPE, self._dtype, self._device)
        kv.keys.normal_()
        kv.values.normal_()
        indices: dict[str, Any] = {"dtype": torch.int32, "device": self._device}
        layout = PagedLayout(
            torch.arange(spans + 1, **indices) * query_length,
            torch.full((spans,), kv_length, **indices),
            torch.randperm(spans * width, **indices).view(spans, width),
            query_length,
        )
        queries = self._normal(spans * query_length, _HEADS, _SHAPE.head_dim)
        spec = AttentionSpec(_SHAPE.head_dim**-0.5)
        return self._kernel_time(lambda: kernels.attention(queries, kv, layout, spec))

    def _measure_bandwidth(self) -> float:
        source = self._normal(2**29 if self._real else 2**10)
        target = torch.empty_like(source)
        return 2 * source.nbytes / self._kernel_time(lambda: target.copy_(source))

    def _share(self, num_bytes: float, seconds: float) -> str:
        return (
            f"{num_bytes / seconds / self._bandwidth():.0%} of {self._bandwidth() / 1e9:.0f} GB/s"
        )

    def _normal(self, *size: int) -> torch.Tensor:
        return torch.randn(size, dtype=self._dtype, device=self._device)

    def _kernel_time(self, launch: Callable[[], Any]) -> float:
        launch()
        rounds, launches = (5, 20) if self._real else (1, 1)
        times = [
            self._wall_time(lambda: [launch() for _ in range(launches)]) for _ in range(rounds)
        ]
        return statistics.median(times) / launches

    def _wall_time(self, work: Callable[[], Any]) -> float:
        synchronize = torch.cuda.synchronize if self._real else lambda: None
        synchronize()
        start = time.perf_counter()
        work()
        synchronize()
        return time.perf_counter() - start


def _greedy(max_tokens: int) -> SamplingParams:
    return SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
