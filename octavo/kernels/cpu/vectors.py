"""LLVM code for `LANES` float32, and for narrower types. It becomes AVX2, AVX-512 or NEON."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, config

_FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
CPU_FEATURES = _FEATURES.split(",")
HAS_AVX512 = "+avx512bw" in CPU_FEATURES

LANES = 16
INT32 = ir.IntType(32)
INT64 = ir.IntType(64)
FLOATS = ir.VectorType(ir.FloatType(), LANES)
BYTE = ir.IntType(8)

SHORTS = ir.VectorType(ir.IntType(16), LANES)
WORDS = ir.VectorType(INT32, LANES)
BUTTERFLY = [WORDS([lane ^ distance for lane in range(LANES)]) for distance in (8, 4, 2, 1)]


def splat(vector_type: Any, value: float) -> Any:
    return vector_type([value] * LANES)


def broadcast(builder: Any, scalar: Any) -> Any:
    first = builder.insert_element(
        ir.VectorType(scalar.type, LANES)(ir.Undefined), scalar, INT32(0)
    )
    return builder.shuffle_vector(first, first, WORDS(None))


def multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    signature = ir.FunctionType(FLOATS, [FLOATS] * 3)
    function = cgutils.get_or_insert_function(
        builder.module, signature, f"llvm.fmuladd.v{LANES}f32"
    )
    return builder.call(function, [a, b, c])


def in_registers(builder: Any, vector: Any) -> list[Any]:
    """On x86, the vector or its two halves."""
    if HAS_AVX512:
        return [vector]
    halves = (range(LANES // 2), range(LANES // 2, LANES))
    masks = [ir.VectorType(INT32, len(lanes))(list(lanes)) for lanes in halves]
    return [builder.shuffle_vector(vector, vector, mask) for mask in masks]


def finish_now(builder: Any, values: list[Any]) -> None:
    """Emits no instruction. But without it, LLVM does later loads first, and spills registers."""
    parts = []
    if "+avx" in CPU_FEATURES:
        parts = [part for value in values for part in in_registers(builder, value)]
    signature = ir.FunctionType(ir.VoidType(), [part.type for part in parts])
    constraints = ",".join(["v"] * len(parts) + ["~{memory}"])
    builder.asm(signature, "", constraints, parts, side_effect=True)


def total(builder: Any, address: Any, num_vectors: Any) -> Any:
    """The sum of the float32 there, in every lane. Its order is the same on every machine."""
    start = builder.bitcast(address, FLOATS.as_pointer())
    sums = cgutils.alloca_once_value(builder, FLOATS(None))
    with cgutils.for_range(builder, num_vectors) as loop:
        vector = builder.load(builder.gep(start, [loop.index]), align=4)
        builder.store(builder.fadd(builder.load(sums), vector), sums)
    result = builder.load(sums)
    for partners in BUTTERFLY:
        result = builder.fadd(result, builder.shuffle_vector(result, result, partners))
    return result


def load(builder: Any, address: Any, scalar: Any) -> Any:
    vector = ir.VectorType(scalar, LANES)
    return builder.load(builder.bitcast(address, vector.as_pointer()), align=1)


def store(builder: Any, vector: Any, address: Any) -> None:
    builder.store(vector, builder.bitcast(address, vector.type.as_pointer()), align=1)


def narrowed(builder: Any, values: Any, element: Any) -> Any:
    """One float32 or `LANES` of them, rounded to the float32 or 16-bit type of `element`."""

    def kind(scalar: Any) -> Any:
        return ir.VectorType(scalar, LANES) if values.type == FLOATS else scalar

    def word(value: int) -> Any:
        return splat(WORDS, value) if values.type == FLOATS else INT32(value)

    shorts = kind(SHORTS.element)
    if element == types.float32:
        return values
    if element == types.int16:
        return builder.bitcast(builder.fptrunc(values, kind(ir.HalfType())), shorts)
    bits = builder.bitcast(values, kind(INT32))
    is_odd = builder.and_(builder.lshr(bits, word(16)), word(1))  # ties go to even
    rounded = builder.lshr(builder.add(builder.add(bits, word(0x7FFF)), is_odd), word(16))
    is_nan = builder.fcmp_unordered("uno", values, values)
    return builder.trunc(builder.select(is_nan, word(0x7FC0), rounded), shorts)


def load_floats(builder: Any, address: Any, element: Any) -> Any:
    """`element` is the Numba type that stands for a float type, as in `jit.ELEMENTS`."""
    if element == types.float32:
        return load(builder, address, ir.FloatType())
    if element == types.int16:  # float16
        return builder.fpext(load(builder, address, ir.HalfType()), FLOATS)
    if element == types.int8:
        return from_fp8(builder, load(builder, address, BYTE))
    # bfloat16 is the top half of a float32.
    widened = builder.zext(load(builder, address, ir.IntType(16)), WORDS)
    return builder.bitcast(builder.shl(widened, splat(WORDS, 16)), FLOATS)


def load_paired_bfloat16(builder: Any, address: Any, half: int) -> Any:
    """The first or the second of the two in each word. Either takes one instruction."""
    if half == 0:
        first = builder.shl(load(builder, address, INT32), splat(WORDS, 16))
        return builder.bitcast(first, FLOATS)
    second = builder.and_(load(builder, address, INT32), splat(WORDS, -(2**16)))
    return builder.bitcast(second, FLOATS)


def from_unsigned(builder: Any, codes: Any, shift: int = 0, bits: int = 8) -> Any:
    """The integer in `bits` bits of each byte, from bit `shift` on."""
    words = builder.lshr(builder.zext(codes, WORDS), splat(WORDS, shift))
    return builder.sitofp(builder.and_(words, splat(WORDS, 2**bits - 1)), FLOATS)


def look_up(builder: Any, table: Sequence[float], codes: Any, shift: int) -> Any:
    """`table` at four bits of each byte, from bit `shift` on. It needs AVX-512."""
    signature = ir.FunctionType(FLOATS, [FLOATS, WORDS])
    name = "llvm.x86.avx512.permvar.sf.512"  # reads only the low four bits of an index
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    indices = builder.lshr(builder.zext(codes, WORDS), splat(WORDS, shift))
    return builder.call(function, [FLOATS(list(map(float, table))), indices])


# A small float becomes a float16 with the same sign, exponent and mantissa bits, which leaves it
# too small by the difference of their biases. float32 would do too, but its subnormals are slow.


def from_fp8(builder: Any, codes: Any) -> Any:
    shifted = builder.shl(builder.sext(codes, SHORTS), splat(SHORTS, 7))
    bits = builder.and_(shifted, splat(SHORTS, 0xBF80))
    # Only NaN's seven ones carry into the exponent's top bit, which makes the float16 NaN too.
    carry = builder.and_(builder.add(bits, splat(SHORTS, 0x80)), splat(SHORTS, 0x4000))
    return _from_half_bits(builder, builder.or_(bits, carry), 2.0**8)


def from_fp4(builder: Any, codes: Any, shift: int) -> Any:
    at_top = builder.shl(builder.zext(codes, SHORTS), splat(SHORTS, 12 - shift))
    bits = builder.and_(builder.ashr(at_top, splat(SHORTS, 3)), splat(SHORTS, 0x8E00))
    return _from_half_bits(builder, bits, 2.0**14)


def _from_half_bits(builder: Any, bits: Any, factor: float) -> Any:
    halves = builder.bitcast(bits, ir.VectorType(ir.HalfType(), LANES))
    return builder.fmul(builder.fpext(halves, FLOATS), splat(FLOATS, factor))


def prefetch(builder: Any, address: Any, to_first_level: bool = True) -> None:
    signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, INT32, INT32, INT32])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    for_reading = INT32(0)
    locality = INT32(3 if to_first_level else 2)
    data_cache = INT32(1)
    start = builder.bitcast(address, cgutils.voidptr_t)
    builder.call(function, [start, for_reading, locality, data_cache])
