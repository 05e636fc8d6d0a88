"""The cases of a recurrent layer's kernels."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo.kernels.conformance.inputs import Inputs
from octavo.kernels.interface import Kernels
from octavo.kernels.recurrence import Decay, ScanLayout

# A span's length, its source, and the targets of some of its tokens.
_Span = tuple[int, int, dict[int, int]]

# Backends lay out states differently, so each is checked by a later step that reads it.
_STEPS: list[list[_Span]] = [
    [(45, 0, {0: 1, 36: 2, 44: 3}), (1, 0, {0: 4})],
    [(2, 1, {0: 5, 1: 1}), (11, 2, {}), (5, 2, {1: 6}), (9, 3, {8: 3}), (1, 4, {0: 4}), (0, 0, {})],
    [(1, slot, {}) for slot in range(1, 7)],
]
_NUM_SLOTS = 7


def _scan(kernels: Kernels, inputs: Inputs, overflow: bool = False) -> list[Tensor]:
    shape = inputs.setup.state
    state = kernels.allocate_states(_NUM_SLOTS, shape, inputs.setup.device)
    state.histories.fill_(torch.nan)  # it shows if a kernel reads a slot that was never stored
    state.matrices.fill_(torch.nan)
    weights = inputs.normal(shape.taps, shape.channels, dtype=torch.float32) / 2
    log_rates, biases = inputs.normal(2, shape.value_heads, dtype=torch.float32)
    decay = Decay((log_rates - 3).exp(), biases.clone())

    results = []
    for spans in _STEPS:
        layout = _layout(spans, inputs)
        x = inputs.normal(len(layout.targets), shape.channels + 16)[:, 16:]
        gates = inputs.normal(len(x), 2 * shape.value_heads + 16)[:, 16:] * 2
        if overflow and len(x) > 40:  # in a chunk, after the second state that is stored
            x[40, -1] = torch.inf
        qkv = kernels.convolve(x, weights, state, layout)
        results.append(qkv.clone())
        heads = qkv[:, : 2 * shape.key_heads * shape.key_dim].unflatten(1, (-1, shape.key_dim))
        heads.copy_(F.normalize(heads, dim=2))
        results.append(kernels.delta_rule(qkv, gates, decay, state, layout))
    return [each.isfinite().flatten(1).all(dim=1) for each in results] if overflow else results


def _layout(spans: list[_Span], inputs: Inputs) -> ScanLayout:
    lengths = [length for length, _, _ in spans]
    starts = inputs.tensor([0, *accumulate(lengths)])
    sources = inputs.tensor([source for _, source, _ in spans])
    targets = [own.get(token, 0) for length, _, own in spans for token in range(length)]
    return ScanLayout(starts, sources, inputs.tensor(targets), max(lengths))


SCAN_CASES: dict[str, Callable[[Kernels, Inputs], list[Tensor]]] = {
    "scan": _scan,
    "scan overflowed": partial(_scan, overflow=True),
}
