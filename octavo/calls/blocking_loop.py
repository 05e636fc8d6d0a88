"""Runs a `Call` on an engine in the caller's own process."""

from collections.abc import Callable

from octavo.calls.call import Call
from octavo.engine.engine import Engine
from octavo.engine.errors import UnavailableError
from octavo.engine.request import Delta, Request
from octavo.engine.structured import Guide
from octavo.text.streams import TextStream
from octavo.text.tokenizer import Tokenizer


def run_blocking(
    call: Call,
    engine: Engine,
    tokenizer: Tokenizer | None,
    guide_for: Callable[[Request], Guide | None],
    on_request_end: Callable[[int], None],
) -> None:
    """Step an idle engine until every request has ended. `on_request_end` gets its index."""
    if engine.status.refusal is not None:
        raise UnavailableError(engine.status.refusal)
    scheduler = engine.scheduler
    running: dict[str, tuple[int, TextStream, list[Delta]]] = {
        request.request_id: (index, TextStream(request, tokenizer, scheduler.abort), [])
        for index, request in enumerate(call.requests)
    }
    try:
        for request in call.requests:
            scheduler.add(request, guide_for(request))
        while engine.has_work:
            for delta in engine.step():
                index, text, deltas = running[delta.request_id]
                if not text.push(delta):
                    continue
                # Nobody reads before the end, so the call is fed once per request, not per token.
                deltas.append(delta)
                if not text.unfinished:
                    call.feed(index, deltas)
                    deltas.clear()
                    on_request_end(index)
    except BaseException:  # Ctrl-C too: the engine stays usable
        engine.reset()
        raise
