"""LLVM code that reads quantized panels: run by run, and in each run input by input."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, get_args

import numba
from numba import types
from numba.core import cgutils

from octavo.kernels.cpu import vectors
from octavo.kernels.cpu.jit import ELEMENTS
from octavo.kernels.cpu.vectors import BYTE, FLOATS, INT32, INT64, LANES
from octavo.kernels.packing import BITS, FP4_VALUES, MIDDLES, Encoding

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
    run_bytes: Any  # inputs change their group only at multiples of this, or inside a lone byte
    groups: Any  # the address of the first input's group
    num_groups: Any
    panel: Any  # its index, in the tables at these addresses:
    scales: Any
    zeros: Any  # or 0
    row_scales: Any


class Run(NamedTuple):
    encoding: Encoding
    start: Any  # in bytes
    end: Any

    @property
    def per_byte(self) -> int:
        return 8 // BITS[self.encoding]


def each_run(builder: Any, source: Source) -> Iterator[Run]:
    """Emits a loop for each encoding, whose body is what the caller emits."""
    total = source.num_bytes
    for encoding in _cases(builder, source.encoding, ENCODINGS):
        with cgutils.for_range_slice(builder, INT64(0), total, source.run_bytes) as (start, _):
            end = builder.add(start, source.run_bytes)
            end = builder.select(builder.icmp_signed("<", end, total), end, total)
            yield Run(encoding, start, end)


def each_input(
    builder: Any, source: Source, run: Run, width: int
) -> Iterator[tuple[Any, int, list[Any]]]:
    """Likewise for an input's index, its part of the byte, and each panel's unscaled values."""
    next_panels = _at(builder, source.codes, source.panel_bytes, width)
    with cgutils.for_range(builder, run.end, start=run.start) as loop:
        # As one stream, which takes a quarter of the instructions that four panels' would.
        upcoming = builder.gep(next_panels, [builder.mul(loop.index, INT64(width * LANES))])
        vectors.prefetch(builder, upcoming)
        first = builder.add(source.codes, builder.mul(loop.index, INT64(LANES)))
        addresses = [_at(builder, first, source.panel_bytes, i) for i in range(width)]
        for part in range(run.per_byte):
            values = [_decode(builder, address, run.encoding, 4 * part) for address in addresses]
            yield _index(builder, run, loop.index, part), part, values


def scales_and_zeros(
    builder: Any, source: Source, run: Run, panel: int, part: int = 0
) -> tuple[Any, Any]:
    """Of the group that this part of the run's bytes belongs to. The scales include the rows'."""
    address = _at(builder, source.groups, _index(builder, run, run.start, part), 4)
    group = builder.sext(builder.load(builder.bitcast(address, INT32.as_pointer())), INT64)
    own_panel = builder.add(source.panel, INT64(panel))
    place = builder.add(builder.mul(own_panel, source.num_groups), group)

    scales = cgutils.alloca_once(builder, FLOATS)
    for dtype in _cases(builder, source.scale_type, SCALE_DTYPES):
        address = _at(builder, source.scales, place, LANES * dtype.itemsize)
        vectors.prefetch(builder, address)
        builder.store(vectors.load_floats(builder, address, numba.typeof(ELEMENTS[dtype])), scales)
    address = _at(builder, source.row_scales, own_panel, LANES * 4)
    row_scales = vectors.load_floats(builder, address, types.float32)

    zeros = cgutils.alloca_once_value(builder, vectors.splat(FLOATS, MIDDLES[run.encoding]))
    with builder.if_then(cgutils.is_not_null(builder, source.zeros)):
        stored = vectors.load(builder, _at(builder, source.zeros, place, LANES), BYTE)
        builder.store(vectors.from_unsigned(builder, stored), zeros)
    return builder.fmul(builder.load(scales), row_scales), builder.load(zeros)


def _index(builder: Any, run: Run, byte: Any, part: int) -> Any:
    return builder.add(builder.mul(byte, INT64(run.per_byte)), INT64(part))


def _decode(builder: Any, address: Any, encoding: Encoding, shift: int) -> Any:
    codes = vectors.load(builder, address, BYTE)
    if encoding == "fp8":
        return vectors.from_fp8(builder, codes)
    if BITS[encoding] == 4 and vectors.HAS_AVX512:
        table = FP4_VALUES if encoding == "fp4" else range(16)
        return vectors.look_up(builder, table, codes, shift)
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
