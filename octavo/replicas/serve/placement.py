"""What an engine takes from Ray, as a Serve replica or as a Ray Data actor."""

import logging
import math
from dataclasses import replace
from typing import NamedTuple

import ray

from octavo.engine.config import EngineConfig
from octavo.engine.errors import ConfigError

logger = logging.getLogger("octavo")

# A bundle is all that an engine has on one node, so its ranks there see each other's GPUs.
STRATEGY = "STRICT_SPREAD"

Resources = dict[str, float]


class Placement(NamedTuple):
    num_nodes: int
    # On each of them.
    cpus: int
    gpus: int

    @classmethod
    def of(cls, engine: EngineConfig, cpus: int | None, num_nodes: int | None) -> "Placement":
        """Each rank gets a GPU if there are any, and a core unless `cpus` gives their total.

        Without `num_nodes`, it takes the fewest of the cluster's nodes that are large enough. Busy
        ones count: waiting for a node is better than a split, which would slow every step.
        """
        size = engine.tensor_parallel_size
        gpus = count_gpus(engine)

        def over(count: int) -> Placement:
            return cls(count, math.ceil((cpus or size) / count), gpus // count)

        if num_nodes is not None or size == 1 or not ray.is_initialized():
            return over(num_nodes or 1)
        nodes = live_nodes()
        splits = (over(count) for count in range(1, size + 1) if size % count == 0)
        # If none fits, the cluster may yet grow.
        return next((split for split in splits if split.count_fitting(nodes)), over(1))

    @property
    def bundles(self) -> list[Resources]:
        bundle: Resources = {"CPU": self.cpus}
        if self.gpus:
            bundle["GPU"] = self.gpus
        return [dict(bundle) for _ in range(self.num_nodes)]

    def count_fitting(self, nodes: list[Resources]) -> int:
        """How many such engines they can hold at once."""
        needs = self.bundles[0].items()
        room = [int(min(node.get(name, 0) // need for name, need in needs)) for node in nodes]
        count = sum(room) // self.num_nodes
        # A node holds at most one bundle of each engine.
        while sum(min(bundles, count) for bundles in room) < count * self.num_nodes:
            count -= 1
        return count


def live_nodes() -> list[Resources]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def this_node() -> dict[str, str]:
    """As a label selector."""
    return {"ray.io/node-id": ray.get_runtime_context().get_node_id()}


def count_gpus(engine: EngineConfig) -> int:
    """One per rank, if the cluster has any."""
    if engine.device.startswith("cuda:"):
        raise ConfigError(
            "Ray assigns the GPUs: use device 'cuda', and choose them with CUDA_VISIBLE_DEVICES"
        )
    if engine.device == "auto" and not ray.is_initialized():
        raise ConfigError(
            "engine.device must be cpu or cuda when the application is built outside Ray"
        )
    if engine.device == "cpu":
        return 0
    if engine.device == "auto" and not ray.cluster_resources().get("GPU"):
        logger.warning(
            "warning: the cluster has no GPU now, so %r will run on CPUs. If its GPU workers are"
            " scaled to zero, set the engine's device to cuda; to hide this warning, to cpu.",
            engine.model,
        )
        return 0
    return engine.tensor_parallel_size


def sharing_host_memory(engine: EngineConfig, cpus: float) -> EngineConfig:
    """Engines may share a machine, and each measures its free memory before any is used."""
    node_id = ray.get_runtime_context().get_node_id()
    node_cpus = next(n["Resources"]["CPU"] for n in ray.nodes() if n["NodeID"] == node_id)
    share = engine.cpu_memory_utilization * min(cpus / node_cpus, 1)
    return replace(engine, cpu_memory_utilization=share)
