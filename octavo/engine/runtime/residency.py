"""What one rank holds in memory: it replaces the weights, frees them and the KV, and restores them.

An update writes in place, so graphs stay valid. Sleep drops the whole model, and waking builds it
again, so no layer needs to know how to free its storage.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from octavo.engine.commands import TAGS, Tag
from octavo.engine.config import EngineConfig
from octavo.engine.errors import ConfigError
from octavo.engine.loading.checkpoint import StoredTensor
from octavo.engine.loading.staging import open_staged
from octavo.engine.loading.table import Headers, checked, read_headers, would_round, write
from octavo.engine.runtime.assembly import check_load_format
from octavo.engine.runtime.memory import (
    check_weights_fit,
    is_out_of_memory,
    least_of_ranks,
    release_memory,
    trim_host_memory,
    weight_bytes,
)
from octavo.engine.runtime.runner import Runner
from octavo.engine.runtime.startup import prepare_graphs
from octavo.engine.staged_weights import LocalWeights, StagedWeights, WeightFiles
from octavo.kernels.collectives import Group


class Residency:
    def __init__(self, runner: Runner, config: EngineConfig, num_kv_blocks: int) -> None:
        self.runner = runner
        self._config = config
        self._num_kv_blocks = num_kv_blocks
        self._asleep: set[Tag] = set()
        self._has_storage = True  # for the weights
        self._host_copy: list[Tensor] | None = None  # of a GPU's storage, during level 1 sleep
        self._draft = (
            None if runner.draft is None else Residency(runner.draft, config, num_kv_blocks)
        )

    def check(self, weights: StagedWeights) -> None:
        """A `ConfigError` from here has changed nothing."""
        tensors = self._open(weights)
        if would_round(self.runner.weights, tensors):  # the narrow storage frees the other half
            check_weights_fit(weight_bytes(tensors, self._config) // 2, Group())
        if not self._has_storage and self.runner.device.type != "cpu":
            problem = _lack_of_memory(partial(self._allocate_storage, self.runner.weights.headers))
            self._free_storage()
            release_memory()
            if problem is not None:
                raise ConfigError(f"there is no memory for the update: {problem}")

    def update(self, weights: StagedWeights) -> None:
        try:
            tensors = self._open(weights)
            if isinstance(weights, LocalWeights):
                weights.tensors.clear()  # or none could be freed before all are written
            self._host_copy = None
            if would_round(self.runner.weights, tensors):
                self._free_storage()  # a CPU kept the last checkpoint in 16 bits
            if not self._has_storage:
                self._allocate_storage(read_headers(tensors))
            write(self.runner.weights, tensors)
        except (ConfigError, torch.OutOfMemoryError) as error:
            raise ConfigError(f"{error}. The old weights are lost; update them again") from None
        if "weights" in self._asleep:
            self._move_to_host()
            release_memory()
        if not self._asleep and self.runner.graphs is None:
            prepare_graphs(self.runner, self._config)

    def sleep(self, level: int) -> None:
        if self._draft is not None:
            self._draft.sleep(level=1)  # no update brings its weights back
        self._asleep = set(TAGS)
        self.runner.drop_graphs()
        self.runner.allocate_cache(0)
        if level == 1:
            self._move_to_host()
        else:
            self._host_copy = None
            self._free_storage()
        release_memory()

    def wake(self, tags: list[Tag]) -> None:
        waking = self._asleep.intersection(tags)
        problem = self._try_to_wake(waking) if waking else None
        if problem is not None:
            self._undo_waking(waking)
            raise ConfigError(f"there is no memory to wake up in: {problem}")
        if "weights" in waking:
            self._host_copy = None
        self._asleep -= waking
        if self._draft is not None:
            self._draft.wake(tags)

    def _open(self, weights: StagedWeights) -> dict[str, StoredTensor]:
        """In standard form, and checked against the model."""
        if isinstance(weights, WeightFiles):
            check_load_format(self._config, weights.paths)
        try:
            return checked(self.runner.weights, open_staged(weights))
        except ConfigError:
            raise
        except Exception as error:  # however odd a file is, it must not end every replica
            raise ConfigError(f"the update cannot be read: {error!r}") from error

    def _try_to_wake(self, tags: set[Tag]) -> str | None:
        """On all ranks or on none: a trainer may still hold the memory of one."""
        runner = self.runner
        problem = _lack_of_memory(partial(self._restore, tags))
        if runner.group.size > 1:
            if problem is not None:
                self._undo_waking(tags)  # the vote takes memory too
            if not least_of_ranks(int(problem is None), runner.group, runner.device):
                return problem or "on another rank"
        if problem is not None or tags != self._asleep:
            return problem
        if runner.group.size == 1:
            return _lack_of_memory(partial(prepare_graphs, runner, self._config))
        prepare_graphs(runner, self._config)  # it runs collectives, so no rank can back out
        return None

    def _restore(self, tags: set[Tag]) -> None:
        runner = self.runner
        if "weights" in tags and not self._has_storage:
            self._allocate_storage(runner.weights.headers)
            if self._host_copy is not None:
                for tensor, saved in zip(runner.weights.storage(), self._host_copy, strict=True):
                    tensor.copy_(saved)
        if "kv_cache" in tags:
            runner.allocate_cache(self._num_kv_blocks)

    def _undo_waking(self, tags: set[Tag]) -> None:
        self.runner.drop_graphs()
        if "weights" in tags and self.runner.device.type != "cpu":
            self._free_storage()
        if "kv_cache" in tags:
            self.runner.allocate_cache(0)
        release_memory()

    def _move_to_host(self) -> None:
        if self._has_storage and self.runner.device.type != "cpu":
            self._host_copy = [tensor.cpu() for tensor in self.runner.weights.storage()]
            self._free_storage()

    def _free_storage(self) -> None:
        runner = self.runner
        runner.set_model(*runner.factory.without_memory(runner.weights.headers))
        self._has_storage = False
        trim_host_memory()

    def _allocate_storage(self, headers: Headers) -> None:
        runner = self.runner
        runner.set_model(*runner.factory.empty(headers))
        self._has_storage = True
        if runner.device.type != "cpu":
            runner.adapters.reserve(runner.adapters.count)


def _lack_of_memory(action: Callable[[], None]) -> str | None:
    """Runs it, and returns the allocator's complaint if it has one."""
    try:
        action()
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        return str(error)
    return None
