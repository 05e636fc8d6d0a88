"""How many engines a job gets on a Ray cluster, and how their work is cut into chunks."""

import math
from typing import Any, NamedTuple

import ray
from ray.data import ActorPoolStrategy

from octavo.batch.config import StageConfig
from octavo.engine.errors import ConfigError
from octavo.replicas.serve.placement import Placement, Resources, live_nodes

# A chunk stays until its slowest row ends, so an engine needs many more rows than it can run.
_ROWS_IN_FLIGHT_PER_SEQUENCE = 8
_MIN_CHUNKS_IN_FLIGHT = 4
_MAX_CHUNKS_IN_FLIGHT = 64
_MIN_CHUNK_ROWS = 4
_MAX_CHUNK_ROWS = 128
_CHUNKS_PER_ENGINE = 32  # so that a small job, too, is saved as it goes
_MAX_CHUNKS = 8192  # Ray keeps a few kilobytes about each in the driver


class Engines(NamedTuple):
    replicas: int
    placement: Placement  # of each
    max_num_seqs: int

    @classmethod
    def on_cluster(cls, config: StageConfig) -> "Engines":
        """By default, one per GPU or group of GPUs; without GPUs, one per node or group of them."""
        engine = config.engine_config()
        placement = Placement.of(engine, config.cpus_per_replica, config.nodes_per_replica)
        nodes = live_nodes()
        if placement.gpus:
            replicas = config.replicas or _count_gpu_groups(nodes, placement)
            return cls(replicas, placement, engine.max_num_seqs)

        node_cores = [int(node["CPU"]) for node in nodes if node.get("CPU")] or [1]
        replicas = config.replicas or max(len(node_cores) // placement.num_nodes, 1)
        if config.cpus_per_replica is None:
            engines_per_node = math.ceil(replicas * placement.num_nodes / len(node_cores))
            cpus = max(min(node_cores) // engines_per_node, placement.cpus)
            placement = placement._replace(cpus=cpus)
        return cls(replicas, placement, engine.max_num_seqs)

    def check_present(self) -> None:
        """Refuse to wait for GPUs on a cluster that will not grow."""
        needed = self.replicas * self.placement.num_nodes * self.placement.gpus
        present = int(ray.cluster_resources().get("GPU", 0))
        if needed > present:
            raise ConfigError(
                f"{self.replicas} engine(s) need {needed} GPU(s), but {present} are visible"
            )

    def chunk_rows(self, num_rows: int) -> int:
        even_share = num_rows // (self.replicas * _CHUNKS_PER_ENGINE)
        size = _clamp(even_share, _MIN_CHUNK_ROWS, _MAX_CHUNK_ROWS)
        return max(size, num_rows // _MAX_CHUNKS)

    def options(self, chunk_rows: int) -> dict[str, Any]:
        """For `map_batches`. An engine works on many chunks at once, so it never runs empty."""
        wanted = math.ceil(_ROWS_IN_FLIGHT_PER_SEQUENCE * self.max_num_seqs / chunk_rows)
        chunks_in_flight = _clamp(wanted, _MIN_CHUNKS_IN_FLIGHT, _MAX_CHUNKS_IN_FLIGHT)
        pool = ActorPoolStrategy(
            size=self.replicas,
            max_tasks_in_flight_per_actor=chunks_in_flight,
            max_concurrent_calls_per_actor=chunks_in_flight,
        )
        return {
            "compute": pool,
            "num_cpus": self.placement.cpus,
            "num_gpus": self.placement.gpus,
            "batch_size": chunk_rows,
            "batch_format": "pyarrow",
        }


def _count_gpu_groups(nodes: list[Resources], placement: Placement) -> int:
    count = placement.count_fitting(nodes)
    if not count:
        num_nodes = placement.num_nodes
        subject = "no node has" if num_nodes == 1 else f"no {num_nodes} nodes each have"
        raise ConfigError(
            f"{subject} the {placement.gpus} GPU(s) and {placement.cpus} core(s) that an engine"
            " needs. On a cluster that will grow, give --replicas."
        )
    return count


def _clamp(value: int, lowest: int, highest: int) -> int:
    return min(max(value, lowest), highest)
