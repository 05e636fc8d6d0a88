"""LLVM code that turns the codes of quantized panels into float32 weights, input by input."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, get_args

import numba
from numba import types
from numba.core import cgutils

from octavo.kernels.cpu import vectors
from octavo.kernels.cpu.jit import ELEMENTS
from octavo.kernels.cpu.vectors import BYTE, FLOATS, INT32, INT64, LANES
from octavo.kernels.packing import BITS, MIDDLES, Encoding

# Kernels get these by their index, and branch: that costs less than to compile each on demand.
ENCODINGS: tuple[Encoding, ...] = get_args(Encoding)
SCALE_DTYPES = list(ELEMENTS)


class Source(NamedTuple):
    """Some inputs of a panel, and of those after it. Each field is an integer in a register."""

    encoding: Any
    scale_type: Any
    codes: Any  # the address of the first input's
    panel_bytes: Any  # from there to the next panel's
    num_bytes: Any  # to read, for each output
    run: Any  # inputs change their group only at multiples of this
    groups: Any  # the address of the first input's group
    num_groups: Any
    panel: Any  # its index, in the tables at these addresses:
    scales: Any
    zeros: Any  # or 0
    row_scales: Any


def each_input(builder: Any, source: Source, width: int) -> Iterator[tuple[Any, list[Any]]]:
    """Emits a loop, whose body is what the caller emits for an input's index and its weights."""
    is_odd = builder.and_(source.run, INT64(1))
    for encoding in _cases(builder, source.encoding, ENCODINGS):
        if BITS[encoding] == 8:
            yield from _loop(builder, source, width, encoding, source.run, splits_bytes=False)
            continue
        for splits_bytes in _cases(builder, is_odd, [False, True]):
            run_bytes = INT64(1) if splits_bytes else builder.lshr(source.run, INT64(1))
            yield from _loop(builder, source, width, encoding, run_bytes, splits_bytes)


def _loop(
    builder: Any, source: Source, width: int, encoding: Encoding, run_bytes: Any, splits_bytes: bool
) -> Iterator[tuple[Any, list[Any]]]:
    """If `splits_bytes`, the two inputs in a byte may belong to different groups."""
    per_byte = 8 // BITS[encoding]
    with cgutils.for_range_slice(builder, INT64(0), source.num_bytes, run_bytes) as (start, _):
        affines = _affines(builder, source, width, encoding, builder.mul(start, INT64(per_byte)))
        end = builder.add(start, run_bytes)
        end = builder.select(builder.icmp_signed("<", end, source.num_bytes), end, source.num_bytes)
        with cgutils.for_range(builder, end, start=start) as loop:
            first = builder.add(source.codes, builder.mul(loop.index, INT64(LANES)))
            addresses = [_at(builder, first, source.panel_bytes, i) for i in range(width)]
            for address in addresses:
                vectors.prefetch(builder, address)
            for part in range(per_byte):
                index = builder.add(builder.mul(loop.index, INT64(per_byte)), INT64(part))
                if part == 1 and splits_bytes:
                    affines = _affines(builder, source, width, encoding, index)
                weights = []
                for address, (factor, offset) in zip(addresses, affines, strict=True):
                    values = _decode(builder, address, encoding, shift=4 * part)
                    weights.append(vectors.multiply_add(builder, values, factor, offset))
                yield index, weights


def _affines(
    builder: Any, source: Source, width: int, encoding: Encoding, index: Any
) -> list[tuple[Any, Any]]:
    """For each panel, in the group of the input at `index`: weight = value * factor + offset."""
    place = builder.bitcast(_at(builder, source.groups, index, 4), INT32.as_pointer())
    group = builder.sext(builder.load(place), INT64)
    affines = []
    for i in range(width):
        panel = builder.add(source.panel, INT64(i))
        place = builder.add(builder.mul(panel, source.num_groups), group)
        scales = cgutils.alloca_once(builder, FLOATS)
        for dtype in _cases(builder, source.scale_type, SCALE_DTYPES):
            address = _at(builder, source.scales, place, LANES * dtype.itemsize)
            element = numba.typeof(ELEMENTS[dtype])
            builder.store(vectors.load_floats(builder, address, element), scales)
        address = _at(builder, source.row_scales, panel, LANES * 4)
        row_scales = vectors.load_floats(builder, address, types.float32)
        factor = builder.fmul(builder.load(scales), row_scales)

        zeros = cgutils.alloca_once_value(builder, vectors.splat(FLOATS, MIDDLES[encoding]))
        with builder.if_then(cgutils.is_not_null(builder, source.zeros)):
            stored = vectors.load(builder, _at(builder, source.zeros, place, LANES), BYTE)
            builder.store(vectors.from_unsigned(builder, stored), zeros)
        affines.append((factor, builder.fneg(builder.fmul(builder.load(zeros), factor))))
    return affines


def _decode(builder: Any, address: Any, encoding: Encoding, shift: int) -> Any:
    codes = vectors.load(builder, address, BYTE)
    if encoding == "fp8":
        return vectors.from_fp8(builder, codes)
    if encoding == "fp4":
        return vectors.from_fp4(builder, codes, shift)
    return vectors.from_unsigned(builder, codes, shift, BITS[encoding])


def _at(builder: Any, address: Any, count: Any, size: int) -> Any:
    """A pointer to `address + count * size`."""
    place = builder.add(address, builder.mul(count, INT64(size)))
    return builder.inttoptr(place, cgutils.voidptr_t)


def _cases(builder: Any, index: Any, choices: Sequence[Any]) -> Iterator[Any]:
    """A switch. What the caller emits for a choice runs if `index` is that choice's."""
    for number, choice in enumerate(choices):
        with builder.if_then(builder.icmp_signed("==", index, INT64(number))):
            yield choice
