"""Runs compiled operations one after another, on threads that are started once for all of them.

An operation is cut into as many shares as there are threads. A thread takes shares until none is
left, and then waits for the last to end. No share belongs to a thread, so the others go on
without one that starts late.
"""

import struct
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import types
from torch import Tensor

from octavo.kernels.cpu.atomics import fetch_add, wait_for
from octavo.kernels.cpu.jit import (
    POINTERS,
    Pointer,
    Routine,
    call,
    helper,
    intp,
    kernel,
    pointer,
    prange,
)

# The columns of a program, which has one row for each operation. Its arguments begin at `ROWS`.
_TAKEN, _DONE, _COUNTER, _FUNCTION, _SHARES, ROWS = range(6)
_WIDTH = 48

# Kernels get these as null pointers.
NO_FLOATS = torch.empty(0, dtype=torch.float32)
NO_INDICES = torch.empty(0, dtype=torch.int32)


class Share(NamedTuple):
    number: int
    total: int
    counter: Pointer  # it starts at 0, for an operation that deals out its work as it goes


_SHARE = types.NamedTuple([types.intp, types.intp, types.CPointer(types.intp)], Share)

# While a forward pass is recorded, it takes each operation's row.
recorder: ContextVar[Callable[[bytes], None] | None] = ContextVar("recorder", default=None)


class Operation(Routine):
    """Decorates `function(boxed, share)`, where `boxed[0]` is a named tuple of arguments.

    The first of them is the number of rows to work on. Tensors arrive as typed pointers, and the
    function is compiled for each combination of types.
    """

    def __call__(self, arguments: tuple[Any, ...]) -> None:
        """Run it now, unless somebody is recording."""
        values: list[int | float] = []
        function, layout = _compiled(self, _flatten(arguments, values))
        row = layout.pack(function, torch.get_num_threads(), *values)
        record = recorder.get()
        if record is None:
            run(as_program([row]))
        else:
            record(row)


def as_program(rows: list[bytes]) -> np.ndarray:
    return np.frombuffer(bytearray().join(rows), np.int64).reshape(-1, _WIDTH)


def run(program: np.ndarray) -> None:
    _run(program.ctypes.data, len(program), torch.get_num_threads())


@helper
def rows_of(share: Share, rows: int) -> range:
    return range(rows * share.number // share.total, rows * (share.number + 1) // share.total)


def _flatten(arguments: tuple[Any, ...], values: list[int | float]) -> tuple[Any, ...]:
    """Adds the arguments to `values`. Returns their tuple's class, and then the kind of each."""
    kinds: list[Any] = [type(arguments)]
    for value in arguments:
        if isinstance(value, int | float):
            kinds.append(type(value))
            values.append(value)
        elif isinstance(value, tuple):
            kinds.append(_flatten(value, values))
        else:
            assert isinstance(value, Tensor)
            kinds.append(value.dtype)
            values.append(value.data_ptr())
    return tuple(kinds)


@cache
def _compiled(operation: Operation, kinds: tuple[Any, ...]) -> tuple[int, struct.Struct]:
    """The function's address, and the layout of its row. Every argument takes eight bytes."""
    fields = _formats(kinds)
    padding = _WIDTH - ROWS - len(fields)
    layout = struct.Struct(f"{8 * _FUNCTION}xqq{fields}{8 * padding}x")
    return operation.address(types.CPointer(_numba_type(kinds)), _SHARE), layout


def _formats(kind: Any) -> str:
    if isinstance(kind, tuple):
        return "".join(map(_formats, kind[1:]))
    return "d" if kind is float else "q"


def _numba_type(kind: Any) -> Any:
    if isinstance(kind, tuple):
        return types.BaseTuple.from_types(list(map(_numba_type, kind[1:])), kind[0])
    if isinstance(kind, torch.dtype):
        return POINTERS[kind]
    return types.float64 if kind is float else types.intp


@kernel
def _run(program: int, length: int, threads: int) -> None:
    _reset(program, length)
    for _ in prange(threads):
        _work(program, length)


@helper
def _reset(program: int, length: int) -> None:
    for index in range(length):
        row = pointer(program, intp(0)) + index * _WIDTH
        row[_TAKEN] = row[_DONE] = row[_COUNTER] = 0


@helper
def _work(program: int, length: int) -> None:
    for index in range(length):
        row = pointer(program, intp(0)) + index * _WIDTH
        number = fetch_add(row + _TAKEN, 1)
        while number < row[_SHARES]:
            call(row[_FUNCTION], (row + ROWS, Share(number, row[_SHARES], row + _COUNTER)))
            fetch_add(row + _DONE, 1)
            number = fetch_add(row + _TAKEN, 1)
        wait_for(row + _DONE, row[_SHARES])
