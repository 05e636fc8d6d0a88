"""The loop that joins the scheduler to the device."""

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from octavo.engine.commands import (
    TAGS,
    AbortAll,
    CheckWeights,
    Command,
    Pause,
    Reply,
    ResetCache,
    Resume,
    Sleep,
    Status,
    UpdateWeights,
    Wake,
)
from octavo.engine.config import EngineConfig
from octavo.engine.draft_model import DraftModel
from octavo.engine.errors import ConfigError, EngineError
from octavo.engine.models.description import ModelDescription, describe
from octavo.engine.ranks.commands import execute_on_rank
from octavo.engine.ranks.driver import WorkerRanks
from octavo.engine.ranks.hosts import Hosts
from octavo.engine.request import Delta
from octavo.engine.runtime.residency import Residency
from octavo.engine.runtime.startup import limits_of, start_runner
from octavo.engine.scheduling.scheduler import Scheduler
from octavo.engine.scheduling.speculation import Speculation
from octavo.engine.step import StepResult
from octavo.kernels.collectives import Group


class Engine:
    """Requests are added to and aborted in `scheduler`; `step` moves them all forward.

    Anything else that changes a running engine is a command, for `execute`.
    """

    def __init__(
        self,
        config: EngineConfig,
        description: ModelDescription | None = None,
        hosts: Hosts | None = None,
    ) -> None:
        """Without `hosts`, all ranks run on this machine."""
        description = description or describe(config)
        self._config = config
        self._description = description
        self._workers: WorkerRanks | None = None
        self._end_workers: Callable[[], object] = lambda: None
        self._ranks_diverged = False
        if config.tensor_parallel_size == 1:
            self.runner, self.limits = start_runner(config, description, Group())
        else:
            self._start_group(description, hosts)
        self._residency = Residency(self.runner, config, self.limits.num_kv_blocks)
        self.status = Status()
        # A CPU has finished a step when the launch returns, so overlap would only delay its result.
        overlaps = config.overlap_steps
        if overlaps is None:
            overlaps = self.runner.device.type == "cuda"
        self._max_in_flight = 2 if overlaps else 1
        self.reset()

    @property
    def has_work(self) -> bool:
        """Requests that are frozen do not count."""
        return (self.status.can_step and self.scheduler.has_work) or bool(self._retired)

    def reset(self) -> None:
        """Drop every request and the prefix cache.

        Blocks are published before they are written, so this must follow an interrupted step.
        """
        self._in_flight: deque[Callable[[], StepResult]] = deque()
        self._retired: list[Delta] = []  # for `step` to return
        self._draft: DraftModel | None = None
        self._speculation: Speculation | None = None
        lookup_tokens = self._config.prompt_lookup_tokens
        wanted = self._config.speculation
        if wanted is not None and wanted.method == "ngram":
            lookup_tokens = wanted.num_speculative_tokens
        elif wanted is not None:
            self._start_speculating(wanted.num_speculative_tokens)
        self.scheduler = Scheduler(
            self.limits,
            max_num_seqs=self._config.max_num_seqs,
            token_budget=self.runner.token_budget,
            prefix_caching=self._config.enable_prefix_caching,
            max_loras=self.runner.adapters.count,
            prompt_lookup_tokens=lookup_tokens,
        )

    def step(self) -> list[Delta]:
        """Launch step N + 1, then retire step N, so that the device never waits for Python."""
        if self.status.can_step:
            with self._stepping():
                self._step()
        deltas = self._retired
        self._retired = []
        return deltas

    def finish_steps(self) -> None:
        """Retire the steps in flight. The next `step` returns their deltas."""
        with self._stepping():
            while self._in_flight:
                self._retire_oldest()

    def execute(self, command: Command) -> Reply:
        """Carry out a command between two steps, and wait for every rank.

        It does not wait for running requests. Whoever wants them finished first steps until then.
        """
        if not isinstance(command, Command):
            raise TypeError(f"{command!r} is not a command")
        self.finish_steps()
        self._prepare(command)
        reply = self._on_all_ranks(command)
        self._conclude(command)
        return reply

    def close(self) -> None:
        self._end_workers()

    def _prepare(self, command: Command) -> None:
        """What the ranks may destroy is given up first, in case they are interrupted."""
        match command:
            case CheckWeights() | UpdateWeights() if self.runner.group.num_hosts > 1:
                # They lie in this machine's files or memory.
                raise ConfigError("weight updates are not supported for ranks on several machines")
            case UpdateWeights(weights):
                self._on_all_ranks(CheckWeights(weights))  # every rank, before any writes
                self.scheduler.drop_device_state()
                self.status = replace(self.status, has_weights=False)
            case Sleep(level):
                self.scheduler.drop_device_state()
                self._reset_draft_cache()
                has_weights = self.status.has_weights and level == 1
                self.status = replace(self.status, asleep=list(TAGS), has_weights=has_weights)

    def _conclude(self, command: Command) -> None:
        match command:
            case ResetCache():
                self.scheduler.reset_prefix_cache()
                self._reset_draft_cache()
            case AbortAll():
                self._report(self.scheduler.abort_all())
            case UpdateWeights(_, version):
                self.status = replace(self.status, version=version, has_weights=True)
            case Wake(tags):
                asleep = [tag for tag in self.status.asleep if tag not in tags]
                self.status = replace(self.status, asleep=asleep)
            case Pause(mode, clear_cache):
                if mode == "abort":
                    self._report(self.scheduler.abort_all())
                if clear_cache:
                    self.scheduler.reset_prefix_cache()
                    self._reset_draft_cache()
                self.status = replace(self.status, pause=mode)
            case Resume():
                self.status = replace(self.status, pause=None)

    def _on_all_ranks(self, command: Command) -> Reply:
        if self._workers is None:
            ranks = [execute_on_rank(self._residency, command)]
        else:
            with self._all_ranks() as workers:
                workers.announce(command)
                ranks = [execute_on_rank(self._residency, command)]
                ranks += workers.answers(self._config.stall_timeout_s)
        for rank in ranks:
            if rank.refusal is not None:
                raise ConfigError(rank.refusal)
        return Reply(ranks)

    def _start_speculating(self, most_tokens: int) -> None:
        runner = self.runner.draft
        if runner is not None and self._description.draft is not None:
            num_blocks = self.limits.num_kv_blocks
            limits = limits_of(runner, self._config, self._description.draft, num_blocks)
            self._draft = DraftModel(runner, limits, self.limits.vocab_size)
        proposer = None if self._draft is None else self._draft.propose
        self._speculation = Speculation(most_tokens, self.runner.free_tokens, proposer)

    def _reset_draft_cache(self) -> None:
        if self._draft is not None:
            self._draft.reset_prefix_cache()

    def _speculate(self, speculation: Speculation) -> None:
        scheduler = self.scheduler
        if speculation.is_due(scheduler.running, scheduler.batch_size):
            while self._in_flight:  # a draft needs every token before it
                self._retire_oldest()
            speculation.propose(scheduler.running, scheduler.batch_size)

    def _step(self) -> None:
        if self._speculation is not None:
            self._speculate(self._speculation)
        plan = self.scheduler.plan()
        if plan is not None:
            if self._workers is not None:
                self._workers.send(plan)
            self._in_flight.append(self.runner.launch(plan))
        if self._in_flight and (plan is None or len(self._in_flight) == self._max_in_flight):
            self._retire_oldest()

    def _retire_oldest(self) -> None:
        wait_for_result = self._in_flight.popleft()
        self._report(self.scheduler.retire(wait_for_result()))

    def _report(self, deltas: list[Delta]) -> None:
        """Only here is it certain which weights made a token: no step outlasts an update."""
        version = self.status.version
        for delta in deltas:
            delta.weight_version = version.label
            delta.weight_serial = version.serial
        self._retired += deltas

    def _start_group(self, description: ModelDescription, hosts: Hosts | None) -> None:
        config = self._config
        self._workers = WorkerRanks(config, description, hosts)
        self._end_workers = weakref.finalize(self, self._workers.close)
        with self._all_ranks() as workers:
            self.runner, self.limits = start_runner(config, description, workers.start())
            workers.finish_starting()

    @contextmanager
    def _stepping(self) -> Iterator[None]:
        if self._workers is None:
            yield
        else:
            with self._all_ranks() as workers, workers.deadline():
                yield

    @contextmanager
    def _all_ranks(self) -> Iterator[WorkerRanks]:
        """Once rank 0 has left some shared work unfinished, the ranks can never agree again."""
        assert self._workers is not None
        self._workers.owner.check()
        if self._ranks_diverged:
            raise EngineError("this tensor-parallel engine has failed or was interrupted")
        try:
            yield self._workers
        except BaseException as error:
            self._ranks_diverged = True
            names_its_cause = isinstance(error, ConfigError | EngineError)
            try:
                if isinstance(error, Exception) and not names_its_cause:
                    raise self._workers.explain(error) from error
                raise
            finally:
                self.close()
