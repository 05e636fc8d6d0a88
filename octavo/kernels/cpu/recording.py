"""Records a forward pass as programs, so that a model needs no code of its own for that.

Our operations are noted with the addresses of their tensors. Whatever else the model asks of torch
is noted too, and is called between two programs at every replay.
"""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextvars import copy_context
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from octavo.kernels.cpu import program

aten = torch.ops.aten
_ALLOCATIONS = (aten.empty.memory_format, aten.new_empty.default)

Step = Callable[[int], object]  # takes the number of tokens


class Recording:
    """Implements `Replay`."""

    def __init__(self, forward: Callable[[], Tensor], num_tokens: int) -> None:
        recorder = _Recorder(num_tokens)
        self._output = copy_context().run(recorder.record, forward)
        self._steps = recorder.steps
        self._buffers = recorder.pool.buffers

    def __call__(self, num_tokens: int) -> Tensor:
        for step in self._steps:
            step(num_tokens)
        return self._output


class _Pool:
    """Memory that is used again once its tensor is dropped, so all layers share a few buffers."""

    def __init__(self) -> None:
        self.buffers: list[Tensor] = []
        self._free: defaultdict[int, list[Tensor]] = defaultdict(list)  # by size

    def like(self, tensor: Tensor) -> Tensor:
        size = math.ceil(max(tensor.nbytes, 1) / 64) * 64
        if not self._free[size]:
            self.buffers.append(torch.zeros(size, dtype=torch.uint8))
            self._free[size].append(self.buffers[-1])
        buffer = self._free[size].pop()
        lease = buffer.numpy()  # it lives for as long as any view of the result does
        weakref.finalize(lease, self._free[size].append, buffer)
        return torch.from_numpy(lease).view(tensor.dtype)[: tensor.numel()].view(tensor.shape)


class _Recorder(TorchDispatchMode):
    """Our operations do not run, so torch sees values that mean nothing."""

    def __init__(self, num_tokens: int) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.pool = _Pool()
        self._num_tokens = num_tokens
        self._rows: list[bytes] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing here is compiled by torch, and importing its compiler takes seconds

    def record(self, forward: Callable[[], Tensor]) -> Tensor:
        program.recorder.set(self._rows.append)
        with self:
            output = forward()
        self._end_program()
        return output

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        again = partial(function, *args, **(kwargs or {}))
        result = again()
        if function in _ALLOCATIONS:
            return self.pool.like(result)
        if function._schema.is_mutable:
            self._add_call(again)
        elif not _is_view(result, args):
            assert isinstance(result, Tensor), f"{function} cannot be replayed"
            self._add_call(lambda: result.copy_(again()))
        return result

    def _add_call(self, function: Callable[[], object]) -> None:
        self._end_program()
        self.steps.append(lambda _: function())

    def _end_program(self) -> None:
        if self._rows:
            operations = program.as_program(self._rows)
            rows_per_token = operations[:, program.ROWS] // self._num_tokens
            self.steps.append(partial(_run, operations, rows_per_token))
            self._rows.clear()


def _run(operations: np.ndarray, rows_per_token: np.ndarray, num_tokens: int) -> None:
    """Padding comes last, and is left out."""
    operations[:, program.ROWS] = rows_per_token * num_tokens
    program.run(operations)


def _is_view(result: Any, args: Any) -> bool:
    results = set(_storages([result]))
    return bool(results) and results <= set(_storages(args))


def _storages(values: Any) -> Iterator[int]:
    for value in values:
        if isinstance(value, Tensor):
            yield value.untyped_storage().data_ptr()
        elif isinstance(value, list | tuple):
            yield from _storages(value)
