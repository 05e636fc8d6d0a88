"""Looks rows up in panels, so that a tied embedding needs no second copy."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from octavo.kernels.cpu.elements import read, write
from octavo.kernels.cpu.int8_rows import Int8Panels
from octavo.kernels.cpu.jit import Pointer, is_null
from octavo.kernels.cpu.panels import Panels
from octavo.kernels.cpu.program import NO_FLOATS, Operation, Share, rows_of
from octavo.kernels.cpu.vectors import LANES
from octavo.kernels.packing import MIDDLES

_MIDDLE = np.float32(MIDDLES["int8"])


class _Lookup(NamedTuple):
    rows: int
    out: Pointer
    width: int
    ids: Pointer
    panels: Pointer
    panel_stride: int
    per_word: int
    scales: Pointer  # of int8


def look_up(weight: Panels | Int8Panels, ids: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """[tokens] -> [tokens, width]."""
    panels = weight.codes if isinstance(weight, Int8Panels) else weight
    scales = weight.scales if isinstance(weight, Int8Panels) else NO_FLOATS
    out = ids.new_empty((len(ids), width), dtype=dtype)
    layout = (panels.tensor, panels.tensor.stride(0), panels.per_word)
    _look_up(_Lookup(len(ids), out, width, ids.int().contiguous(), *layout, scales))
    return out


@Operation
def _look_up(boxed: Pointer, share: Share) -> None:
    args: _Lookup = boxed[0]
    for row in rows_of(share, args.rows):
        panel, lane = divmod(args.ids[row], LANES)
        source = args.panels + panel * args.panel_stride + lane * args.per_word
        for column in range(args.width):
            in_word = column & (args.per_word - 1)
            value = read(source, (column - in_word) * LANES + in_word)
            if not is_null(args.scales):
                value = (value - _MIDDLE) * args.scales[args.ids[row]]
            write(args.out, row * args.width + column, value)
