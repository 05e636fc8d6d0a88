"""How many engines a Ray cluster gets, and what each of them holds."""

import math
from typing import Any, NamedTuple

import ray
from ray.data import ActorPoolStrategy

from octavo.batch.config import StageConfig
from octavo.engine.errors import ConfigError
from octavo.replicas.serve.placement import count_gpus

_BACKLOG = 8  # rows held per row of the engine: a chunk lingers until its slowest row ends
_MIN_CHUNKS_HELD, _MAX_CHUNKS_HELD = 4, 64
_CHUNK_ROWS = range(4, 129)
_CHUNKS_PER_ENGINE = 32  # so that a small job, too, is saved as it goes
_MAX_CHUNKS = 8192  # Ray keeps a few kilobytes about each in the driver


class Engines(NamedTuple):
    replicas: int
    cpus: int  # of each, like the next two
    gpus: int
    max_num_seqs: int

    @classmethod
    def on_cluster(cls, config: StageConfig) -> "Engines":
        """By default, one per GPU or group of GPUs; without GPUs, one per node."""
        engine = config.engine_config()
        gpus, ranks = count_gpus(engine), engine.tensor_parallel_size
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        cores = [int(node["CPU"]) for node in nodes if node.get("CPU")] or [ranks]
        if gpus:
            replicas = config.replicas or sum(int(node.get("GPU", 0)) // gpus for node in nodes)
            if not replicas:
                raise ConfigError(
                    f"no node has the {gpus} GPU(s) that an engine needs. On a cluster that"
                    " will grow, give --replicas."
                )
            cpus = ranks
        else:
            replicas = config.replicas or len(cores)
            cpus = max(min(cores) // math.ceil(replicas / len(cores)), ranks)
        return cls(replicas, config.cpus_per_replica or cpus, gpus, engine.max_num_seqs)

    def check_present(self) -> None:
        """For a cluster that will not grow."""
        needed, present = self.replicas * self.gpus, int(ray.cluster_resources().get("GPU", 0))
        if needed > present:
            raise ConfigError(
                f"{self.replicas} engine(s) need {needed} GPU(s), but {present} are visible"
            )

    def chunk_rows(self, num_rows: int) -> int:
        even = num_rows // (self.replicas * _CHUNKS_PER_ENGINE)
        return max(min(even, _CHUNK_ROWS[-1]), _CHUNK_ROWS[0], num_rows // _MAX_CHUNKS)

    def options(self, chunk_rows: int) -> dict[str, Any]:
        """For `map_batches`. An engine works on many chunks at once, so it never drains."""
        wanted = math.ceil(_BACKLOG * self.max_num_seqs / chunk_rows)
        held = min(max(wanted, _MIN_CHUNKS_HELD), _MAX_CHUNKS_HELD)
        pool = ActorPoolStrategy(
            size=self.replicas,
            max_tasks_in_flight_per_actor=held,
            max_concurrent_calls_per_actor=held,
        )
        return {
            "compute": pool,
            "num_cpus": self.cpus,
            "num_gpus": self.gpus,
            "batch_size": chunk_rows,
            "batch_format": "pyarrow",
        }
