"""What a model's coordinator and its replicas say to each other."""

from dataclasses import dataclass, field

from octavo.engine.commands import Pause, Tag
from octavo.engine.versions import FIRST_VERSION, WeightVersion


@dataclass(frozen=True)
class Checkpoint:
    """The coordinator's own copy of an update."""

    folder: str
    node_id: str  # where that folder is
    files: list[str]


@dataclass(frozen=True)
class Wanted:
    """The state of every replica, whenever it starts."""

    revision: int = 0  # grows with every change
    version: WeightVersion = FIRST_VERSION  # its serial is the revision that brought it
    checkpoint: Checkpoint | None = None  # of `version`, unless that is the first
    has_weights: bool = True
    asleep: list[Tag] = field(default_factory=list)
    pause: Pause | None = None
    candidate: Checkpoint | None = None  # to fetch and check, but not to load yet


@dataclass(frozen=True)
class Report:
    """How far one replica has got."""

    revision: int = -1
    refusal: str | None = None  # of that revision's candidate, or of waking up
