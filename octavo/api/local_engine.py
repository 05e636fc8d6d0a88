"""An engine in the caller's own process, which threads take turns at."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING

from tqdm.auto import tqdm

from octavo.calls.blocking_loop import run_blocking
from octavo.calls.call import Call
from octavo.engine.commands import Command
from octavo.engine.config import EngineConfig
from octavo.engine.engine import Engine
from octavo.engine.errors import EngineError
from octavo.engine.models.description import describe
from octavo.engine.request import Delta, Request
from octavo.engine.runtime.memory import release_memory
from octavo.engine.structured import Guide
from octavo.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from octavo.text.grammars import Grammars

logger = logging.getLogger("octavo")


class LocalEngine:
    def __init__(self, config: EngineConfig, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        self._open_engine: Engine | None = Engine(config, describe(config, tokenizer))
        self._lock = threading.RLock()
        self._is_busy = False

    @property
    def engine(self) -> Engine:
        if self._open_engine is None:
            raise EngineError("this LLM is closed")
        return self._open_engine

    @contextmanager
    def turn(self) -> Iterator[None]:
        with self._lock:
            if self._is_busy:
                raise EngineError("on_result cannot use the LLM that calls it")
            try:
                self._is_busy = True
                yield
            finally:
                self._is_busy = False

    def execute(self, command: Command) -> None:
        with self.turn():
            self.engine.execute(command)

    def run(
        self,
        requests: list[Request],
        use_tqdm: bool,
        finish: Callable[[int, list[Delta], Exception | None], None],
    ) -> None:
        """As each request ends, `finish` gets its index, its samples and its failure."""
        call = Call(requests, keep_going=True)

        def report(index: int) -> None:
            bar.update()
            failure = call.failures.get(index)
            if failure is not None:
                logger.warning("request %s failed: %s", requests[index].request_id, failure)
            finish(index, [delta for _, delta in call.take().deltas], failure)

        with self.turn(), tqdm(total=len(requests), unit="prompt", disable=not use_tqdm) as bar:
            run_blocking(call, self.engine, self._tokenizer, self._guide_for, report)

    def close(self) -> None:
        with self.turn():
            if self._open_engine is not None:
                self._open_engine.close()
            self._open_engine = None
        release_memory()

    @cached_property
    def _grammars(self) -> "Grammars":
        from octavo.text.grammars import Grammars  # llguidance is needed only from here on

        assert self._tokenizer is not None
        return Grammars(self._tokenizer.as_json(), self.engine.limits)

    def _guide_for(self, request: Request) -> Guide | None:
        return self._grammars.guide(request) if request.is_guided else None
