"""The control path: what can be asked of a running engine besides requests.

An engine carries out a command between steps, on every rank. The layers above only forward it.
"""

import reprlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, Self, get_args

from octavo.engine.errors import InvalidRequestError
from octavo.engine.staged_weights import StagedWeights
from octavo.engine.versions import FIRST_VERSION, WeightVersion

PauseMode = Literal["abort", "wait", "keep"]
Tag = Literal["weights", "kv_cache"]  # vLLM's names for what sleeps

TAGS: tuple[Tag, ...] = get_args(Tag)


@dataclass(frozen=True, slots=True)
class Ping:
    """Changes nothing. The reply shows that every rank is alive."""


@dataclass(frozen=True, slots=True)
class ResetCache:
    """Empty the prefix cache. Running requests keep their blocks, and go on."""


@dataclass(frozen=True, slots=True)
class AbortAll:
    """End every request that has begun or is queued, with the reason `abort`."""


@dataclass(frozen=True, slots=True)
class CheckWeights:
    """Changes nothing. It is refused if an update would be."""

    weights: StagedWeights


@dataclass(frozen=True, slots=True)
class UpdateWeights:
    """Requests that have not ended compute their KV again, and go on under the new version."""

    weights: StagedWeights
    version: WeightVersion


@dataclass(frozen=True, slots=True)
class Sleep:
    """Free the KV cache. Level 1 moves the weights to the host, and level 2 discards them."""

    level: int

    def __post_init__(self) -> None:
        if isinstance(self.level, bool) or self.level not in (1, 2):
            raise InvalidRequestError("level", f"must be 1 or 2, got {reprlib.repr(self.level)}")


@dataclass(frozen=True, slots=True)
class Wake:
    tags: list[Tag]

    @classmethod
    def of(cls, tags: Any) -> Self:
        """From what a user gives: a tag, several, or none for all."""
        is_several = isinstance(tags, Iterable) and not isinstance(tags, str)
        given = list(tags) if is_several else [tags]
        if tags is None or not given:
            return cls(list(TAGS))
        for tag in given:
            if tag not in TAGS:
                problem = f"must be {' or '.join(TAGS)}, got {reprlib.repr(tag)}"
                raise InvalidRequestError("tags", problem)
        return cls(given)


@dataclass(frozen=True, slots=True)
class Pause:
    """Running requests are ended by `abort`, finished by `wait`, and frozen by `keep`."""

    mode: PauseMode
    clear_cache: bool

    def __post_init__(self) -> None:
        if self.mode not in get_args(PauseMode):
            problem = f"must be abort, wait or keep, got {reprlib.repr(self.mode)}"
            raise InvalidRequestError("mode", problem)
        if self.clear_cache not in (True, False):
            raise InvalidRequestError("clear_cache", "must be true or false")


@dataclass(frozen=True, slots=True)
class Resume:
    pass


Command = (
    Ping | ResetCache | AbortAll | CheckWeights | UpdateWeights | Sleep | Wake | Pause | Resume
)


@dataclass(frozen=True, slots=True)
class Status:
    """What commands have made of an engine."""

    version: WeightVersion = FIRST_VERSION
    has_weights: bool = True  # not after level 2 sleep, or an update that was cut short
    asleep: list[Tag] = field(default_factory=list)
    pause: PauseMode | None = None

    @property
    def can_step(self) -> bool:
        return self.has_weights and not self.asleep and self.pause != "keep"

    @property
    def refusal(self) -> str | None:
        """Why a new request cannot run."""
        if self.asleep:
            return f"the engine is asleep; wake up its {' and '.join(self.asleep)}"
        if not self.has_weights:
            return "the engine has no weights, as after level 2 sleep; update them"
        if self.pause is not None:
            return "the engine is paused; resume it"
        return None


@dataclass(frozen=True, slots=True)
class RankInfo:
    rank: int
    pid: int
    replica: str | None = None  # in a cluster
    refusal: str | None = None  # why it did not carry out the command; it can take another


@dataclass(frozen=True, slots=True)
class Reply:
    ranks: list[RankInfo]  # those that carried out the command


class Controllable(Protocol):
    """An engine in another process, or all the replicas of a model."""

    async def control(self, command: Command) -> Reply:
        """Returns once every rank has carried out the command. A refusal is a `ConfigError`."""
