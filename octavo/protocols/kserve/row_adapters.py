"""The adapter of each row of an inference message."""

import numpy as np

from octavo.calls.catalog import Target
from octavo.engine.adapters import Adapter
from octavo.engine.errors import InvalidRequestError
from octavo.engine.limits import Limits
from octavo.protocols.kserve.lora_layout import adapter_from_tensors
from octavo.protocols.kserve.tensors import Tensors, row_of


class RowAdapters:
    """Rows may share their weights, which are then read and hashed once."""

    def __init__(self, tensors: Tensors, target: Target, limits: Limits) -> None:
        self._weights = tensors.get("lora_weights")
        self._config = tensors.get("lora_config")
        if (self._weights is None) != (self._config is None):
            raise InvalidRequestError("lora_weights", "and lora_config must come together")
        self._target = target
        self._limits = limits
        self._last_read: Adapter | None = None
        self._registered: dict[int, Adapter] = {}  # by task id; they hold digests, not weights

    def of_row(self, index: int, task_id: int | None) -> Adapter | None:
        target = self._target
        if task_id is None:
            if self._weights is not None:
                raise InvalidRequestError("lora_task_id", "is needed with lora_weights")
            return target.adapter
        if target.adapter is not None:
            problem = f"cannot be added to the adapter {target.name!r}"
            raise InvalidRequestError("lora_task_id", problem)
        known = self._registered.get(task_id)
        if self._weights is None or self._config is None:
            self._registered[task_id] = known or target.model.loras.task(task_id)
        else:
            adapter = self._read(self._weights, self._config, index)
            if known is None or known.digest != adapter.digest:
                self._registered[task_id] = target.model.loras.set_task(task_id, adapter)
        return self._registered[task_id]

    def _read(self, weights: np.ndarray, config: np.ndarray, index: int) -> Adapter:
        is_shared = len(weights) == 1 and len(config) == 1
        if is_shared and self._last_read is not None:
            return self._last_read
        projections = self._limits.projections
        if not projections:
            raise InvalidRequestError("lora_weights", "needs enable_lora")
        adapter = adapter_from_tensors(row_of(weights, index), row_of(config, index), projections)
        self._limits.check_adapter("lora_weights", adapter)
        self._last_read = adapter
        return adapter
