"""Each check raises on a mismatch, and otherwise says what it saw."""

from random import Random

import numpy as np
import torch

from octavo.bench.gpu.models import drain, start_engine, submit
from octavo.engine.engine import Engine
from octavo.engine.request import Delta
from octavo.engine.runtime.runner import running_on
from octavo.engine.sampling_params import SamplingParams
from octavo.engine.scores import TokenScores
from octavo.kernels import conformance, load_kernels
from octavo.kernels.interface import CacheShape

_TOLERANCES = {"float32": 1e-3, "bfloat16": 0.1}
_SMALL_ENGINE = {
    "num_kv_blocks": 64,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 32,
    "max_model_len": 64,
}


def check_kernels(device: torch.device, dtype: str, head_dim: int) -> str:
    setup = conformance.Setup(8, CacheShape(16, 2, head_dim), getattr(torch, dtype), device)
    # The interpreter's bfloat16 is wrong, so on a CPU that type tries the CPU's own kernels.
    kernels = load_kernels("cpu" if (device.type, dtype) == ("cpu", "bfloat16") else "triton")
    failures = []
    for case in conformance.CASES:
        try:
            conformance.check(case, kernels, setup)
        except Exception as error:
            failures.append(f"{case}: {error}")
    assert not failures, "\n".join(failures)
    return f"{len(conformance.CASES)} cases match the reference"


def check_model(device: torch.device, shape: str, dtype: str) -> str:
    engines = (
        start_engine(
            shape,
            device,
            dtype=dtype,
            kernel_backend=backend,
            enforce_eager=True,
            overlap_steps=overlap,
            **_SMALL_ENGINE,
        )
        for backend, overlap in (("triton", True), ("reference", False))
    )
    tuned, reference = map(_run, engines)
    return _compare(tuned, reference, dtype)


def check_graphs(device: torch.device, shape: str, dtype: str) -> str:
    engine = start_engine(
        shape, device, dtype=dtype, kernel_backend="triton", enforce_eager=True, **_SMALL_ENGINE
    )
    eager = _run(engine)
    engine.reset()
    with running_on(device):
        engine.runner.capture_graphs()
    return _compare(_run(engine), eager, dtype)


def _run(engine: Engine) -> list[Delta]:
    rng = Random(0)
    prompts = [[rng.randrange(1000) for _ in range(length)] for length in (1, 15, 38)]
    new_tokens = 20 if engine.runner.device.type == "cuda" else 3
    settings = [
        {"temperature": 0},
        {"top_p": 0.9, "repetition_penalty": 1.2},
        {"top_k": 50, "min_p": 0.01},
    ]
    common = {"max_tokens": new_tokens, "ignore_eos": True, "logprobs": 2, "prompt_logprobs": 2}
    submit(engine, prompts, [SamplingParams(**common, **own) for own in settings])  # type: ignore[arg-type]
    return drain(engine)


def _compare(actual: list[Delta], expected: list[Delta], dtype: str) -> str:
    """Compares logprobs up to the first different token, which only rounding may cause."""
    differences = []
    for ours, theirs in zip(actual, expected, strict=True):
        same = np.cumprod(np.equal(ours.token_ids, theirs.token_ids)).astype(bool)
        assert same.all() or dtype != "float32", f"{ours.token_ids} != {theirs.token_ids}"
        differences += [
            _gap(ours.scores, theirs.scores)[same],
            _gap(ours.prompt_scores, theirs.prompt_scores),
        ]
    worst = np.abs(np.concatenate(differences)).max()
    assert worst <= _TOLERANCES[dtype], f"logprobs differ by {worst:.2g}"
    return f"logprobs within {worst:.1e}"


def _gap(ours: TokenScores | None, theirs: TokenScores | None) -> np.ndarray:
    assert ours is not None
    assert theirs is not None
    return ours.logprobs - theirs.logprobs
