"""LLVM code for x86's dot products, which add several narrow products to each 32-bit lane."""

from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba.core import cgutils

from octavo.kernels.cpu.vectors import BYTE, CPU_FEATURES, HAS_AVX512, LANES, WORDS, in_registers

Dot = Callable[[Any, Any, Any, Any], Any]  # like `vectors.multiply_add`, on 32-bit words

HAS_AMX = "+amx-bf16" in CPU_FEATURES
# Where Intel has AMX, its instruction for bfloat16 pairs is no faster than two for float32.
HAS_BFLOAT16_DOT = "+avx512bf16" in CPU_FEATURES and not HAS_AMX
HAS_INT8_DOT = "+avx2" in CPU_FEATURES

_HAS_VNNI = ("+avx512vnni" if HAS_AVX512 else "+avxvnni") in CPU_FEATURES


def bfloat16(builder: Any, a: Any, b: Any, sums: Any) -> Any:
    """Two products of bfloat16 for each float32 sum."""
    return _instruction(builder, "vdpbf16ps", sums, a, b)


def int8(builder: Any, unsigned: Any, signed: Any, sums: Any) -> Any:
    """Four products of bytes for each int32 sum.

    Without VNNI, each two are first added in 16 bits. The caller must keep that from saturating.
    """
    registers = [in_registers(builder, each) for each in (sums, unsigned, signed)]
    parts = [_int8_in_one_register(builder, *own) for own in zip(*registers, strict=True)]
    if len(parts) == 1:
        return parts[0]
    return builder.shuffle_vector(*parts, WORDS(list(range(LANES))))


def _int8_in_one_register(builder: Any, sums: Any, unsigned: Any, signed: Any) -> Any:
    if _HAS_VNNI:
        name = "vpdpbusd" if HAS_AVX512 else "{vex} vpdpbusd"
        return _instruction(builder, name, sums, unsigned, signed)
    names = ("avx2.pmadd.ub.sw", "avx2.pmadd.wd")
    if HAS_AVX512:
        names = ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512")
    octets = ir.VectorType(BYTE, 4 * sums.type.count)
    shorts = ir.VectorType(ir.IntType(16), 2 * sums.type.count)
    factors = [builder.bitcast(each, octets) for each in (unsigned, signed)]
    pairs = _intrinsic(builder, names[0], shorts, factors)
    ones = shorts([1] * shorts.count)
    return builder.add(sums, _intrinsic(builder, names[1], sums.type, [pairs, ones]))


def _intrinsic(builder: Any, name: str, result: Any, operands: list[Any]) -> Any:
    signature = ir.FunctionType(result, [operand.type for operand in operands])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.x86.{name}")
    return builder.call(function, operands)


def _instruction(builder: Any, name: str, sums: Any, a: Any, b: Any) -> Any:
    """As assembly, since the types of these intrinsics differ between versions of LLVM."""
    binding.initialize_native_asmparser()
    signature = ir.FunctionType(sums.type, [sums.type, a.type, b.type])
    return builder.asm(signature, f"{name} $3, $2, $0", "=v,0,v,v", [sums, a, b], side_effect=False)
