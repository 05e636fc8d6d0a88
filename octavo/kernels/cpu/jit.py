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
intp: Any = np.intp  # or an int32 or a literal would compile its callee again

# Numba has no narrow floats, so each one travels as an integer type of its own.
ELEMENTS: dict[torch.dtype, np.generic] = {
    torch.float32: np.float32(0),
    torch.bfloat16: np.uint16(0),
    torch.float16: np.int16(0),
    torch.float8_e4m3fn: np.int8(0),
}

POINTERS = {dtype: types.CPointer(numba.typeof(element)) for dtype, element in ELEMENTS.items()}
POINTERS[torch.int32] = types.CPointer(types.int32)
POINTERS[torch.uint32] = types.CPointer(types.uint32)  # two bfloat16
POINTERS[torch.uint8] = types.CPointer(types.uint8)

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
    return numba.njit(parallel=True, nogil=True, cache=True, error_model="numpy")(_dated(function))


class Routine:
    """Decorates a function that compiled code calls by its address.

    A helper is optimised again inside each of its callers. This is compiled once, and cached.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = _dated(function)
        self._compiled: dict[tuple[Any, ...], Any] = {}  # they own the code

    def address(self, *parameters: Any) -> int:
        """For these Numba types."""
        if parameters not in self._compiled:
            options = {"cache": True, "fastmath": _FAST_MATH, "error_model": "numpy"}
            compiled = numba.cfunc(types.void(*parameters), **options)(self._function)
            self._compiled.setdefault(parameters, compiled)  # another thread may have been first
        return int(self._compiled[parameters].address)


def _dated(function: Callable[..., Any]) -> Callable[..., Any]:
    """Numba's cache notices edits only in a function's own file, not in those of its helpers."""
    function.__qualname__ += f"_{_SOURCE_DIGEST}"
    return function


@intrinsic
def call(_: Any, address: Any, arguments: Any) -> Any:
    """Call a `Routine`. Nothing checks the tuple of arguments against its parameters."""

    def build(_: Any, builder: Any, __: Any, args: Any) -> None:
        values = cgutils.unpack_tuple(builder, args[1])
        signature = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(builder.inttoptr(args[0], signature.as_pointer()), values)

    return types.void(types.intp, arguments), build


@intrinsic
def box(_: Any, value: Any) -> Any:
    """A pointer to a copy on the stack."""

    def build(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return cgutils.alloca_once_value(builder, args[0])

    return types.CPointer(value)(value), build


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
def cast(_: Any, base: Any, like: Any) -> Any:
    """A pointer, as one of the type of the pointer `like`."""

    def build(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.bitcast(args[0], args[1].type)

    return like(base, like), build


@intrinsic
def address_of(_: Any, base: Any) -> Any:
    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.ptrtoint(args[0], context.get_value_type(types.intp))

    return types.intp(base), build


@helper
def is_null(base: Pointer) -> bool:
    return address_of(base) == 0


@helper
def item_size(base: Pointer) -> int:
    return address_of(base + 1) - address_of(base)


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
