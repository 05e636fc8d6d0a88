"""All of Ray's private calls and settings that Octavo relies on. Check each when upgrading Ray.

Ray is imported only inside functions, because the launcher must set its environment first.
"""

import logging
import os
import secrets
import sys
from collections.abc import Callable, Iterator, MutableMapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ray import ObjectRef
    from ray.data import Dataset
    from ray.serve.handle import DeploymentHandle
    from ray.serve.request_router import RequestRouter

# Together these cut Serve's work per chunk of a stream to about a third. It reads them on import,
# so they go in the environment of its actors.
STREAMING = {
    "RAY_SERVE_USE_GRPC_BY_DEFAULT": "1",  # not through Ray's object store
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(2**31 - 1),  # logits pass the default 4 MiB
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_FREEZE_GC_ON_STARTUP": "1",  # collections need not walk what was imported
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "5000",
}

# What keeps a private Ray on this machine. The user's environment cannot override these.
LOOPBACK_ONLY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name: the node is 127.0.0.1
}
# Ray probes cloud metadata addresses even with usage statistics off, unless this is in its home.
BOOTSTRAP_FILE = "ray_bootstrap_config.yaml"

ON_HEAD_NODE = {"node:__internal_head__": 0.001}


def private_ray_defaults() -> dict[str, str]:
    return {
        # Every replica opens an internal port on all interfaces.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        # Where Serve has a proxy: on a busy machine, it would kill it for being slow to start.
        "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",
        # Nobody reads these here, and collecting them takes time from an engine on the CPU.
        "RAY_enable_metrics_collection": "0",
        "RAY_task_events_report_interval_ms": "0",
        "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.25",
        **STREAMING,  # for that proxy
    }


def was_imported_for_a_network() -> bool:
    """Ray reads on import whether its node has the machine's real address."""
    ray = sys.modules.get("ray")
    return ray is not None and bool(ray._private.ray_constants.ENABLE_RAY_CLUSTER)


def is_inside_job() -> bool:
    """Whether the Ray Jobs API started this process."""
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def http_address() -> tuple[str, int]:
    """Where the running Serve listens, which the first application on a cluster has decided."""
    from ray.serve.context import _get_global_client

    client = _get_global_client()
    assert client is not None  # it raises instead
    return client.http_config.host, client.http_config.port


def delete_application(name: str, wait: bool) -> None:
    from ray import serve

    serve.delete(name, _blocking=wait)


def start_router(handle: "DeploymentHandle") -> None:
    """Serve would start it only at the first call."""
    handle._init()


def streaming_handle(handle: "DeploymentHandle", method: str) -> "DeploymentHandle":
    """Over gRPC. A handle's default transport is that of the process that built the app."""
    return handle.options(method_name=method, stream=True, _by_reference=False)


def unary_handle(handle: "DeploymentHandle", method: str) -> "DeploymentHandle":
    """Over gRPC too, so that large arguments do not fill the object store."""
    return handle.options(method_name=method, _by_reference=False)


def scratch_folder() -> Path:
    """For Octavo's files on this node. It is in Ray's folder of this cluster, beside the logs."""
    from ray._private import worker

    node: Any = worker._global_node
    return Path(node.get_session_dir_path(), "octavo")


def deployment_of(router: "RequestRouter") -> str:
    return router._deployment_id.name


def is_behind_proxy(receive: object) -> bool:
    """Given an ASGI call's `receive`. With Serve's direct ingress there is no proxy."""
    from ray.serve._private.http_util import ASGIReceiveProxy

    return isinstance(receive, ASGIReceiveProxy)


def options_per_actor(options: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Arguments of `map_batches`, which then asks `options` for each actor. Gone in Ray 2.64."""
    return {"ray_remote_args_fn": options}


def ask_only_per_actor(dataset: "Dataset") -> None:
    """Or a detector of high memory use would also call the function of `options_per_actor`."""
    from ray.data._internal.issue_detection.detectors import HighMemoryIssueDetector

    config = dataset.context.issue_detectors_config
    config.detectors = [each for each in config.detectors if each is not HighMemoryIssueDetector]


def block_refs(dataset: "Dataset") -> Iterator["ObjectRef[Any]"]:
    """Runs a dataset. Unlike its iterators, this lets the caller go on after a lost block."""
    for bundle in dataset.iter_internal_ref_bundles():
        yield from bundle.block_refs


def silence_ray_data() -> None:
    """On the terminal. Its log file still gets everything."""
    for handler in logging.getLogger("ray.data").handlers:
        if type(handler).__name__ == "PlainRayHandler":
            handler.setLevel(logging.CRITICAL)


class KeyValueStore(MutableMapping[str, bytes]):
    """The keys under one prefix of Ray's key-value store, which lives on the head node."""

    def __init__(self, prefix: str) -> None:
        from ray.experimental import internal_kv

        self._kv = internal_kv
        self._prefix = prefix

    def __getitem__(self, key: str) -> bytes:
        value = self._kv._internal_kv_get(self._prefix + key)
        if value is None:
            raise KeyError(key)
        return bytes(value)

    def __contains__(self, key: object) -> bool:
        return bool(self._kv._internal_kv_exists(f"{self._prefix}{key}"))

    def __setitem__(self, key: str, value: bytes) -> None:
        self._kv._internal_kv_put(self._prefix + key, value)

    def __delitem__(self, key: str) -> None:
        self._kv._internal_kv_del(self._prefix + key)

    def __iter__(self) -> Iterator[str]:
        keys = self._kv._internal_kv_list(self._prefix)
        return (key.decode().removeprefix(self._prefix) for key in keys)

    def __len__(self) -> int:
        return sum(1 for _ in self)
