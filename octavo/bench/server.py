"""`octavo serve` in a process of its own, for the suites that measure a real server."""

import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import psutil

from octavo.engine.errors import EngineError

HOST = "127.0.0.1"
OCTAVO = (sys.executable, "-m", "octavo")

# Above the ports of Ray's workers, and below those that Linux gives to any socket that asks.
# Processes that run side by side start at different places.
_PORTS = iter(range(20_000 + os.getpid() % 60 * 200, 32_768))


class Server(NamedTuple):
    port: int
    pid: int

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}"

    def processes(self) -> list[psutil.Process]:
        """Ray's, the gateways', the replicas' and the engines'."""
        return list(psutil.Process(self.pid).children(recursive=True))


def free_port() -> int:
    """One that stays free until a server binds it, which may be a minute later."""
    for port in _PORTS:
        with suppress(OSError), socket.create_server((HOST, port)):
            return port
    raise OSError("no port is free")


@contextmanager
def serving(*arguments: str) -> Iterator[Server]:
    """Yields once the server is ready, and on leaving waits until it has stopped."""
    port = free_port()
    command = [*OCTAVO, "serve", *arguments, "--host", HOST, "--port", str(port)]
    environment = os.environ.copy()
    environment.pop("OCTAVO_API_KEY", None)  # it is for the user's own server; suites send no key
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        assert process.stdout is not None
        try:
            ready_line = process.stdout.readline()
            if not ready_line:
                raise EngineError(f"octavo serve exited with status {process.wait()}")
            yield Server(port, process.pid)
        finally:
            process.terminate()
