"""What an engine takes from Ray, as a Serve replica or as a Ray Data actor."""

from dataclasses import replace

import ray

from octavo.engine.config import EngineConfig
from octavo.engine.errors import ConfigError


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
    on_gpus = engine.device == "cuda" or (
        engine.device == "auto" and ray.cluster_resources().get("GPU")
    )
    return engine.tensor_parallel_size if on_gpus else 0


def sharing_host_memory(engine: EngineConfig, cpus: float) -> EngineConfig:
    """Engines may share a machine, and each measures its free memory before any is used."""
    node_id = ray.get_runtime_context().get_node_id()
    node_cpus = next(n["Resources"]["CPU"] for n in ray.nodes() if n["NodeID"] == node_id)
    share = engine.cpu_memory_utilization * min(cpus / node_cpus, 1)
    return replace(engine, cpu_memory_utilization=share)
