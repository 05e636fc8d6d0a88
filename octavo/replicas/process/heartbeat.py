"""What an engine says about itself a few times a second, to routers, the autoscaler and metrics."""

from dataclasses import dataclass, field

from octavo.engine.commands import Status
from octavo.engine.limits import Limits
from octavo.engine.scheduling.scheduler import Stats

HEARTBEAT_PERIOD_S = 0.5


@dataclass(frozen=True, slots=True)
class Heartbeat:
    limits: Limits
    on_cpu: bool
    stats: Stats
    queued_tokens: int  # known and not yet computed
    bloom_filter: bytes  # of the prefix cache, as it was after `stats.num_steps` steps
    status: Status = field(default_factory=Status)
    host_bloom_filter: bytes | None = None  # the same of the host tier, if there is one
    blocked: list[str] = field(default_factory=list)  # requests that have found no room to start

    @property
    def kv_usage(self) -> float:
        return self.stats.num_used_blocks / self.limits.num_kv_blocks

    @property
    def host_usage(self) -> float:
        return self.stats.num_host_blocks / max(self.limits.num_host_blocks, 1)
