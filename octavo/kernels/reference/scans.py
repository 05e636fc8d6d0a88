"""A recurrent layer's kernels in torch, token by token."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo.kernels.recurrence import Decay, RecurrentState, ScanLayout, StateShape


def allocate_states(num_slots: int, shape: StateShape, device: torch.device) -> RecurrentState:
    size = (num_slots, shape.value_heads, shape.key_dim, shape.value_dim)
    matrices = torch.empty(size, dtype=torch.float32, device=device)
    histories = matrices.new_empty((num_slots, shape.taps - 1, shape.channels))
    return RecurrentState(histories, matrices, shape)


def convolve(x: Tensor, weights: Tensor, state: RecurrentState, layout: ScanLayout) -> Tensor:
    out = x.new_zeros(x.shape, dtype=torch.float32)
    targets = layout.targets.tolist()
    for tokens, history in _spans(state.histories, layout):
        for token in tokens:
            window = torch.cat([history, x[token, None].float()])  # [taps, channels]
            out[token] = F.silu((window * weights).sum(dim=0))
            history = window[1:]
            if targets[token]:
                state.histories[targets[token]] = history
    return out


def delta_rule(
    qkv: Tensor, gates: Tensor, decay: Decay, state: RecurrentState, layout: ScanLayout
) -> Tensor:
    shape = state.shape
    num_keys = 2 * shape.key_heads * shape.key_dim
    group = shape.value_heads // shape.key_heads
    by_key_head = qkv[:, :num_keys].unflatten(1, (-1, shape.key_dim, 1))
    queries, keys = by_key_head.repeat_interleave(group, dim=1).chunk(2, dim=1)
    values = qkv[:, num_keys:].unflatten(1, (-1, shape.value_dim))
    b, a = gates.float().chunk(2, dim=1)  # [tokens, value_heads]
    strengths = b.sigmoid()
    kept = (-decay.rates * F.softplus(a + decay.biases)).exp()

    out = gates.new_zeros(values.shape)
    targets = layout.targets.tolist()
    for tokens, matrix in _spans(state.matrices, layout):  # [value_heads, key_dim, value_dim]
        for token in tokens:
            matrix = matrix * kept[token, :, None, None]
            error = values[token] - (keys[token] * matrix).sum(dim=1)
            matrix += keys[token] * (strengths[token, :, None] * error)[:, None]
            out[token] = (queries[token] * matrix).sum(dim=1)
            if targets[token]:
                state.matrices[targets[token]] = matrix
    return out


def _spans(slots: Tensor, layout: ScanLayout) -> list[tuple[range, Tensor]]:
    """Each one's tokens, and what it starts from."""
    bounds = pairwise(layout.query_starts.tolist())
    return [
        (range(start, end), slots[source] if source else torch.zeros_like(slots[0]))
        for (start, end), source in zip(bounds, layout.sources.tolist(), strict=True)
    ]
