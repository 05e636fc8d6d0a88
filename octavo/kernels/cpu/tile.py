"""The one inner loop of the CPU backend: a few rows times a few panels, held in registers.

A panel is `LANES` adjacent columns of the right-hand matrix. The loop is written in LLVM's portable
vectors, which become AVX2, AVX-512 or NEON. 16-bit panels are widened in registers, so they give
float32 results from half the memory traffic. Each output is summed in order of depth whatever the
tile's shape, which makes results independent of the batch, to the last bit.
"""

from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, config
from numba.extending import intrinsic

from octavo.kernels.cpu.jit import Pointer, helper

LANES = 16
TILE_ROWS = 6
CPU_FEATURES = (config.CPU_FEATURES or codegen.get_host_cpu_features()).split(",")

# How many LANES-wide sums a tile of several panels can keep in registers, beside its operands.
_MAX_ACCUMULATORS = 24 if "+avx512f" in CPU_FEATURES else 4
_PREFETCH_BYTES = 1024

_INT32 = ir.IntType(32)
_INT64 = ir.IntType(64)
_FLOATS = ir.VectorType(ir.FloatType(), LANES)


@helper
def multiply(
    out: tuple[Pointer, int],
    left: tuple[Pointer, int],
    right: tuple[Pointer, int, int],
    size: tuple[int, int, int],
    accumulate: bool,
) -> None:
    """out[rows, panels * LANES] (+)= left[rows, depth] @ right[depth, panels * LANES].

    Each matrix is its start and its row stride; `right` also has the stride between its panels.
    """
    out_start, out_stride = out
    left_start, left_stride = left
    right_start, right_stride, panel_stride = right
    rows, panels, depth = size
    for row in range(0, rows, TILE_ROWS):
        panel = 0
        while panel < panels:
            panel += _largest_tile(
                (out_start + row * out_stride + panel * LANES, out_stride),
                (left_start + row * left_stride, left_stride),
                (right_start + panel * panel_stride, right_stride, panel_stride),
                (min(rows - row, TILE_ROWS), panels - panel, depth),
                accumulate,
            )


@helper
def vector_sum(values: Pointer, count: int) -> float:
    """A vectorised float32 sum, whose order is the same on every machine."""
    whole = count - count % LANES
    result: float = _sum_of_vectors(values, whole // LANES)
    for i in range(whole, count):
        result += values[i]
    return result


@intrinsic
def _sum_of_vectors(_: Any, values: Any, count: Any) -> Any:
    def build(_: Any, builder: Any, __: Any, args: Any) -> Any:
        vectors = builder.bitcast(args[0], _FLOATS.as_pointer())
        sums = cgutils.alloca_once_value(builder, _FLOATS(None))
        with cgutils.for_range(builder, args[1]) as loop:
            vector = builder.load(builder.gep(vectors, [loop.index]), align=4)
            builder.store(builder.fadd(builder.load(sums), vector), sums)
        result = builder.load(sums)
        for distance in (8, 4, 2, 1):  # a butterfly over the lanes
            partners = ir.VectorType(_INT32, LANES)([lane ^ distance for lane in range(LANES)])
            result = builder.fadd(result, builder.shuffle_vector(result, result, partners))
        return builder.extract_element(result, _INT32(0))

    return types.float32(values, types.intp), build


@intrinsic
def _largest_tile(_: Any, out: Any, left: Any, right: Any, size: Any, accumulate: Any) -> Any:
    """Run the widest tile that fits `size`, and return how many panels it covered."""

    def build(_: Any, builder: Any, __: Any, args: Any) -> Any:
        operands = [cgutils.unpack_tuple(builder, matrix) for matrix in args[:3]]
        rows, panels, depth = cgutils.unpack_tuple(builder, args[3])
        done = builder.append_basic_block()
        with builder.goto_block(done):
            covered = builder.phi(_INT64)
        for height in range(TILE_ROWS, 0, -1):
            for width in _tile_widths(height):
                fits = builder.and_(
                    builder.icmp_signed("==", rows, _INT64(height)),
                    builder.icmp_signed(">=", panels, _INT64(width)),
                )
                with builder.if_then(fits):
                    _emit_tile(builder, height, width, right[0].dtype, operands, depth, args[4])
                    covered.add_incoming(_INT64(width), builder.block)
                    builder.branch(done)
        builder.unreachable()
        builder.position_at_end(done)
        return covered

    return types.intp(out, left, right, size, types.boolean), build


def _tile_widths(height: int) -> tuple[int, ...]:
    """In panels: the widest tile whose sums fit in registers, then one for what is left over."""
    for width in (4, 2):
        if height * width <= _MAX_ACCUMULATORS:
            return width, 1
    return (1,)


def _emit_tile(
    builder: Any, height: int, width: int, element: Any, operands: Any, depth: Any, accumulate: Any
) -> None:
    """Emit the loop over `depth` for `height` rows and `width` panels, unrolled over both."""
    out, out_stride = operands[0]
    left, left_stride = operands[1]
    right, right_stride, panel_stride = operands[2]

    def offset(base: Any, index: int, stride: Any) -> Any:
        return builder.gep(base, [builder.mul(_INT64(index), stride)])

    def output_vector(row: int, panel: int) -> Any:
        out_row = offset(out, row, out_stride)
        return builder.bitcast(offset(out_row, panel, _INT64(LANES)), _FLOATS.as_pointer())

    cells = list(product(range(height), range(width)))
    targets = {cell: output_vector(*cell) for cell in cells}
    sums = {cell: cgutils.alloca_once_value(builder, _FLOATS(None)) for cell in cells}
    with builder.if_then(accumulate):
        for cell in cells:
            builder.store(builder.load(targets[cell], align=4), sums[cell])

    fma_type = ir.FunctionType(_FLOATS, [_FLOATS] * 3)
    fma = cgutils.get_or_insert_function(builder.module, fma_type, f"llvm.fmuladd.v{LANES}f32")
    per_word = 2 if element == types.uint32 else 1
    with cgutils.for_range(builder, builder.udiv(depth, _INT64(per_word))) as loop:
        right_row = builder.gep(right, [builder.mul(loop.index, right_stride)])
        for half in range(per_word):
            column = builder.add(builder.mul(loop.index, _INT64(per_word)), _INT64(half))
            left_column = builder.gep(left, [column])
            vectors = [
                _load_widened(builder, offset(right_row, panel, panel_stride), element, half)
                for panel in range(width)
            ]
            for row in range(height):
                factor = _broadcast(builder, builder.load(offset(left_column, row, left_stride)))
                for panel, vector in enumerate(vectors):
                    old = builder.load(sums[row, panel])
                    builder.store(builder.call(fma, [factor, vector, old]), sums[row, panel])

    for cell in cells:
        builder.store(builder.load(sums[cell]), targets[cell], align=4)


def _load_widened(builder: Any, address: Any, element: Any, half: int) -> Any:
    """`LANES` values as float32. Of paired bfloat16, `half` picks the first or the second."""

    def load(scalar: Any) -> Any:
        vector = ir.VectorType(scalar, LANES)
        return builder.load(builder.bitcast(address, vector.as_pointer()), align=2)

    words = ir.VectorType(_INT32, LANES)  # bfloat16 is the top half of a float32
    if half:
        # Without this, LLVM would keep the words of the first half, and run out of registers.
        builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)
        return builder.bitcast(builder.and_(load(_INT32), words([-(2**16)] * LANES)), _FLOATS)
    _prefetch(builder, address)
    if element == types.uint32:  # two bfloat16, which widen in one instruction each
        return builder.bitcast(builder.shl(load(_INT32), words([16] * LANES)), _FLOATS)
    if element == types.float32:
        return load(ir.FloatType())
    if element == types.int16:  # float16
        return builder.fpext(load(ir.HalfType()), _FLOATS)
    widened = builder.zext(load(ir.IntType(16)), words)  # one bfloat16
    return builder.bitcast(builder.shl(widened, words([16] * LANES)), _FLOATS)


def _prefetch(builder: Any, address: Any) -> None:
    signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT32, _INT32, _INT32])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    ahead = builder.gep(builder.bitcast(address, cgutils.voidptr_t), [_INT64(_PREFETCH_BYTES)])
    for_reading = _INT32(0)
    highest_locality = _INT32(3)
    data_cache = _INT32(1)
    builder.call(function, [ahead, for_reading, highest_locality, data_cache])


def _broadcast(builder: Any, scalar: Any) -> Any:
    first = builder.insert_element(_FLOATS(ir.Undefined), scalar, _INT32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT32, LANES)(None))
