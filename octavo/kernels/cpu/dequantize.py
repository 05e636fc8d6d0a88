"""LLVM code that reads quantized panels: the values of their codes, and their groups' scales."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numba
from numba import types
from numba.core import cgutils

from octavo.kernels.cpu import vectors
from octavo.kernels.cpu.jit import ELEMENTS
from octavo.kernels.cpu.vectors import BYTE, FLOATS, INT32, INT64, LANES
from octavo.kernels.packing import BITS, FP4_VALUES

# Kernels get these by their index, and branch: that costs less than to compile each on demand.
ENCODINGS: tuple[str, ...] = (*BITS, "decoded")
SCALE_DTYPES = list(ELEMENTS)
DECODED = ENCODINGS.index("decoded")

_BITS = dict(zip(ENCODINGS, [*BITS.values(), 32], strict=True))
_AHEAD = INT64(1024)  # bytes


class Codes(NamedTuple):
    """Of a panel and of those after it, from some input on. Each field is in a register."""

    encoding: Any
    address: Any
    panel_bytes: Any  # from one panel to the next


class Groups(NamedTuple):
    """Likewise."""

    run: Any  # inputs change their group only at multiples of this
    table: Any  # the address of the first input's group
    count: Any
    panel: Any  # its index, in the tables at these addresses:
    scales: Any
    zeros: Any  # or 0, and then every zero is `middle`
    row_scales: Any
    scale_type: Any
    middle: Any


def each_input(
    builder: Any, codes: Codes, start: Any, end: Any, width: int
) -> Iterator[tuple[Any, list[Any]]]:
    """Emits a loop, whose body is what the caller emits for an input's index and its values."""
    next_panels = _at(builder, codes.address, codes.panel_bytes, width)
    for encoding in _cases(builder, codes.encoding, ENCODINGS):
        per_step = 2 if _BITS[encoding] == 4 else 1
        step_bytes = LANES * per_step * _BITS[encoding] // 8
        first = builder.udiv(start, INT64(per_step))
        last = builder.udiv(builder.add(end, INT64(per_step - 1)), INT64(per_step))
        with cgutils.for_range(builder, last, start=first) as loop:
            offset = builder.mul(loop.index, INT64(step_bytes))
            if encoding != "decoded":  # as one stream, in one instruction for all panels
                upcoming = builder.gep(next_panels, [builder.mul(offset, INT64(width))])
                vectors.prefetch(builder, builder.gep(upcoming, [_AHEAD]))
            own = builder.add(codes.address, offset)
            addresses = [_at(builder, own, codes.panel_bytes, i) for i in range(width)]
            for part in range(per_step):
                index = builder.add(builder.mul(loop.index, INT64(per_step)), INT64(part))
                yield index, [_decode(builder, each, encoding, 4 * part) for each in addresses]


def scales_and_zeros(builder: Any, groups: Groups, panel: int, index: Any) -> tuple[Any, Any]:
    """Of the group of the input at `index`. The scales include the rows' own."""
    address = builder.bitcast(_at(builder, groups.table, index, 4), INT32.as_pointer())
    group = builder.sext(builder.load(address), INT64)
    own_panel = builder.add(groups.panel, INT64(panel))
    place = builder.add(builder.mul(own_panel, groups.count), group)

    scales = cgutils.alloca_once(builder, FLOATS)
    for dtype in _cases(builder, groups.scale_type, SCALE_DTYPES):
        address = _at(builder, groups.scales, place, LANES * dtype.itemsize)
        vectors.prefetch(builder, builder.gep(address, [_AHEAD]))
        builder.store(vectors.load_floats(builder, address, numba.typeof(ELEMENTS[dtype])), scales)
    address = _at(builder, groups.row_scales, own_panel, LANES * 4)
    row_scales = vectors.load_floats(builder, address, types.float32)

    middle = builder.sitofp(groups.middle, FLOATS.element)
    zeros = cgutils.alloca_once_value(builder, vectors.broadcast(builder, middle))
    with builder.if_then(cgutils.is_not_null(builder, groups.zeros)):
        stored = vectors.load(builder, _at(builder, groups.zeros, place, LANES), BYTE)
        builder.store(vectors.from_unsigned(builder, stored), zeros)
    return builder.fmul(builder.load(scales), row_scales), builder.load(zeros)


def _decode(builder: Any, address: Any, encoding: str, shift: int) -> Any:
    if encoding == "decoded":
        return vectors.load_floats(builder, address, types.float32)
    codes = vectors.load(builder, address, BYTE)
    if encoding == "fp8":
        return vectors.from_fp8(builder, codes)
    if _BITS[encoding] == 4 and vectors.HAS_AVX512:
        table = FP4_VALUES if encoding == "fp4" else range(16)
        return vectors.look_up(builder, table, codes, shift)
    if encoding == "fp4":
        return vectors.from_fp4(builder, codes, shift)
    return vectors.from_unsigned(builder, codes, shift, _BITS[encoding])


def _at(builder: Any, address: Any, count: Any, size: int) -> Any:
    """A pointer to `address + count * size`."""
    place = builder.add(address, builder.mul(count, INT64(size)))
    return builder.inttoptr(place, cgutils.voidptr_t)


def _cases(builder: Any, index: Any, choices: Sequence[Any]) -> Iterator[Any]:
    """A switch. What the caller emits for a choice runs if `index` is that choice's."""
    for number, choice in enumerate(choices):
        with builder.if_then(builder.icmp_signed("==", index, INT64(number))):
            yield choice
