"""A private Ray on this machine, which talks to loopback only and leaves nothing running."""

import logging
import os
import shutil
import site
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from octavo.replicas.serve import ray_internals

_EXIT_TIMEOUT_S = 3


@contextmanager
def embedded_ray(**options: Any) -> Iterator[str]:
    """Start Ray with `ray.init(**options)`, and yield the folder of its logs."""
    home = {"HOME": str(Path.home())}
    with quiet_environment(), ExitStack() as files, ending_new_processes() as before_shutdown:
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
            files.callback(shutil.rmtree, ray_internals.scratch_folder(), ignore_errors=True)
            yield os.path.join(context.address_info["session_dir"], "logs")
        finally:
            before_shutdown()
            ray.shutdown()


@contextmanager
def quiet_environment() -> Iterator[None]:
    """Set up the variables under which Ray's processes reach nothing beyond this machine.

    Left alone, Ray advertises the machine's real address, and probes cloud metadata addresses.
    Only a file in the home folder stops the probe, so Ray's processes get a home of their own.
    """
    if ray_internals.was_imported_for_a_network():
        raise RuntimeError("Ray was imported too early to be kept on loopback")
    original = os.environ.copy()
    real_home = Path.home()
    with tempfile.TemporaryDirectory(prefix="octavo-home-") as home:
        Path(home, ray_internals.BOOTSTRAP_FILE).write_text("{}\n")
        # Models, the hub's token, compiled kernels and packages stay where they are.
        caches = {
            "XDG_CACHE_HOME": str(real_home / ".cache"),
            "TRITON_HOME": str(real_home),
            "PYTHONUSERBASE": site.getuserbase(),
        }
        os.environ.update(ray_internals.private_ray_defaults() | caches | original)
        os.environ.update(ray_internals.LOOPBACK_ONLY, HOME=home)
        try:
            yield
        finally:
            os.environ.clear()
            os.environ.update(original)


@contextmanager
def ending_new_processes() -> Iterator[Callable[[], None]]:
    """Call what this yields before stopping any: orphans no longer count as our descendants."""
    descendants = partial(psutil.Process().children, recursive=True)
    others = set(descendants())
    ours: set[psutil.Process] = set()
    try:
        yield lambda: ours.update(set(descendants()) - others)
    finally:
        for process in ours:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(list(ours), timeout=_EXIT_TIMEOUT_S)
