"""LLVM code that loads `LANES` narrow values as float32. It becomes AVX2, AVX-512 or NEON."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, config

_FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
CPU_FEATURES = _FEATURES.split(",")
HAS_AVX512 = "+avx512f" in CPU_FEATURES

LANES = 16
INT32 = ir.IntType(32)
INT64 = ir.IntType(64)
FLOATS = ir.VectorType(ir.FloatType(), LANES)
BYTE = ir.IntType(8)

_SHORTS = ir.VectorType(ir.IntType(16), LANES)
_WORDS = ir.VectorType(INT32, LANES)
_PREFETCH_BYTES = 1024


def splat(vector_type: Any, value: float) -> Any:
    return vector_type([value] * LANES)


def broadcast(builder: Any, scalar: Any) -> Any:
    first = builder.insert_element(FLOATS(ir.Undefined), scalar, INT32(0))
    return builder.shuffle_vector(first, first, _WORDS(None))


def multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    signature = ir.FunctionType(FLOATS, [FLOATS] * 3)
    function = cgutils.get_or_insert_function(
        builder.module, signature, f"llvm.fmuladd.v{LANES}f32"
    )
    return builder.call(function, [a, b, c])


def total(builder: Any, address: Any, num_vectors: Any) -> Any:
    """The sum of the float32 there, in every lane. Its order is the same on every machine."""
    start = builder.bitcast(address, FLOATS.as_pointer())
    sums = cgutils.alloca_once_value(builder, FLOATS(None))
    with cgutils.for_range(builder, num_vectors) as loop:
        vector = builder.load(builder.gep(start, [loop.index]), align=4)
        builder.store(builder.fadd(builder.load(sums), vector), sums)
    result = builder.load(sums)
    for distance in (8, 4, 2, 1):  # a butterfly over the lanes
        partners = _WORDS([lane ^ distance for lane in range(LANES)])
        result = builder.fadd(result, builder.shuffle_vector(result, result, partners))
    return result


def load(builder: Any, address: Any, scalar: Any) -> Any:
    vector = ir.VectorType(scalar, LANES)
    return builder.load(builder.bitcast(address, vector.as_pointer()), align=1)


def load_floats(builder: Any, address: Any, element: Any) -> Any:
    """`element` is the Numba type that stands for a float type, as in `jit.ELEMENTS`."""
    if element == types.float32:
        return load(builder, address, ir.FloatType())
    if element == types.int16:  # float16
        return builder.fpext(load(builder, address, ir.HalfType()), FLOATS)
    if element == types.int8:
        return from_fp8(builder, load(builder, address, BYTE))
    # bfloat16 is the top half of a float32.
    widened = builder.zext(load(builder, address, ir.IntType(16)), _WORDS)
    return builder.bitcast(builder.shl(widened, splat(_WORDS, 16)), FLOATS)


def load_paired_bfloat16(builder: Any, address: Any, half: int) -> Any:
    """The first or the second of the two in each word. Either takes one instruction."""
    if half == 0:
        first = builder.shl(load(builder, address, INT32), splat(_WORDS, 16))
        return builder.bitcast(first, FLOATS)
    # Without this, LLVM would keep the words of the first half, and run out of registers.
    builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)
    second = builder.and_(load(builder, address, INT32), splat(_WORDS, -(2**16)))
    return builder.bitcast(second, FLOATS)


def from_unsigned(builder: Any, codes: Any, shift: int = 0, bits: int = 8) -> Any:
    """The integer in `bits` bits of each byte, from bit `shift` on."""
    words = builder.lshr(builder.zext(codes, _WORDS), splat(_WORDS, shift))
    return builder.sitofp(builder.and_(words, splat(_WORDS, 2**bits - 1)), FLOATS)


def look_up(builder: Any, table: Sequence[float], codes: Any, shift: int) -> Any:
    """`table` at four bits of each byte, from bit `shift` on. It needs AVX-512."""
    signature = ir.FunctionType(FLOATS, [FLOATS, _WORDS])
    name = "llvm.x86.avx512.permvar.sf.512"  # reads only the low four bits of an index
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    indices = builder.lshr(builder.zext(codes, _WORDS), splat(_WORDS, shift))
    return builder.call(function, [FLOATS(list(map(float, table))), indices])


# A small float becomes a float16 with the same sign, exponent and mantissa bits, which leaves it
# too small by the difference of their biases. float32 would do too, but its subnormals are slow.


def from_fp8(builder: Any, codes: Any) -> Any:
    shifted = builder.shl(builder.sext(codes, _SHORTS), splat(_SHORTS, 7))
    bits = builder.and_(shifted, splat(_SHORTS, 0xBF80))
    # Only NaN's seven ones carry into the exponent's top bit, which makes the float16 NaN too.
    carry = builder.and_(builder.add(bits, splat(_SHORTS, 0x80)), splat(_SHORTS, 0x4000))
    return _from_half_bits(builder, builder.or_(bits, carry), 2.0**8)


def from_fp4(builder: Any, codes: Any, shift: int) -> Any:
    at_top = builder.shl(builder.zext(codes, _SHORTS), splat(_SHORTS, 12 - shift))
    bits = builder.and_(builder.ashr(at_top, splat(_SHORTS, 3)), splat(_SHORTS, 0x8E00))
    return _from_half_bits(builder, bits, 2.0**14)


def _from_half_bits(builder: Any, bits: Any, factor: float) -> Any:
    halves = builder.bitcast(bits, ir.VectorType(ir.HalfType(), LANES))
    return builder.fmul(builder.fpext(halves, FLOATS), splat(FLOATS, factor))


def prefetch(builder: Any, address: Any) -> None:
    signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, INT32, INT32, INT32])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    ahead = builder.gep(builder.bitcast(address, cgutils.voidptr_t), [INT64(_PREFETCH_BYTES)])
    for_reading = INT32(0)
    highest_locality = INT32(3)
    data_cache = INT32(1)
    builder.call(function, [ahead, for_reading, highest_locality, data_cache])
