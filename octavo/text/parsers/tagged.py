"""Replies that may reason between two tags, and then answer or call tools.

From the first sign of a call, the text is held until the reply ends. No client can act before
then, and only then is it known whether the call is whole.
"""

import re
from collections.abc import Iterable

from octavo.engine.structured import ReasoningBlock
from octavo.text.parsers.events import Content, Event, Reasoning, ToolCall
from octavo.text.parsers.tool_calls import BARE_CALL, CallFormat, Schemas

_BEFORE_BARE_CALL = re.compile(r"\s*+(\[\s*+)?(\{\s*+)?")


class TaggedParser:
    def __init__(
        self,
        block: ReasoningBlock,
        calls: CallFormat | None,
        schemas: Schemas,
        *,
        is_constrained: bool = False,
    ) -> None:
        """Line ends around the reasoning are dropped, unless a grammar has chosen them."""
        self._block = block
        self._phase = block.phase
        self._calls = calls
        self._schemas = schemas
        self._is_constrained = is_constrained
        self._held = ""
        self._drops_line_ends = block.phase == "reasoning"
        self._may_be_bare = calls is not None and calls.allows_bare

    def push(self, text: str) -> list[Event]:
        is_waiting = bool(self._held)
        self._held += text
        if is_waiting and not text.strip():  # or a run of space would be scanned for each token
            return []

        events: list[Event] = []
        if self._phase == "undecided":
            self._decide()
        if self._phase == "reasoning":
            events.append(Reasoning(self._take_reasoning()))
        if self._phase == "answer":
            events.append(Content(self._take_content()))
        return events

    def finish(self, is_cut_off: bool) -> list[Event]:
        events: list[Event] = [Content(self._held)]
        if self._calls is not None:
            is_bare = self._phase == "answer" and self._starts_bare()
            events = self._calls.split(self._held, self._schemas, is_bare)
        if self._phase != "reasoning":
            return events

        # Some models call a tool without closing their reasoning.
        if is_cut_off or not any(isinstance(event, ToolCall) for event in events):
            return [Reasoning(self._held)]
        return [Reasoning(each.text) if isinstance(each, Content) else each for each in events]

    def _decide(self) -> None:
        opener = self._block.opener
        start = self._held.lstrip()
        if start.startswith(opener):
            self._phase = "reasoning"
            self._held = start.removeprefix(opener)
            self._drops_line_ends = True
        elif not opener.startswith(start):
            self._phase = "answer"

    def _take_reasoning(self) -> str:
        self._drop_line_ends()
        closer = self._block.closer
        reasoning, is_closed, rest = self._held.partition(closer)
        if not is_closed:
            return self._take(self._safe_length([closer]))
        self._phase = "answer"
        self._held = rest
        self._drops_line_ends = not self._is_constrained
        return reasoning.rstrip()

    def _take_content(self) -> str:
        self._drop_line_ends()
        if self._calls is None:
            return self._take(len(self._held))
        if self._starts_bare() or (self._may_be_bare and _BEFORE_BARE_CALL.fullmatch(self._held)):
            return ""
        self._may_be_bare = False
        return self._take(self._safe_length([]))

    def _starts_bare(self) -> bool:
        return self._may_be_bare and BARE_CALL.match(self._held) is not None

    def _safe_length(self, markers: list[str]) -> int:
        """Up to the first call, to what may become a marker, and to the space before either."""
        calls = self._calls
        if calls is not None:
            markers = [*markers, *calls.openers]
        end = start_of_partial(self._held, markers)
        first_call = None if calls is None else calls.find(self._held)
        if first_call is not None:
            end = min(end, first_call)
        return len(self._held[:end].rstrip())

    def _drop_line_ends(self) -> None:
        if self._drops_line_ends:
            self._held = self._held.lstrip("\n")
            self._drops_line_ends = not self._held

    def _take(self, length: int) -> str:
        taken = self._held[:length]
        self._held = self._held[length:]
        return taken


def start_of_partial(text: str, markers: Iterable[str]) -> int:
    """Where the longest ending starts that more text could complete to a marker."""
    start = len(text)
    for marker in markers:
        index = text.find(marker[0], max(len(text) - len(marker) + 1, 0))
        while index >= 0 and not marker.startswith(text[index:]):
            index = text.find(marker[0], index + 1)
        if index >= 0:
            start = min(start, index)
    return start
