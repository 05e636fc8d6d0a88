"""Hands an engine process's requests to its scheduler, holds them back, or refuses them.

Grammars compile beside the steps.
"""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from octavo.engine.adapters import AdapterCache
from octavo.engine.engine import Engine
from octavo.engine.errors import EngineError
from octavo.engine.limits import Limits
from octavo.engine.request import Delta, Request
from octavo.engine.structured import Guide
from octavo.replicas.process.messages import Abort

if TYPE_CHECKING:
    from octavo.text.grammars import Grammars

_WEIGHTS_CHANGED = "its replica was lost, and the weights that began this request were replaced"


class Compiled(NamedTuple):
    request: Request
    guide: Future[Guide]


class Dispatcher:
    """Its methods return the last deltas of the requests that cannot start."""

    def __init__(
        self, engine: Engine, adapters: AdapterCache, requeue: Callable[[Compiled], None]
    ) -> None:
        self.is_draining = False  # a command waits for the requests that came before it
        self._engine = engine
        self._adapters = adapters
        self._requeue = requeue
        self._grammars: Grammars | None = None
        self._compiler = ThreadPoolExecutor(1)
        self._compiling: dict[str, Future[Guide]] = {}
        self._held: dict[str, Request] = {}

    @property
    def num_held(self) -> int:
        return len(self._held)

    @property
    def is_compiling(self) -> bool:
        return bool(self._compiling)

    def index_vocabulary(self, tokenizer_json: str, limits: Limits) -> None:
        """At start-up, because on first use it would stall every stream."""
        with suppress(ImportError, ValueError):  # then only structured requests fail
            from octavo.text.grammars import Grammars

            self._grammars = Grammars(tokenizer_json, limits)

    def dispatch(self, message: Request | Abort | Compiled) -> list[Delta]:
        match message:
            case Request():
                if message.adapter is not None:  # now, in the order of the client's cache
                    message.adapter = self._adapters.use(message.adapter)
                return self._admit(message)
            case Abort():
                self._abort(message)
            case Compiled(request, guide):
                return self._add_guided(request, guide)
        return []

    def release_held(self) -> list[Delta]:
        """After a command. Those that still have to wait are held again."""
        held = self._held
        self._held = {}
        return [delta for request in held.values() for delta in self._admit(request)]

    def _admit(self, request: Request) -> list[Delta]:
        status = self._engine.status
        began_on_these_weights = request.weight_serial == status.version.serial
        if status.refusal is not None and status.pause != "keep":
            return [request.failed(status.refusal, "unavailable")]
        if status.pause == "keep" or (self.is_draining and not began_on_these_weights):
            self._held[request.request_id] = request
        elif request.weight_serial is None or began_on_these_weights:
            self._start(request)
        else:
            return [request.failed(_WEIGHTS_CHANGED, "weights_changed")]
        return []

    def _start(self, request: Request) -> None:
        if not request.is_guided:
            self._engine.scheduler.add(request)
            return
        guide = self._compiler.submit(self._compile, request)
        self._compiling[request.request_id] = guide
        guide.add_done_callback(lambda done: self._requeue(Compiled(request, done)))

    def _add_guided(self, request: Request, guide: Future[Guide]) -> list[Delta]:
        if self._compiling.pop(request.request_id, None) is None:  # aborted meanwhile
            return []
        error = guide.exception()
        if error is not None:
            return [request.failed(str(error))]
        self._engine.scheduler.add(request, guide.result())
        return []

    def _abort(self, abort: Abort) -> None:
        guide = self._compiling.pop(abort.request_id, None)
        if guide is not None:
            guide.cancel()
        self._held.pop(abort.request_id, None)
        self._engine.scheduler.abort(abort.request_id, abort.index)

    def _compile(self, request: Request) -> Guide:
        if self._grammars is None:
            raise EngineError("llguidance cannot read this model's tokenizer")
        return self._grammars.guide(request)
