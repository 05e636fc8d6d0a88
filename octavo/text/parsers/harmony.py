"""gpt-oss's replies: messages that each have a header, `<|message|>`, a body and an ending.

The channel `analysis` is reasoning, and any other is content. A header with `to=functions.f`,
before or after its channel, makes the body the arguments of a call.
"""

import re
from contextlib import suppress

from octavo.text.parsers.events import Content, Event, Reasoning
from octavo.text.parsers.tagged import start_of_partial
from octavo.text.parsers.tool_calls import Schemas, checked_call

START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
STOPS = ("<|call|>", "<|return|>")
_ENDINGS = ("<|end|>", *STOPS, START)
MARKERS = (*_ENDINGS, CHANNEL, CONSTRAIN, MESSAGE)

_ENDING = re.compile("|".join(map(re.escape, _ENDINGS)))
_RECIPIENT = re.compile(r"\bto=(functions\.)?([^\s<]*)")
_ONLY_MARKUP = re.compile(r"\s*+(<\|start\|>\w*+)?\s*+(<\|channel\|>\w*+)?\s*+")


class HarmonyParser:
    def __init__(self, turn: str, schemas: Schemas) -> None:
        """`turn` is what the prompt has of this reply."""
        self._schemas = schemas
        self._held = ""
        header, is_open, _ = turn.rpartition(START)[2].partition(MESSAGE)
        self._header = header if is_open else None  # of the message whose body is being read

    def push(self, text: str) -> list[Event]:
        self._held += text
        events: list[Event] = []
        while self._has_header():
            ending = _ENDING.search(self._held)
            if ending is None:
                if not self._is_call():
                    events.append(self._take(start_of_partial(self._held, _ENDINGS)))
                break
            events.append(self._take(ending.start()))
            self._header = None
            if ending[0] != START:
                self._held = self._held.removeprefix(ending[0])
        return events

    def finish(self, is_cut_off: bool) -> list[Event]:
        if self._header is not None:
            return [self._take(len(self._held))]
        return [] if _ONLY_MARKUP.fullmatch(self._held) else [Content(self._held)]

    def _has_header(self) -> bool:
        if self._header is None and MESSAGE in self._held:
            self._header, _, self._held = self._held.partition(MESSAGE)
        return self._header is not None

    def _is_call(self) -> bool:
        return _RECIPIENT.search(self._header or "") is not None

    def _take(self, length: int) -> Event:
        header = self._header or ""
        body = self._held[:length]
        self._held = self._held[length:]

        recipient = _RECIPIENT.search(header)
        if recipient is None:
            return Reasoning(body) if f"{CHANNEL}analysis" in header else Content(body)
        with suppress(ValueError):
            if recipient[1]:
                return checked_call(recipient[2], body, self._schemas)
        return Content(f"{recipient[0]} {body}")
