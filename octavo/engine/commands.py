"""The control path: what can be asked of a running engine besides requests.

An engine carries out a command between steps, on every rank. The layers above only forward it.
"""

from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True, slots=True)
class Ping:
    """Changes nothing. The reply shows that every rank is alive."""


@dataclass(frozen=True, slots=True)
class ResetCache:
    """Empty the prefix cache. Running requests keep their blocks, and go on."""


Command = Ping | ResetCache


@dataclass(frozen=True, slots=True)
class RankInfo:
    rank: int
    pid: int
    replica: str | None = None  # in a cluster


@dataclass(frozen=True, slots=True)
class Reply:
    ranks: list[RankInfo]  # those that carried out the command


class Controllable(Protocol):
    """An engine in another process, or all the replicas of a model."""

    async def control(self, command: Command) -> Reply:
        """Returns once every rank has carried out the command."""
