"""Counters that the threads of a kernel share."""

import platform
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from octavo.kernels.cpu.jit import Pointer, helper

_SPINS_PER_YIELD = 1024


@intrinsic
def fetch_add(_: Any, counter: Any, count: Any) -> Any:
    """Add `count`, and return what the counter was."""

    def build(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", *args, "acq_rel")

    return types.intp(counter, types.intp), build


@helper
def wait_for(counter: Pointer, count: int) -> None:
    """Most waits take a microsecond, so it spins. In a long one, others may need the core."""
    spins = 0
    while _load(counter) < count:
        _pause()
        spins += 1
        if spins % _SPINS_PER_YIELD == 0:
            _yield_core()


@intrinsic
def _load(_: Any, counter: Any) -> Any:
    def build(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.load_atomic(args[0], "acquire", align=8)

    return types.intp(counter), build


@intrinsic
def _pause(_: Any) -> Any:
    def build(_: Any, builder: Any, *__: Any) -> None:
        if platform.machine() == "x86_64":
            signature = ir.FunctionType(ir.VoidType(), [])
            name = "llvm.x86.sse2.pause"
            builder.call(cgutils.get_or_insert_function(builder.module, signature, name), [])

    return types.void(), build


@intrinsic
def _yield_core(_: Any) -> Any:
    def build(_: Any, builder: Any, *__: Any) -> Any:
        signature = ir.FunctionType(ir.IntType(32), [])
        function = cgutils.get_or_insert_function(builder.module, signature, "sched_yield")
        return builder.call(function, [])

    return types.int32(), build
