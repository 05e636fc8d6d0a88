"""On a private Ray, the gateways accept HTTP connections themselves, from one socket.

Serve's proxy would cost more than all the rest of a request's way, and is a single process. The
launcher owns the socket, so that connections wait while a gateway is replaced.
"""

import json
import os
import socket
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from octavo.cluster.config.serve_file import HttpOptions

_VARIABLE = "OCTAVO_LISTENER"  # where the gateways ask for it
_MAX_MESSAGE_BYTES = 2**16


class Listener(NamedTuple):
    socket: socket.socket
    ssl_certfile: str | None
    ssl_keyfile: str | None


@contextmanager
def offering_listener(http: HttpOptions) -> Iterator[None]:
    """To the processes that are started meanwhile. Until one listens, connections are refused."""
    family = socket.AF_INET6 if ":" in http.host else socket.AF_INET  # as Serve's proxy has it
    tls_files = [path and os.path.abspath(path) for path in (http.ssl_certfile, http.ssl_keyfile)]
    with (
        tempfile.TemporaryDirectory(prefix="octavo-") as folder,  # only this user can enter it
        socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP) as listener,
        socket.create_server(f"{folder}/listener", family=socket.AF_UNIX) as handover,
    ):
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((http.host, http.port))
        arguments = (handover, listener, json.dumps(tls_files).encode())
        threading.Thread(target=_hand_out, args=arguments, daemon=True).start()
        os.environ[_VARIABLE] = handover.getsockname()
        try:
            yield
        finally:
            os.environ.pop(_VARIABLE, None)


def offered_listener() -> Listener | None:
    if _VARIABLE not in os.environ:
        return None
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(os.environ[_VARIABLE])
        tls_files, [descriptor], _, _ = socket.recv_fds(connection, _MAX_MESSAGE_BYTES, 1)
    os.set_inheritable(descriptor, False)
    return Listener(socket.socket(fileno=descriptor), *json.loads(tls_files))


def _hand_out(handover: socket.socket, listener: socket.socket, message: bytes) -> None:
    while handover.fileno() >= 0:
        with suppress(OSError), handover.accept()[0] as connection:  # a gateway may die meanwhile
            socket.send_fds(connection, [message], [listener.fileno()])
