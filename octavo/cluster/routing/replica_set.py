"""What a gateway knows about one model's replicas, without calling them."""

from collections.abc import Mapping
from functools import cache

from octavo.cluster.routing.policy import RoutingPolicy
from octavo.replicas.process import wire
from octavo.replicas.process.heartbeat import Heartbeat


class ReplicaSet:
    """Serve's router thread writes, and the gateway reads. Each field is replaced whole."""

    def __init__(self) -> None:
        self.policy = RoutingPolicy()
        self.live: list[str] = []  # those whose engine has not failed, as far as is known
        self.heartbeats: dict[str, Heartbeat] = {}
        self._packed: dict[str, bytes] = {}

    def update(self, routing_stats: Mapping[str, Mapping[str, bytes | None]]) -> None:
        """Takes each running replica's latest `record_routing_stats`, empty if it has none yet."""
        self.policy.set_replicas(list(routing_stats))
        packed = {name: stats.get("heartbeat", b"") for name, stats in routing_stats.items()}
        heartbeats = {}
        for name, data in packed.items():
            if data is None:
                self.policy.suspect(name)
            elif data == self._packed.get(name):
                heartbeats[name] = self.heartbeats[name]
            elif data:
                heartbeat = wire.unpack(data)
                heartbeats[name] = heartbeat
                self.policy.hear(
                    name,
                    heartbeat.stats.num_steps,
                    heartbeat.bloom_filter,
                    heartbeat.host_bloom_filter,
                    heartbeat.blocked,
                )
        self._packed = {name: data for name, data in packed.items() if data}
        self.heartbeats = heartbeats
        self.live = [name for name, data in packed.items() if data is not None]


@cache
def replica_set_of(deployment: str) -> ReplicaSet:
    """Serve builds the router itself, so this is where it and the gateway meet."""
    return ReplicaSet()
