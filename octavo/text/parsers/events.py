"""What every parser finds in a reply, and every protocol renders."""

from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class Content:
    text: str


@dataclass(frozen=True, slots=True)
class ToolCall:
    """Always whole: a call that a stream had begun could not become content if it broke off."""

    name: str
    arguments: str  # a JSON object
    id: str = ""


Event = Reasoning | Content | ToolCall


class Parser(Protocol):
    """Reads one sample. How its text is cut into pieces never matters. Texts may be empty."""

    def push(self, text: str) -> list[Event]: ...

    def finish(self, is_cut_off: bool) -> list[Event]:
        """What was held back."""
