"""Starts worker ranks on this machine. It loads no torch, so it can live in any process."""

import logging
import secrets
import select
import socket
import subprocess
import threading
from contextlib import closing, suppress

from octavo.engine.children import start_module
from octavo.engine.ranks.link import Link

logger = logging.getLogger("octavo")

_POLL_MS = 100


def start_worker(descriptor: int, num_threads: int) -> subprocess.Popen[bytes]:
    """`descriptor` is its end of the link to rank 0."""
    env = {"OMP_NUM_THREADS": str(num_threads)}
    return start_module("octavo.engine.ranks.workers", descriptor, env, pass_fds=[descriptor])


class Launcher:
    """For one engine whose rank 0 is on another machine.

    Each connection that proves the secret is handed to a new worker rank, which is killed when that
    link is lost. The port closes once all `num_ranks` have come.
    """

    def __init__(
        self, address: str, num_ranks: int, threads_per_rank: int, silence_timeout_s: float
    ) -> None:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._listener = socket.create_server((address, 0), family=family)
        self.port: int = self._listener.getsockname()[1]
        self.secret = secrets.token_bytes(32)
        self._threads_per_rank = threads_per_rank
        self._silence_timeout_s = silence_timeout_s
        self._lock = threading.Lock()
        self._vacancies = num_ranks
        self._processes: list[subprocess.Popen[bytes]] = []
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        """Returns once its ranks have ended, so that their GPUs are free for the next."""
        with self._lock:
            self._stop_listening()
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.wait()

    def _accept(self) -> None:
        with self._listener, suppress(OSError):  # as `_stop_listening` makes it raise
            while True:
                connection, _ = self._listener.accept()
                # On a thread of its own, so that a silent stranger holds up nobody.
                threading.Thread(target=self._serve, args=(connection,), daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        try:
            link = Link.admit(connection, self.secret, self._silence_timeout_s)
        except ConnectionError as error:
            logger.warning("warning: a connection to port %d was refused: %s", self.port, error)
            return
        with closing(link):
            process = self._start(link)
            if process is not None:
                _supervise(process, link)

    def _start(self, link: Link) -> subprocess.Popen[bytes] | None:
        with self._lock:
            if not self._vacancies:
                return None
            process = start_worker(link.fileno(), self._threads_per_rank)
            self._processes.append(process)
            self._vacancies -= 1
            if not self._vacancies:
                self._stop_listening()
            return process

    def _stop_listening(self) -> None:
        self._vacancies = 0
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)


def _supervise(process: subprocess.Popen[bytes], link: Link) -> None:
    """A rank ends by itself when it loses rank 0, but not if it is frozen."""
    hangup = select.poll()
    hangup.register(link, select.POLLRDHUP)
    while not hangup.poll(_POLL_MS):
        if process.poll() is not None:
            logger.warning("warning: a worker rank ended with status %d", process.returncode)
            return
    process.kill()
    process.wait()
