"""A private Ray on this machine, which talks to loopback only and leaves nothing running."""

import logging
import os
import secrets
import site
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from octavo.replicas.serve.ray_internals import STREAMING

_EXIT_TIMEOUT_S = 3


@contextmanager
def embedded_ray(**options: Any) -> Iterator[str]:
    """Start Ray with `ray.init(**options)`, and yield the folder of its logs."""
    home = {"HOME": str(Path.home())}
    with quiet_environment(), ending_new_processes() as before_shutdown:
        import ray

        try:
            context: Any = ray.init(
                address="local",
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.ERROR,
                runtime_env={"env_vars": home},  # `~` in a path, and credentials in files
                **options,
            )
            os.environ.update(home)
            yield os.path.join(context.address_info["session_dir"], "logs")
        finally:
            before_shutdown()
            ray.shutdown()


@contextmanager
def quiet_environment() -> Iterator[None]:
    """Set up the variables under which Ray's processes reach nothing beyond this machine.

    Left alone, Ray advertises the machine's real address, and probes cloud metadata addresses even
    with usage statistics off. Only an existing `~/ray_bootstrap_config.yaml` stops the probe, so
    Ray's own processes get a home of their own.
    """
    ray = sys.modules.get("ray")
    if ray and ray._private.ray_constants.ENABLE_RAY_CLUSTER:
        raise RuntimeError("Ray was imported too early to be kept on loopback")
    original = os.environ.copy()
    real_home = Path.home()
    with tempfile.TemporaryDirectory(prefix="octavo-home-") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        defaults = {
            # Every replica opens an internal port on all interfaces.
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            # Models, the hub's token, compiled kernels and packages stay where they are.
            "XDG_CACHE_HOME": str(real_home / ".cache"),
            "TRITON_HOME": str(real_home),
            "PYTHONUSERBASE": site.getuserbase(),
            # On a busy machine Serve would kill its own proxy for being slow to start.
            "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",
            # Nobody reads these here, and collecting them takes time from an engine on the CPU.
            "RAY_enable_metrics_collection": "0",
            "RAY_task_events_report_interval_ms": "0",
            "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.25",
            **STREAMING,  # for Serve's proxy
        }
        os.environ.update(defaults | original)
        os.environ.update(
            HOME=home,
            RAY_USAGE_STATS_ENABLED="0",
            RAY_USAGE_STATS_REPORT_URL="disabled",
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # despite its name: the node is 127.0.0.1
        )
        try:
            yield
        finally:
            os.environ.clear()
            os.environ.update(original)


@contextmanager
def ending_new_processes() -> Iterator[Callable[[], None]]:
    """Call what this yields before stopping any: orphans no longer count as our descendants."""
    descendants = partial(psutil.Process().children, recursive=True)
    others, ours = set(descendants()), set[psutil.Process]()
    try:
        yield lambda: ours.update(set(descendants()) - others)
    finally:
        for process in ours:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(list(ours), timeout=_EXIT_TIMEOUT_S)
