"""Hands an engine process's messages to its scheduler. Grammars compile beside the steps."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from octavo.engine.adapters import AdapterCache
from octavo.engine.errors import EngineError
from octavo.engine.limits import Limits
from octavo.engine.request import Delta, Request
from octavo.engine.sampling_params import SamplingParams
from octavo.engine.scheduling.scheduler import Scheduler
from octavo.engine.structured import Guide
from octavo.replicas.process.wire import Abort

if TYPE_CHECKING:
    from octavo.text.grammars import Grammars


class Compiled(NamedTuple):
    request: Request
    guide: Future[Guide]


class Dispatcher:
    def __init__(
        self, scheduler: Scheduler, adapters: AdapterCache, requeue: Callable[[Compiled], None]
    ) -> None:
        self._scheduler = scheduler
        self._adapters = adapters
        self._requeue = requeue
        self._grammars: Grammars | None = None
        self._compiler = ThreadPoolExecutor(1)
        self._compiling: dict[str, Future[Guide]] = {}

    def index(self, tokenizer_json: str, limits: Limits) -> None:
        """At start-up, because on first use it would stall every stream."""
        with suppress(ImportError, ValueError):  # then only structured requests fail
            from octavo.text.grammars import Grammars

            self._grammars = Grammars(tokenizer_json, limits)

    def take(self, message: Request | Abort | Compiled) -> Delta | None:
        """Returns the last delta of a request that cannot start."""
        if isinstance(message, Compiled):
            return self._start(*message)
        if isinstance(message, Abort):
            if future := self._compiling.pop(message.request_id, None):
                future.cancel()
            self._scheduler.abort(message.request_id, message.index)
            return None
        message.adapter = message.adapter and self._adapters.use(message.adapter)
        if message.params.structured_outputs is None:
            self._scheduler.add(message)
            return None
        future = self._compiler.submit(self._compile, message.params)
        self._compiling[message.request_id] = future
        future.add_done_callback(lambda done: self._requeue(Compiled(message, done)))
        return None

    def _start(self, request: Request, guide: Future[Guide]) -> Delta | None:
        if self._compiling.pop(request.request_id, None) is None:  # aborted meanwhile
            return None
        if error := guide.exception():
            index = min(request.samples)
            return Delta(request.request_id, index, finish_reason="error", error=str(error))
        self._scheduler.add(request, guide.result())
        return None

    def _compile(self, params: SamplingParams) -> Guide:
        if self._grammars is None:
            raise EngineError("llguidance cannot read this model's tokenizer")
        return self._grammars.guide(params)
