"""What an engine takes from Ray, as a Serve replica or as a Ray Data actor."""

import logging
from dataclasses import replace

import ray

from octavo.engine.config import EngineConfig
from octavo.engine.errors import ConfigError

logger = logging.getLogger("octavo")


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
