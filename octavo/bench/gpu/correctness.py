"""Kernels and models against the reference, graphs against eager steps, sleep, and invariance."""

from functools import partial
from random import Random
from typing import Any, NamedTuple

import numpy as np
import torch

from octavo.bench.gpu.models import drain, random_adapter, start_engine, submit
from octavo.engine.commands import Sleep, UpdateWeights, Wake
from octavo.engine.engine import Engine
from octavo.engine.loading.dummy import dummy_weights
from octavo.engine.request import Delta, Request
from octavo.engine.runtime.runner import running_on
from octavo.engine.runtime.sampler import Sampler
from octavo.engine.sampling_params import SamplingParams
from octavo.engine.staged_weights import LocalWeights
from octavo.engine.step import RowSetup
from octavo.engine.versions import WeightVersion
from octavo.kernels import conformance, load_kernels
from octavo.kernels.interface import CacheShape
from octavo.kernels.reference.backend import ReferenceKernels

_TOLERANCES = {"float32": 3e-3, "bfloat16": 0.15}  # in standard deviations of the logits
SMALL_ENGINE: dict[str, Any] = {
    "num_kv_blocks": 64,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 32,
    "max_model_len": 64,
    "max_loras": 1,
    "max_lora_rank": 8,
    "kernel_backend": "triton",
}

_scored = partial(
    SamplingParams, ignore_eos=True, logprobs=2, prompt_logprobs=2, return_logits=True
)


class Served(NamedTuple):
    request: Request
    result: Delta


def check_kernels(device: torch.device, dtype: str) -> str:
    head_dim = 128 if dtype == "bfloat16" else 64
    setup = conformance.Setup(8, CacheShape(16, 2, head_dim), getattr(torch, dtype), device)
    is_slow = device.type == "cpu" and dtype == "float32"  # its tiles are small
    names = conformance.ESSENTIAL_CASES if is_slow else list(conformance.CASES)
    cases = [(case, False) for case in names]
    cases += [(case, True) for case in ("attention decoding", *conformance.INVARIANT_CASES)]
    failures = []
    for case, batch_invariant in cases:
        try:
            conformance.check(case, load_kernels("triton", device, batch_invariant), setup)
        except Exception as error:
            failures.append(f"{case}, with {batch_invariant=}: {error}")
    assert not failures, "\n".join(failures)
    return f"{len(cases)} cases match the reference"


def check_model(device: torch.device, shape: str, dtype: str) -> str:
    start = partial(start_engine, shape, device, dtype=dtype, enforce_eager=True, **SMALL_ENGINE)
    tuned = serve(start(overlap_steps=True))
    reference = serve(start(overlap_steps=False, kernel_backend="reference"))
    return compare(tuned, reference, dtype)


def check_graphs(device: torch.device, shape: str, dtype: str) -> str:
    engine = start_engine(shape, device, dtype=dtype, enforce_eager=True, **SMALL_ENGINE)
    eager = serve(engine)
    engine.reset()
    with running_on(engine.runner.device):
        engine.runner.capture_graphs()
    return compare(serve(engine), eager, dtype)


def check_sleep(device: torch.device) -> str:
    """Both levels, and an update under the graphs that waking has captured."""
    options = SMALL_ENGINE | {"dtype": "float32", "quantization": "fp8"}
    engine = start_engine("llama", device, **options)
    expected = serve(engine)
    awake = _reserved(device)
    engine.execute(Sleep(1))
    asleep = _reserved(device)
    engine.execute(Wake.of(None))
    compare(serve(engine), expected, "float32")

    engine.execute(Sleep(2))
    engine.execute(Wake.of(None))
    same_weights = LocalWeights(dummy_weights(engine.runner.weights, torch.float32, device))
    engine.execute(UpdateWeights(same_weights, WeightVersion("again", 1)))
    result = compare(serve(engine), expected, "float32")
    return f"{result}; asleep, torch holds {asleep / 1e6:.0f} of {awake / 1e6:.0f} MB"


def check_invariance(device: torch.device, dtype: str) -> str:
    """A small token budget cuts the request into other chunks in each batch."""
    is_gpu = device.type == "cuda"
    length = 300 if is_gpu else 17
    sizes = range(2, 34) if is_gpu else [3]
    engine = start_engine(
        "1B" if is_gpu else "tiny",
        device,
        dtype=dtype,
        kernel_backend="triton",
        batch_invariant=True,
        enable_lora=False,
        num_kv_blocks=1024,
        max_num_seqs=max(sizes),
        max_num_batched_tokens=length,
    )
    rng = Random(0)
    prompt = _random_prompt(rng, length)
    params = _scored(top_p=0.9, max_tokens=8 if is_gpu else 2, seed=0)

    def bits_after(num_neighbours: int) -> list[bytes]:
        prompts = [_random_prompt(rng, rng.randint(1, length // 4)) for _ in range(num_neighbours)]
        submit(engine, [*prompts, prompt], [params] * (num_neighbours + 1))
        result = drain(engine)[-1]
        return [array.tobytes() for array in _numbers(result)]

    alone = bits_after(0)
    assert bits_after(0) == alone, "from the cache, its bits differ"
    for size in sizes:
        engine.reset()
        assert bits_after(size - 1) == alone, f"in a batch of {size}, its bits differ"
    return f"the same bits alone, from the cache, and chunked in batches of up to {max(sizes)}"


def serve(engine: Engine) -> list[Served]:
    """Mixed steps and then decoding, with a draft and an adapter."""
    is_gpu = engine.runner.device.type == "cuda"
    rng = Random(0)
    prompts = [_random_prompt(rng, length) for length in ((1, 15, 38) if is_gpu else (1, 3, 10))]
    params = partial(_scored, max_tokens=20 if is_gpu else 3)
    settings = [
        params(temperature=0),
        params(top_p=0.9, repetition_penalty=1.2),
        params(top_k=50, min_p=0.01),
    ]
    draft = {"draft_token_ids": [1, 2, 3]}
    adapter = {"adapter": random_adapter(engine, rank=8, every_layer=is_gpu)}
    requests = submit(engine, prompts, settings, extras=[draft, {}, adapter])
    return [Served(*pair) for pair in zip(requests, drain(engine), strict=True)]


def compare(actual: list[Served], expected: list[Served], dtype: str) -> str:
    """Up to the first different token, which only a near tie may cause.

    So the logits there must be close, and the reference sampler must draw our token from ours.
    """
    worst = 0.0
    for (request, ours), (_, theirs) in zip(actual, expected, strict=True):
        redrawn = _redraw(request, ours)
        assert ours.token_ids == redrawn, f"it drew {ours.token_ids}, and not {redrawn}"
        num_same = int(np.cumprod(np.equal(ours.token_ids, theirs.token_ids)).sum())
        tolerance = _TOLERANCES[dtype] * _numbers(theirs)[-1].std()
        comparable = (slice(None), slice(num_same), slice(num_same + 1))
        for one, other, rows in zip(_numbers(ours), _numbers(theirs), comparable, strict=True):
            gap = np.abs(one[rows] - other[rows]).max(initial=0)
            assert gap <= tolerance, f"logprobs or logits differ by {gap:.2g}"
            worst = max(worst, gap)
    return f"logprobs and logits within {worst:.1e}"


def _reserved(device: torch.device) -> int:
    return torch.cuda.memory_reserved(device) if device.type == "cuda" else 0


def _numbers(result: Delta) -> list[np.ndarray]:
    assert result.prompt_scores is not None
    assert result.scores is not None
    assert result.logits is not None
    return [result.prompt_scores.logprobs, result.scores.logprobs, result.logits]


def _redraw(request: Request, result: Delta) -> list[int]:
    logits = torch.tensor(result.logits)  # [new tokens, vocab]
    prompt = request.prompt_token_ids
    history = torch.tensor([prompt + result.token_ids], dtype=torch.int32)
    sampler = Sampler(ReferenceKernels(), 1, logits.shape[1], history)
    sampler.set_row(RowSetup(0, request, request.seed, prompt, frozenset(), block_tables=[]))
    positions = len(prompt) + np.arange(len(logits), dtype=np.int32)
    sampled = sampler.sample(logits, np.zeros_like(positions), positions, masks=[])
    return sampled.token_ids.tolist()


def _random_prompt(rng: Random, length: int) -> list[int]:
    return [rng.randrange(1000) for _ in range(length)]
