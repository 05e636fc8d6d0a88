"""Compares a backend with the reference, in the tests, at start-up on a GPU and in its check."""

from dataclasses import replace

import torch
from torch import Tensor

from octavo.kernels.conformance.cases import (
    CASES,
    ESSENTIAL_CASES,
    EXPERT_CASES,
    FP8_CACHE_CASES,
    INVARIANT_CASES,
    PACKED_CASES,
    RECURRENT_CASES,
    SINK_CASES,
)
from octavo.kernels.conformance.inputs import Inputs, Setup
from octavo.kernels.interface import Kernels
from octavo.kernels.reference.backend import ReferenceKernels

__all__ = [
    "CASES",
    "ESSENTIAL_CASES",
    "EXPERT_CASES",
    "FP8_CACHE_CASES",
    "INVARIANT_CASES",
    "PACKED_CASES",
    "RECURRENT_CASES",
    "SINK_CASES",
    "Setup",
    "check",
    "run",
]

# By the dtype of the result, and not of the model. Token ids, counts and masks must be equal.
_TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def run(case: str, kernels: Kernels, setup: Setup) -> list[Tensor]:
    return CASES[case](kernels, Inputs(setup))


def check(case: str, kernels: Kernels, setup: Setup) -> None:
    """Raise `AssertionError` if `kernels` and the reference disagree."""
    on_cpu = replace(setup, device=torch.device("cpu"))  # on a GPU, torch may be set to use TF32
    results = run(case, kernels, setup)
    for actual, expected in zip(results, run(case, ReferenceKernels(), on_cpu), strict=True):
        tolerance = _TOLERANCES[expected.dtype] if expected.is_floating_point() else 0
        torch.testing.assert_close(
            actual.cpu(),
            expected,
            rtol=tolerance,
            atol=tolerance,
            msg=lambda text: f"{case}: {text}",
        )
