"""Runs row requests on one engine, which it starts again whenever it is lost."""

import asyncio
import json
import logging
from collections import Counter
from collections.abc import AsyncGenerator, Callable
from contextlib import AbstractContextManager, aclosing, nullcontext

from octavo.batch.calls import plan_row
from octavo.batch.config import StageConfig
from octavo.batch.results import Json, error_result
from octavo.calls.async_loop import RunningCall, Sender
from octavo.calls.call import Call
from octavo.calls.progress import Progress
from octavo.calls.prompts import RequestBuilder
from octavo.engine.config import EngineConfig
from octavo.engine.errors import ConfigError, EngineError, EngineLostError, InvalidRequestError
from octavo.engine.ranks.hosts import Hosts
from octavo.engine.request import Request
from octavo.replicas.process.client import EngineClient
from octavo.text.tokenizer import Tokenizer, load_tokenizer, torch_hidden

logger = logging.getLogger("octavo")

# A request that was there twice when its engine died runs apart from other such requests. If that
# kills the engine twice more, it is the cause.
_LOSSES_BEFORE_SUSPECT = 2
_MAX_LOSSES = 4
_MAX_RESTARTS_WITHOUT_PROGRESS = 2 * _MAX_LOSSES


class BrokenEngineError(Exception):
    """No row is at fault, so none may be marked as failed."""


class Worker:
    def __init__(
        self,
        config: StageConfig,
        engine: EngineConfig,
        launch: Callable[[], Hosts | None] = lambda: None,
    ) -> None:
        """`launch` readies the engine's other machines, if it has any, before each start."""
        self._config = config
        self._engine_config = engine
        self._launch = launch
        with torch_hidden():
            self._client = self._start_engine(load_tokenizer(engine))
        self._builder = RequestBuilder(self._client.tokenizer, self._client.limits, seed=None)
        self._restarting = asyncio.Lock()
        self._one_suspect_at_a_time = asyncio.Lock()
        self._restarts_without_progress = 0  # since a sample last ran to its end

    async def run(self, row_request: str, tokens: Counter[str]) -> Json:
        """Whatever is wrong with the row becomes its result. Adds its work to `tokens`."""
        row = json.loads(row_request)
        try:
            plan = plan_row(row, self._builder, self._config)
            with RunningCall(Call(plan.requests), self._open_sender) as running:
                update = await running.whole()
            tokens["prompt_tokens"] += update.usage.prompt_tokens
            tokens["cached_tokens"] += update.usage.cached_tokens
            tokens["generated_tokens"] += update.usage.generated_tokens
            return plan.render(update)
        except BrokenEngineError:
            raise
        except Exception as error:
            if not isinstance(error, InvalidRequestError | EngineError):
                logger.exception("Unexpected error in a row.")
            return error_result(error, "openai" if "body" in row else self._config.task)

    def _start_engine(self, tokenizer: Tokenizer | None) -> EngineClient:
        return EngineClient(self._engine_config, tokenizer, self._launch())

    def _open_sender(self, request: Request) -> AbstractContextManager[Sender]:
        return nullcontext(_Retries(self._generate, self._one_suspect_at_a_time))

    async def _generate(self, request: Request) -> AsyncGenerator[Progress, None]:
        if self._client.failure is not None:
            # Shielded: a row that fails cancels its requests, and a thread that is starting an
            # engine would go on, and leave a process that nobody owns.
            await asyncio.shield(self._restart())
        with self._client.submit(request) as stream:
            async for deltas in stream:
                if any(delta.finish_reason for delta in deltas):
                    self._restarts_without_progress = 0
                yield Progress.local(deltas)

    async def _restart(self) -> None:
        async with self._restarting:
            failure = self._client.failure
            if failure is None:  # another request has done it meanwhile
                return
            if self._restarts_without_progress == _MAX_RESTARTS_WITHOUT_PROGRESS:
                raise BrokenEngineError(f"an engine keeps failing: {failure}")
            self._restarts_without_progress += 1
            logger.warning("Starting the engine again: %s", failure)
            self._client.close()
            try:
                self._client = await asyncio.to_thread(self._start_engine, self._client.tokenizer)
            except (ConfigError, EngineError) as error:
                self._client.failure = str(error)


class _Retries:
    """The `Sender` of one request. It finds out whether that request is what kills engines."""

    def __init__(
        self,
        generate: Callable[[Request], AsyncGenerator[Progress, None]],
        suspects_lock: asyncio.Lock,
    ) -> None:
        self._generate = generate
        self._suspects_lock = suspects_lock
        self._num_losses = 0

    async def send(self, request: Request) -> AsyncGenerator[Progress, None]:
        is_suspect = self._num_losses >= _LOSSES_BEFORE_SUSPECT
        turn = self._suspects_lock if is_suspect else nullcontext()
        async with turn, aclosing(self._generate(request)) as stream:
            async for progress in stream:
                yield progress

    async def recover(self, error: EngineError) -> None:
        if not isinstance(error, EngineLostError):
            raise error
        if error.accepted:
            self._num_losses += 1
        if self._num_losses == _MAX_LOSSES:
            raise EngineError(f"the engine was lost {_MAX_LOSSES} times with this row: {error}")
