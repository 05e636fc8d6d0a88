"""Two replicas of two ranks, each rank on its own host. test_hosts.py runs these, in this order."""

import asyncio
import json
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import ray
from ray import serve

from octavo.cluster.application import build_app
from octavo.cluster.config.options import ModelConfig
from tests.support.hosts import ADDRESS, HEAD, hosts
from tests.support.ray_nodes import ENGINE, metric, start_serve
from tests.support.streams import health, run_streams
from tests.support.waiting import eventually

MODEL = ModelConfig(
    model=os.environ["MODEL"],
    served_model_name="m",
    replicas=2,
    engine={
        "device": "cpu",
        "dtype": "float32",
        "max_model_len": 2048,
        "num_kv_blocks": 1024,
        "tensor_parallel_size": 2,
    },
)
ONE_RANKS_TOKENS = json.loads(Path(os.environ["TOKENS"]).read_text())
STREAMS = {"count": len(ONE_RANKS_TOKENS), "max_tokens": len(ONE_RANKS_TOKENS[0])}
WORKER_RANK = "octavo.engine.ranks.workers"


@pytest.fixture(scope="module")
def workers():
    with hosts(3) as workers:
        yield workers


@pytest.fixture(scope="module")
def port(workers):
    ray.init(ADDRESS, _node_ip_address=HEAD, log_to_driver=False)
    port = start_serve()
    serve.run(build_app(MODEL.model_dump()), name="octavo")
    asyncio.run(eventually(lambda: metric(port, "replicas") == 2, bool, 0.2))
    return port


@pytest.fixture(scope="module")
def undisturbed(port):
    return asyncio.run(run_streams(port, **STREAMS))


def ranks_on(workers, module):
    """Each process that runs `module`, after its host."""
    found = []
    for host in workers:
        for process in psutil.Process(host.ray.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if module in process.cmdline():
                    found.append((host, process))
    return found


def leader_of(rank):
    """The address at the other end of a worker rank's link."""
    descriptor = int(rank.cmdline()[-1])
    inode = os.stat(f"/proc/{rank.pid}/fd/{descriptor}").st_ino
    sockets = map(str.split, Path(f"/proc/{rank.pid}/net/tcp").read_text().splitlines())
    [remote] = [columns[2] for columns in sockets if columns[9] == str(inode)]
    return socket.inet_ntoa(bytes.fromhex(remote.partition(":")[0])[::-1])


def test_ranks_on_two_hosts_give_one_ranks_tokens(workers, undisturbed):
    assert [token_ids for _, token_ids, _, _ in undisturbed] == ONE_RANKS_TOKENS
    for host in workers:
        assert len(ranks_on([host], ENGINE) + ranks_on([host], WORKER_RANK)) == 1


async def test_a_long_step_is_not_taken_for_a_lost_host(workers, port, undisturbed):
    async def hold_up_a_step():
        _, engine = ranks_on(workers, ENGINE)[0]
        engine.suspend()
        await asyncio.sleep(1.3 * MODEL.silence_timeout_s)
        assert metric(port, "request_success_total") < num_finished + STREAMS["count"]
        engine.resume()

    num_finished = metric(port, "request_success_total")
    assert await run_streams(port, hold_up_a_step, **STREAMS) == undisturbed
    assert metric(port, "failovers_total") == 0


async def test_streams_leave_a_cut_off_host_before_ray_misses_it(workers, port, undisturbed):
    async def cut():
        host.cut_off()
        cut_at = time.monotonic()
        await eventually(lambda: metric(port, "failovers_total"), bool, 0.2)
        print(f"The streams moved {time.monotonic() - cut_at:.1f} s after the cut.")

    # The next test needs a surviving rank 0 that is not on the head.
    host, rank = min(ranks_on(workers, WORKER_RANK), key=lambda each: leader_of(each[1]) != HEAD)
    assert await run_streams(port, cut, **STREAMS) == undisturbed
    assert 0 < metric(port, "failovers_total") < STREAMS["count"]
    assert [node["Alive"] for node in ray.nodes()] == [True] * 4
    await eventually(rank.is_running, lambda is_running: not is_running, 0.2)


async def test_streams_finish_while_kubernetes_stops_the_pods(workers, port, undisturbed):
    async def stop_pods():
        [(host, engine)] = ranks_on(workers, ENGINE)
        engine.suspend()  # so that the streams are still running when the hook has started
        hooks.append(await asyncio.to_thread(subprocess.Popen, hook))
        await eventually(lambda: health(port), lambda status: status == 503, 0.2)
        host.ray.terminate()
        await eventually(lambda: metric(port, "replicas") == 0, bool, 0.2)  # being stopped
        assert hooks[0].poll() is None
        engine.resume()

    hooks, hook = [], [sys.executable, "-m", "octavo", "drain"]
    assert await run_streams(port, stop_pods, **STREAMS) == undisturbed
    assert hooks[0].wait(60) == 0
