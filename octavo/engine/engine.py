"""The loop that joins the scheduler to the device."""

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from octavo.engine.config import EngineConfig
from octavo.engine.errors import ConfigError, EngineError
from octavo.engine.loading.files import ModelFiles
from octavo.engine.models.registry import describe
from octavo.engine.ranks.workers import WorkerRanks
from octavo.engine.request import Delta
from octavo.engine.runtime.startup import start_runner
from octavo.engine.scheduling.scheduler import Scheduler
from octavo.engine.step import StepResult
from octavo.kernels.collectives import Group


class Engine:
    """Requests are added to and aborted in `scheduler`; `step` moves them all forward."""

    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self._workers: WorkerRanks | None = None
        self._end_workers: Callable[[], object] = lambda: None
        self._out_of_step = False
        if config.tensor_parallel_size == 1:
            self.runner, self.limits = start_runner(config, Group())
        else:
            self._start_group()
        # A CPU has finished a step when the launch returns, so overlap would only delay its result.
        on_gpu = self.runner.device.type == "cuda"
        self._depth = 2 if (on_gpu if config.overlap_steps is None else config.overlap_steps) else 1
        self.reset()

    def reset(self) -> None:
        """Drop every request and the prefix cache.

        Blocks are published before they are written, so this must follow an interrupted step.
        """
        self._in_flight: deque[Callable[[], StepResult]] = deque()
        self.scheduler = Scheduler(
            self.limits,
            max_num_seqs=self._config.max_num_seqs,
            token_budget=self.runner.token_budget,
            prefix_caching=self._config.enable_prefix_caching,
            max_loras=self._config.max_loras,
            prompt_lookup_tokens=self._config.prompt_lookup_tokens,
        )

    def step(self) -> list[Delta]:
        """Launch step N + 1, then retire step N, so that the device never waits for Python."""
        if self._workers is None:
            return self._step()
        with self._all_ranks():
            deltas = self._step()
            if self.runner.group.aborted:
                raise RuntimeError("a rank was lost")
        return deltas

    def check_ranks(self) -> None:
        """While idle, nothing else would notice a lost rank."""
        if self._workers is not None:
            with self._all_ranks() as workers:
                workers.check(self._config.stall_timeout_s)

    def close(self) -> None:
        self._end_workers()

    def _step(self) -> list[Delta]:
        plan = self.scheduler.plan()
        if plan is not None:
            if self._workers is not None:
                self._workers.send(plan)
            self._in_flight.append(self.runner.launch(plan))
        if self._in_flight and (plan is None or len(self._in_flight) == self._depth):
            wait_for_result = self._in_flight.popleft()
            return self.scheduler.retire(wait_for_result())
        return []

    def _start_group(self) -> None:
        config = self._config
        describe(ModelFiles(config.model, config.revision), config.tensor_parallel_size)
        self._workers = WorkerRanks(config)
        self._end_workers = weakref.finalize(self, self._workers.close)
        with self._all_ranks() as workers:
            self.runner, self.limits = start_runner(config, workers.start())
            workers.finish_starting()

    @contextmanager
    def _all_ranks(self) -> Iterator[WorkerRanks]:
        """Once rank 0 has left some shared work unfinished, the ranks can never agree again."""
        assert self._workers is not None
        if self._out_of_step:
            raise EngineError("this tensor-parallel engine has failed or was interrupted")
        try:
            yield self._workers
        except BaseException as error:
            self._out_of_step = True
            try:
                if isinstance(error, Exception) and not isinstance(
                    error, ConfigError | EngineError
                ):
                    raise self._workers.explain(error) from error
                raise
            finally:
                self.close()
