"""What a gateway knows of one replica's load. Its unit is a queued prompt token."""

from collections import deque
from dataclasses import dataclass, field

from octavo.cluster.routing.info import RoutingInfo

SAMPLE_LOAD = 32
# Recomputing a token costs more than waiting behind one: it also delays everyone who comes later,
# and takes cache space twice.
UNCACHED_TOKEN_COST = 5
SHORT_WAIT = 512  # an engine runs so many tokens in one step anyway

_MAX_UNCONFIRMED = 1024


@dataclass(eq=False)
class ReplicaLoad:
    name: str
    column: int = 0
    # This gateway's requests that have no token yet, oldest first, with their uncached tokens.
    queue: dict[RoutingInfo, int] = field(default_factory=dict)
    decoding: set[RoutingInfo] = field(default_factory=set)
    own_tokens: int = 0  # in that queue
    own_samples: int = 0  # queued or running
    foreign_tokens: int = 0
    foreign_samples: int = 0
    blocked: frozenset[str] = frozenset()  # as in its latest heartbeat
    # Prompts that its Bloom filter may not show yet, after the step that had computed them.
    unconfirmed: deque[tuple[int, RoutingInfo]] = field(
        default_factory=lambda: deque(maxlen=_MAX_UNCONFIRMED)
    )
    last_turn: int = 0
    suspect_until: float = 0

    @property
    def queued_tokens(self) -> int:
        return self.own_tokens + self.foreign_tokens

    @property
    def decode_load(self) -> int:
        return SAMPLE_LOAD * (self.own_samples + self.foreign_samples)

    def is_idle(self, now: float) -> bool:
        return not self.decode_load and self.has_no_queue(now)

    def has_no_queue(self, now: float) -> bool:
        is_busy = self.queue or self.foreign_tokens or self.blocked
        return not is_busy and self.suspect_until <= now

    def tokens_ahead_of(self, priority: int) -> int:
        own = sum(tokens for other, tokens in self.queue.items() if other.priority <= priority)
        return own + self.foreign_tokens

    def add(self, routing: RoutingInfo, num_uncached: int) -> None:
        self.queue[routing] = num_uncached
        self.own_tokens += num_uncached
        self.own_samples += routing.num_samples

    def start_decoding(self, routing: RoutingInfo, num_steps: int) -> None:
        if routing in self.queue:
            self.own_tokens -= self.queue.pop(routing)
            self.decoding.add(routing)
            self.unconfirmed.append((num_steps, routing))

    def remove(self, routing: RoutingInfo) -> None:
        if routing in self.queue or routing in self.decoding:
            self.own_tokens -= self.queue.pop(routing, 0)
            self.own_samples -= routing.num_samples
            self.decoding.discard(routing)
