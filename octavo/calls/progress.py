"""What an engine has produced for one request, and which engine that is."""

from dataclasses import dataclass
from typing import Self

from octavo.engine.request import Delta


@dataclass(frozen=True, slots=True)
class Progress:
    replica: str
    num_steps: int  # that its engine has taken
    deltas: list[Delta]
    feed: str | None = None  # what follows comes through this one

    @classmethod
    def local(cls, deltas: list[Delta]) -> Self:
        """From the caller's only engine, which no router needs to know about."""
        return cls("local", 0, deltas)


@dataclass(frozen=True, slots=True)
class FeedMessage:
    """The same for many requests. Each delta's `request_id` is its request's stream id."""

    deltas: list[Delta]
    released: list[str]  # the stream ids of which nothing more comes this way
