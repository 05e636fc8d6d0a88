"""What the CPU kernels need from Numba: a disk cache, raw pointers, and maths that vectorises."""

import hashlib
import operator
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload

Pointer: TypeAlias = Any  # supports `p[i]` and `p + n`; exists only inside compiled code

prange: Callable[[int], range] = numba.prange

# Numba has no narrow floats, so each one travels as an integer type of its own.
ELEMENTS: dict[torch.dtype, np.generic] = {
    torch.float32: np.float32(0),
    torch.bfloat16: np.uint16(0),
    torch.float16: np.int16(0),
    torch.float8_e4m3fn: np.int8(0),
}

_HERE = Path(__file__).parent
_SOURCES = [*sorted(_HERE.glob("*.py")), _HERE.parent / "noise.py", _HERE.parent / "packing.py"]
_SOURCE_DIGEST = hashlib.sha256(b"".join(map(Path.read_bytes, _SOURCES))).hexdigest()[:8]

# No reordering of sums: freshly compiled code would then round differently from cached code.
_FAST_MATH = {"contract", "nsz"}


def helper(function: Callable[..., Any]) -> Any:
    """Compile a function that only other compiled functions call."""
    return numba.njit(fastmath=_FAST_MATH, error_model="numpy", no_cpython_wrapper=True)(function)


def kernel(function: Callable[..., Any]) -> Any:
    """Compile an entry point whose `prange` runs on all threads, and cache it on disk."""
    # Numba notices edits only in the kernel's own file, not in those of its helpers.
    function.__qualname__ += f"_{_SOURCE_DIGEST}"
    return numba.njit(parallel=True, cache=True, error_model="numpy")(function)


@intrinsic
def pointer(_: Any, address: Any, like: Any) -> Any:
    """A tensor's address as a pointer to values like `like`; far cheaper than a NumPy view."""
    result = types.CPointer(like)

    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(result))

    return result(types.intp, like), build


@helper
def floats(address: int) -> Pointer:
    return pointer(address, np.float32(0))


@helper
def integers(address: int) -> Pointer:
    return pointer(address, np.int32(0))


@intrinsic
def _advance(_: Any, base: Any, count: Any) -> Any:
    def build(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.gep(args[0], [args[1]])

    return base(base, types.intp), build


@overload(operator.add, strict=False)
def _add_to_pointer(base: Any, count: Any) -> Any:
    if isinstance(base, types.CPointer):
        return lambda base, count: _advance(base, count)
    return None


@intrinsic
def fetch_add(_: Any, counter: Any, count: Any) -> Any:
    """Atomically add `count` to an array's first element, and return what it was."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        cell = context.make_array(signature.args[0])(context, builder, args[0]).data
        return builder.atomic_rmw("add", cell, args[1], "monotonic")

    return types.intp(counter, types.intp), build


@intrinsic
def maximum(_: Any, a: Any, b: Any) -> Any:
    """A float32 `max` that vectorises in a reduction, because it may ignore NaN."""

    def build(_: Any, builder: Any, __: Any, args: Any) -> Any:
        signature = ir.FunctionType(ir.FloatType(), [ir.FloatType()] * 2)
        function = cgutils.get_or_insert_function(builder.module, signature, "llvm.maxnum.f32")
        return builder.call(function, args, fastmath=("nnan", "nsz"))

    return types.float32(types.float32, types.float32), build


@intrinsic
def _power_of_two(_: Any, exponent: Any) -> Any:
    def build(_: Any, builder: Any, __: Any, args: Any) -> Any:
        int32 = ir.IntType(32)
        biased = builder.add(builder.fptosi(args[0], int32), int32(127))
        return builder.bitcast(builder.shl(biased, int32(23)), ir.FloatType())

    return types.float32(types.float32), build


@numba.njit(fastmath={"contract"}, forceinline=True, no_cpython_wrapper=True)
def exp(x: np.float32) -> np.float32:
    """exp(x) to 2 ulp, without the library call that would keep a loop scalar.

    Saturates at exp(87), and is 0 below exp(-69) so that its products are never denormal.
    """
    f = np.float32
    clamped = min(max(x, f(-69)), f(87))
    n = np.rint(clamped * f(1.442695041))
    r = clamped - n * f(0.693359375) + n * f(2.12194440e-4)  # ln 2, split to keep r exact
    # exp(x) = 2^n * exp(r), and exp(r) is its Taylor series.
    series = f(1 / 120) + r * (f(1 / 720) + r * f(1 / 5040))
    series = f(1) + r * (f(1) + r * (f(1 / 2) + r * (f(1 / 6) + r * (f(1 / 24) + r * series))))
    if x != x:  # NaN
        return x
    return f(0) if x < f(-69) else series * _power_of_two(n)


@numba.njit(fastmath={"contract"}, error_model="numpy", forceinline=True, no_cpython_wrapper=True)
def normal_cdf(x: np.float32) -> np.float32:
    """Within 4e-7, by Abramowitz and Stegun's formula 26.2.17. `erf` would keep a loop scalar."""
    f = np.float32
    t = f(1) / (f(1) + f(0.2316419) * abs(x))
    series = f(1.781477937) + t * (f(-1.821255978) + t * f(1.330274429))
    series = t * (f(0.319381530) + t * (f(-0.356563782) + t * series))
    density = f(0.3989422804) * exp(f(-0.5) * x * x)
    tail = density * series
    return tail if x < 0 else f(1) - tail
