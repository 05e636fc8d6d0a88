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
from octavo.replicas.process.messages import Abort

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

    def index_vocabulary(self, tokenizer_json: str, limits: Limits) -> None:
        """At start-up, because on first use it would stall every stream."""
        with suppress(ImportError, ValueError):  # then only structured requests fail
            from octavo.text.grammars import Grammars

            self._grammars = Grammars(tokenizer_json, limits)

    def dispatch(self, message: Request | Abort | Compiled) -> list[Delta]:
        """Returns the last delta of a request that cannot start."""
        match message:
            case Request():
                self._add(message)
            case Abort():
                self._abort(message)
            case Compiled(request, guide):
                return self._add_guided(request, guide)
        return []

    def _add(self, request: Request) -> None:
        if request.adapter is not None:
            request.adapter = self._adapters.use(request.adapter)
        if request.params.structured_outputs is None:
            self._scheduler.add(request)
            return
        guide = self._compiler.submit(self._compile, request.params)
        self._compiling[request.request_id] = guide
        guide.add_done_callback(lambda done: self._requeue(Compiled(request, done)))

    def _abort(self, abort: Abort) -> None:
        guide = self._compiling.pop(abort.request_id, None)
        if guide is not None:
            guide.cancel()
        self._scheduler.abort(abort.request_id, abort.index)

    def _add_guided(self, request: Request, guide: Future[Guide]) -> list[Delta]:
        if self._compiling.pop(request.request_id, None) is None:  # aborted meanwhile
            return []
        error = guide.exception()
        if error is not None:
            index = min(request.samples)
            return [Delta(request.request_id, index, finish_reason="error", error=str(error))]
        self._scheduler.add(request, guide.result())
        return []

    def _compile(self, params: SamplingParams) -> Guide:
        if self._grammars is None:
            raise EngineError("llguidance cannot read this model's tokenizer")
        return self._grammars.guide(params)
