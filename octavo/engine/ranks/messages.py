"""What rank 0 and a worker rank say to each other."""

from dataclasses import dataclass

from octavo.engine.commands import Command, RankInfo
from octavo.engine.config import EngineConfig
from octavo.engine.models.description import ModelDescription
from octavo.engine.step import StepPlan


@dataclass(frozen=True, slots=True)
class RankStart:
    """Rank 0's first message. A worker rank answers once it is about to join the group."""

    config: EngineConfig
    description: ModelDescription
    rank: int
    num_hosts: int
    address: str  # of this rank's machine
    fingerprint: str | None = None  # of rank 0's checkpoint, for a rank on another machine


@dataclass(frozen=True, slots=True)
class StoreEntry:
    """Goes both ways while the ranks connect their collectives."""

    key: str
    value: bytes


@dataclass(frozen=True, slots=True)
class RankFailure:
    """A worker rank's last message."""

    reason: str
    bad_config: bool


# None is a worker rank's heartbeat.
Message = RankStart | StoreEntry | StepPlan | Command | RankInfo | RankFailure | None
