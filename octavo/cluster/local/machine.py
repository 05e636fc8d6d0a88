"""Readies this machine for a private Ray: checks the port, and divides the GPUs and cores."""

import os
import socket
from ipaddress import ip_address

import psutil

from octavo.cluster.config.options import ServeConfig
from octavo.engine.errors import ConfigError


def check_port(host: str, port: int, flag: str = "--port") -> None:
    try:
        family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        reason = error.strerror
        if error.errno and error.errno > 0:  # a failed lookup's is negative
            reason = os.strerror(error.errno)  # without the address that `create_server` adds
        raise ConfigError(
            f"cannot listen on {host}:{port}: {reason}. Choose another {flag} or --host."
        ) from None


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def count_cores() -> int:
    """As torch counts them: a second thread on a core does not speed up arithmetic."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    physical = psutil.cpu_count(logical=False)
    known = [count for count in (allowed, physical) if count]
    return min(known, default=1)


def check_one_node(nodes_per_replica: int | None) -> None:
    if nodes_per_replica not in (None, 1):
        raise ConfigError(
            f"nodes_per_replica is {nodes_per_replica}, but a private Ray has one node. Give the"
            " --address of a cluster."
        )


def divide(config: ServeConfig, num_gpus: int, num_cores: int) -> dict[str, int]:
    """Settle each model's device and cores in `config`, and return Ray's resources."""
    ranks = {model.name: model.engine_config().tensor_parallel_size for model in config.models}
    most_ranks = sum(model.max_replicas * ranks[model.name] for model in config.models)
    cores_per_rank = max(1, num_cores // most_ranks)
    num_cpus = 0
    gpu_replicas = 0
    gpus_needed = 0
    for model in config.models:
        check_one_node(model.nodes_per_replica)
        if model.engine.get("device", "auto") == "auto":
            model.engine["device"] = "cuda" if num_gpus else "cpu"
        model.cpus_per_replica = model.cpus_per_replica or cores_per_rank * ranks[model.name]
        num_cpus += model.cpus_per_replica * model.max_replicas
        if model.engine["device"] != "cpu":
            num_replicas = max(model.min_replicas, 1)  # one that scales to zero must still start
            gpu_replicas += num_replicas
            gpus_needed += num_replicas * ranks[model.name]
    if gpus_needed > num_gpus:
        raise ConfigError(
            f"{gpu_replicas} replica(s) need {gpus_needed} GPU(s), but {num_gpus} are visible. Use"
            " fewer --replicas, or --device cpu."
        )
    return {"num_cpus": num_cpus, "num_gpus": num_gpus if gpus_needed else 0}
