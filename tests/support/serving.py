"""`octavo serve` in a process of its own, as a user would start it."""

import os
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil

from octavo.bench.server import free_port
from tests.support.local_server import client_for

SERVE = [sys.executable, "-m", "octavo", "serve"]


def users_environment():
    """Without the tests' settings of Ray and threads, which the launcher must make itself."""
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("RAY_", "OMP_NUM_THREADS")) or name == "RAY_worker_niceness"
    }


@contextmanager
def serving(*arguments, stop=subprocess.Popen.terminate, port=None):
    """On leaving, checks that `stop` ends the server cleanly, with every process it started."""
    port = port or free_port()
    command = [*SERVE, *arguments, "--port", str(port), "--device", "cpu"]
    scheme = "https" if "--ssl-certfile" in arguments else "http"
    env = None if "--address" in arguments else users_environment()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, start_new_session=True, env=env
    ) as server:
        try:
            assert server.stdout.readline() == f"Octavo is ready at {scheme}://127.0.0.1:{port}\n"
            processes = psutil.Process(server.pid).children(recursive=True)
            with client_for(port) as client:
                yield client, server, processes
        except BaseException:
            server.terminate()
            raise
        stop(server)
        assert server.wait(60) == 0
    assert [process for process in processes if is_alive(process)] == []


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False
