"""How long one heavy call holds up a gateway, and what memory it takes.

The model is tiny, so that the engine leaves the cores to the server. Other processes keep asking
the gateway's `ServerLive` by gRPC, and its `/health` by HTTP.
"""

import json
import multiprocessing
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from functools import partial
from http.client import HTTPConnection
from itertools import chain
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import grpc
import psutil

from octavo.bench.server import HOST, Server, free_port, serving
from octavo.bench.suites.heavy_calls import (
    GRPC_SERVICE,
    HeavyCall,
    grpc_calls,
    http_calls,
    send_http,
)
from octavo.bench.timing import seconds_of
from octavo.bench.workloads import DECODER

_MODEL_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 49152,
    "max_position_embeddings": 2**15,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 1,
    "num_hidden_layers": 1,
}
_MODEL_FLAGS = ("--tokenizer", DECODER, "--load-format", "dummy", "--num-kv-blocks", "8192")
_PROBE_PERIOD_S = 0.02
_CLEAN_UP_S = 2  # what the server does after a call counts too

_Probe = Callable[[], float]


class _Watcher:
    """Keeps reading a probe, in another process so that the heavy call's client cannot delay it."""

    def __init__(self, make_probe: Callable[[], _Probe]) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, other_end = context.Pipe()
        self._process = context.Process(target=_watch, args=(make_probe, other_end), daemon=True)
        self._process.start()
        other_end.close()  # so that its death ends `peak`

    def peak(self) -> float:
        """The highest reading since the last call."""
        self._pipe.send(None)
        return float(self._pipe.recv())

    def close(self) -> None:
        self._process.terminate()
        self._process.join()


class _Watchers(NamedTuple):
    server_live_s: _Watcher
    health_s: _Watcher
    memory_bytes: _Watcher


def stalls(only: str = "") -> Iterator[str]:
    """Sends the calls whose name contains `only`, one by one."""
    grpc_port = free_port()
    with ExitStack() as stack:
        model = stack.enter_context(tempfile.TemporaryDirectory())
        Path(model, "config.json").write_text(json.dumps(_MODEL_CONFIG))
        server = stack.enter_context(serving(model, *_MODEL_FLAGS, "--grpc-port", str(grpc_port)))

        def watch(make_probe: Callable[[], _Probe]) -> _Watcher:
            return stack.enter_context(closing(_Watcher(make_probe)))

        watchers = _Watchers(
            server_live_s=watch(partial(_server_live_probe, grpc_port)),
            health_s=watch(partial(_health_probe, server.port)),
            memory_bytes=watch(partial(_memory_probe, server)),
        )
        send_http(server.port, "/v1/completions", b'{"prompt": "a"}', "json", 600)  # warms it up
        yield "call | status | seconds | reply, MB | ServerLive, ms | /health, ms | memory, MB"
        for name, call in chain(http_calls(server.port), grpc_calls(grpc_port)):
            if only in name:
                yield f"{name} | {_measure(call, watchers)}"


def _measure(call: HeavyCall, watchers: _Watchers) -> str:
    for watcher in watchers:
        watcher.peak()  # forgets what came before
    memory_before = watchers.memory_bytes.peak()
    start = time.perf_counter()
    reply = call()
    seconds = time.perf_counter() - start
    time.sleep(_CLEAN_UP_S)
    cells = [
        reply.status,
        f"{seconds:.2f}",
        f"{reply.num_bytes / 1e6:.0f}",
        f"{1000 * watchers.server_live_s.peak():.0f}",
        f"{1000 * watchers.health_s.peak():.0f}",
        f"{(watchers.memory_bytes.peak() - memory_before) / 1e6:.0f}",
    ]
    return " | ".join(cells)


# The rest runs in the watchers' processes.


def _watch(make_probe: Callable[[], _Probe], pipe: Connection) -> None:
    probe = make_probe()
    while True:
        peak = probe()
        while not pipe.poll(_PROBE_PERIOD_S):
            peak = max(peak, probe())
        pipe.recv()
        pipe.send(peak)


def _server_live_probe(port: int) -> _Probe:
    channel = grpc.insecure_channel(f"{HOST}:{port}")
    server_live = channel.unary_unary(f"{GRPC_SERVICE}/ServerLive")
    return partial(seconds_of, partial(server_live, b""))


def _health_probe(port: int) -> _Probe:
    connection = HTTPConnection(HOST, port)

    def get_health() -> None:
        connection.request("GET", "/health")
        connection.getresponse().read()

    return partial(seconds_of, get_health)


def _memory_probe(server: Server) -> _Probe:
    """Of the processes that are there now, so not the short-lived one that parses a large body."""
    processes = server.processes()

    def resident_bytes() -> int:
        total = 0
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                total += process.memory_info().rss
        return total

    return resident_bytes
