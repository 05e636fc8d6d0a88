"""A worker rank as rank 0 holds it: a child process, or a link to another machine."""

import socket
import subprocess
from contextlib import suppress

from octavo.engine.errors import EngineError
from octavo.engine.ranks.hosts import RemoteHost
from octavo.engine.ranks.launcher import start_worker
from octavo.engine.ranks.link import Link


class LocalPeer:
    def __init__(self, rank: int, num_threads: int) -> None:
        self.name = f"rank {rank}"
        ours, theirs = socket.socketpair()
        self.link = Link(ours)
        with theirs:
            self._process = start_worker(theirs.fileno(), num_threads)

    def explain_lost_link(self) -> str:
        with suppress(subprocess.TimeoutExpired):  # a driver can hold up a process that ends
            self._process.wait(1)
        return f"{self.name} ended with status {self._process.returncode}"

    def kill(self) -> None:
        self._process.kill()

    def close(self, timeout: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout)
        self.link.close()


class RemotePeer:
    def __init__(self, rank: int, host: RemoteHost, silence_timeout_s: float) -> None:
        self.name = f"rank {rank} on {host.address}"
        try:
            self.link = Link.dial(host.address, host.port, host.secret, silence_timeout_s)
        except OSError as error:
            raise EngineError(
                f"{self.name} cannot be started at port {host.port}: {error}"
            ) from None

    def explain_lost_link(self) -> str:
        return f"{self.name} ended, or its machine cannot be reached"

    def kill(self) -> None:
        self.link.cut()  # its launcher does the rest

    def close(self, timeout: float) -> None:
        self.link.close()


Peer = LocalPeer | RemotePeer
