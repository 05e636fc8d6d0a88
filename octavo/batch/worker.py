"""Carries out orders on one engine, which it starts again whenever it is lost."""

import asyncio
import json
import logging
from collections import Counter
from contextlib import nullcontext

from octavo.batch.calls import plan_call
from octavo.batch.config import StageConfig
from octavo.batch.results import Json, error_result
from octavo.calls.prompts import RequestBuilder
from octavo.engine.config import EngineConfig
from octavo.engine.errors import ConfigError, EngineError, EngineLostError, InvalidRequestError
from octavo.engine.request import Delta, Request
from octavo.replicas.process.client import EngineClient
from octavo.text.streams import coalesce
from octavo.text.tokenizer import load_tokenizer_without_torch

logger = logging.getLogger("octavo")

# A request that was there twice when its engine died runs apart from other such requests. If that
# kills the engine twice more, it is the cause.
_LOSSES_BEFORE_SUSPECT, _MAX_LOSSES = 2, 4
_MAX_FRUITLESS_RESTARTS = 2 * _MAX_LOSSES


class BrokenEngineError(Exception):
    """No row is at fault, so none may be marked as failed."""


class Worker:
    def __init__(self, config: StageConfig, engine: EngineConfig) -> None:
        self._config = config
        self._engine = engine
        self._client = EngineClient(self._engine, load_tokenizer_without_torch(self._engine))
        self._builder = RequestBuilder(self._client.tokenizer, self._client.limits, seed=None)
        self._restarting = asyncio.Lock()
        self._suspects = asyncio.Lock()
        self._num_fruitless_restarts = 0

    async def run(self, order: str, tokens: Counter[str]) -> Json:
        """Whatever is wrong with the row becomes its result. Adds its work to `tokens`."""
        content = json.loads(order)
        try:
            call = plan_call(content, self._builder, self._config)
            runs = await asyncio.gather(*map(self._complete, call.requests))
            for request, deltas in zip(call.requests, runs, strict=True):
                tokens["prompt_tokens"] += len(request.input_token_ids)
                tokens["cached_tokens"] += deltas[0].num_cached_tokens
                tokens["generated_tokens"] += sum(len(delta.token_ids) for delta in deltas)
            return call.result([(i, delta) for i, deltas in enumerate(runs) for delta in deltas])
        except BrokenEngineError:
            raise
        except Exception as error:
            if not isinstance(error, InvalidRequestError | EngineError):
                logger.exception("Unexpected error in a row.")
            return error_result(error, "openai" if "body" in content else self._config.task)

    async def _complete(self, request: Request) -> list[Delta]:
        losses = 0
        while losses < _MAX_LOSSES:
            async with self._suspects if losses >= _LOSSES_BEFORE_SUSPECT else nullcontext():
                try:
                    with (await self._live_client()).submit(request) as stream:
                        deltas = coalesce([delta async for part in stream for delta in part])
                except EngineLostError as loss:
                    losses, reason = losses + loss.accepted, loss
                    continue
            self._num_fruitless_restarts = 0
            for failure in filter(None, map(Delta.failure, deltas)):
                raise failure
            return deltas
        raise EngineError(f"the engine was lost {losses} times with this row: {reason}")

    async def _live_client(self) -> EngineClient:
        async with self._restarting:
            if (failure := self._client.failure) is not None:
                if self._num_fruitless_restarts == _MAX_FRUITLESS_RESTARTS:
                    raise BrokenEngineError(f"an engine keeps failing: {failure}")
                self._num_fruitless_restarts += 1
                logger.warning("Starting the engine again: %s", failure)
                self._client.close()
                try:
                    self._client = await asyncio.to_thread(
                        EngineClient, self._engine, self._client.tokenizer
                    )
                except (ConfigError, EngineError) as error:
                    self._client.failure = str(error)
            return self._client
