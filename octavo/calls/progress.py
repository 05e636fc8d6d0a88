"""What an engine has produced for one request, and which engine that is."""

from dataclasses import dataclass

from octavo.engine.request import Delta


@dataclass(frozen=True, slots=True)
class Progress:
    replica: str
    num_steps: int  # that its engine has taken
    deltas: list[Delta]
