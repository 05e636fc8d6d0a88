"""Top-k and top-p in Triton, at the size of a real vocabulary."""

import pytest
import torch

from octavo.kernels import load_kernels
from tests.support.devices import CPU
from tests.support.simulated_engine import needs_interpreter

pytestmark = [pytest.mark.slow, needs_interpreter]

VOCAB_SIZE = 50_257


def scores_of(shape):
    generator = torch.Generator().manual_seed(0)
    normal = torch.randn(VOCAB_SIZE, generator=generator)
    ranks = torch.randperm(VOCAB_SIZE, generator=generator) + 1.0
    scores = {
        "language": -1.5 * ranks.log(),
        "flat": normal,
        "cold": normal * 30,
        "tied": (normal * 2).round(),
        "banned": normal.where(ranks < 20, -torch.inf),
        "biased": normal.where(ranks > 3, -1e30),
    }[shape]
    return (scores - scores.max())[None]


@pytest.mark.parametrize(("top_k", "top_p"), [(50, 1), (VOCAB_SIZE, 0.9), (50, 0.9)])
@pytest.mark.parametrize("shape", ["language", "flat", "cold", "tied", "banned", "biased"])
def test_the_exact_cutoff_takes_a_few_passes(monkeypatch, shape, top_k, top_p):
    from triton.runtime.interpreter import InterpreterBuilder

    num_read = []
    load = InterpreterBuilder.create_masked_load

    def counting_load(self, pointers, mask, *arguments):
        num_read.append(mask.data.sum())
        return load(self, pointers, mask, *arguments)

    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", counting_load)
    scores = scores_of(shape)
    limits = torch.tensor([top_k], dtype=torch.int32), torch.tensor([top_p], dtype=torch.float32)
    cutoff = load_kernels("triton", CPU).cutoffs(scores, *limits)
    expected = load_kernels("reference", CPU).cutoffs(scores.double(), *limits)

    assert torch.equal(scores >= cutoff, (scores >= expected) & scores.isfinite())
    assert 1 <= sum(num_read) / VOCAB_SIZE < 5.5
