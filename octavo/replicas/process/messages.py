"""What an engine's process and its client say to each other, besides `Request` and `Heartbeat`."""

from dataclasses import dataclass

from octavo.engine.commands import Command, Reply
from octavo.engine.config import EngineConfig
from octavo.engine.models.description import ModelDescription
from octavo.engine.ranks.hosts import Hosts
from octavo.engine.request import Delta
from octavo.engine.scheduling.scheduler import Stats


@dataclass(frozen=True, slots=True)
class Start:
    """The client's first message. The engine answers with a `Heartbeat` once it is ready."""

    config: EngineConfig
    description: ModelDescription
    tokenizer_json: str | None  # for grammars, if the tokenizer allows them
    hosts: Hosts | None = None  # if its ranks span machines


@dataclass(frozen=True, slots=True)
class Abort:
    request_id: str
    index: int | None = None  # of one sample, or None for all


@dataclass(frozen=True, slots=True)
class Control:
    control_id: str
    command: Command


@dataclass(frozen=True, slots=True)
class ControlReply:
    control_id: str
    reply: Reply
    refusal: str | None = None


@dataclass(frozen=True, slots=True)
class StepReport:
    deltas: list[Delta]
    stats: Stats


@dataclass(frozen=True, slots=True)
class Failure:
    """The engine's last message."""

    message: str
    bad_config: bool
