"""The adapter of each row of an inference message."""

import numpy as np

from octavo.calls.catalog import Target
from octavo.engine.adapters import Adapter
from octavo.engine.errors import InvalidRequestError
from octavo.engine.limits import Limits
from octavo.protocols.kserve.lora_layout import adapter_from_tensors
from octavo.protocols.kserve.tensors import Tensors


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
        self._stored: dict[int, Adapter] = {}  # by task id, without weights

    def of_row(self, index: int, task_id: int | None) -> Adapter | None:
        target = self._target
        if task_id is None:
            if self._weights is not None:
                raise InvalidRequestError("lora_task_id", "is needed with lora_weights")
            return target.adapter
        if target.adapter is not None:
            problem = f"cannot be added to the adapter {target.name!r}"
            raise InvalidRequestError("lora_task_id", problem)
        known = self._stored.get(task_id)
        if self._weights is None or self._config is None:
            self._stored[task_id] = known or target.model.loras.task(task_id)
        else:
            adapter = self._read(self._weights, self._config, index)
            if known is None or known.digest != adapter.digest:
                self._stored[task_id] = target.model.loras.set_task(task_id, adapter)
        return self._stored[task_id]

    def _read(self, weights: np.ndarray, config: np.ndarray, index: int) -> Adapter:
        if self._last_read is not None and len(weights) == len(config) == 1:
            return self._last_read
        if not self._limits.projections:
            raise InvalidRequestError("lora_weights", "needs enable_lora")
        rows = weights[index % len(weights)], config[index % len(config)]
        self._last_read = adapter_from_tensors(*rows, self._limits.projections)
        self._limits.check_adapter("lora_weights", self._last_read)
        return self._last_read
