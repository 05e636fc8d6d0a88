"""What the kernels of a recurrent layer take: its states, and which of them a step uses."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


@dataclass(frozen=True, slots=True)
class StateShape:
    key_heads: int
    key_dim: int
    value_heads: int
    value_dim: int
    taps: int  # of the convolution

    @property
    def channels(self) -> int:
        """Queries, keys and values, end to end."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


@dataclass(frozen=True, slots=True)
class RecurrentState:
    """One layer's states, in float32. Axis 0 is the slot."""

    histories: Tensor  # [slots, taps - 1, channels], the convolution's last inputs
    matrices: Tensor  # [slots, value_heads, ...]; each backend lays out a head's matrix itself
    shape: StateShape


@dataclass(frozen=True, slots=True)
class ScanLayout:
    """A span starts from one slot, and may leave its state in a slot after any of its tokens.

    That may be the slot that it started from, but none that another span uses. Slot 0 is never
    touched: as a source it means zeros, and as a target nothing. Spans may be empty.
    """

    query_starts: Tensor  # [spans + 1]
    sources: Tensor  # [spans]
    targets: Tensor  # [tokens]
    max_query_length: int  # on the host; it may be too high


class Decay(NamedTuple):
    """How fast each value head forgets. Both are [value_heads] float32."""

    rates: Tensor
    biases: Tensor
