"""bfloat16 products of many rows through oneDNN, for Intel's AMX and Arm's matrix units."""

import weakref

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo.kernels.cpu import dots
from octavo.kernels.cpu.panels import Panels
from octavo.kernels.cpu.vectors import CPU_FEATURES
from octavo.kernels.host_memory import free_host_memory
from octavo.kernels.parameter import DenseParameter

CAN_PACK = dots.HAS_AMX
IS_FASTER = dots.HAS_AMX or "+bf16" in CPU_FEATURES
# Its sums may depend on the batch, so smaller steps, and with them all recorded ones, stay away.
FEWEST_ROWS = 128

_SHARE_FOR_COPIES = 0.1  # of the memory that is free once the model is loaded


class CopyBudget:
    """The memory that one model's second copies may take."""

    def __init__(self) -> None:
        self._bytes_left: float | None = None

    def take(self, num_bytes: int, holder: object) -> bool:
        """They come back when `holder` is dropped, as in sleep."""
        if self._bytes_left is None:
            self._bytes_left = _SHARE_FOR_COPIES * free_host_memory()
        fits = num_bytes <= self._bytes_left
        if fits:
            self._bytes_left -= num_bytes
            weakref.finalize(holder, self._give_back, num_bytes)
        return fits

    def _give_back(self, num_bytes: int) -> None:
        assert self._bytes_left is not None
        self._bytes_left += num_bytes


class OneDnnProduct:
    """oneDNN has a layout of its own. The weight is packed once, or else copied for each call."""

    def __init__(
        self, panels: Panels, outputs: int, bias: DenseParameter | None, budget: CopyBudget
    ) -> None:
        self._budget = budget
        self._panels = panels
        self._outputs = outputs
        self._bias = bias
        self._packed: Tensor | None = None
        self._packed_after = -1  # so many writes

    def __call__(self, x: Tensor) -> Tensor:
        if self._packed_after != self._panels.num_writes:
            self._packed_after = self._panels.num_writes
            num_bytes = self._panels.tensor.nbytes
            has_room = self._packed is not None or self._budget.take(num_bytes, self)
            if CAN_PACK and has_room:
                weight = self._weight().contiguous()
                self._packed = torch.ops.mkldnn._reorder_linear_weight(weight, len(x))
        bias = None if self._bias is None else self._bias.tensor.to(x.dtype)
        if self._packed is None:
            return F.linear(x, self._weight(), bias)
        out: Tensor = torch.ops.mkldnn._linear_pointwise(x, self._packed, bias, "none", [], "")
        return out

    def _weight(self) -> Tensor:
        """[outputs, inputs]"""
        return self._panels.transposed()[:, : self._outputs].T
