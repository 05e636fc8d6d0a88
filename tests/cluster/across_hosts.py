"""Two replicas on two hosts, and a head on a third. test_hosts.py runs these, in this order."""

import asyncio
import os
import subprocess
import sys
import time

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
    engine={"device": "cpu", "dtype": "float32", "max_model_len": 2048, "num_kv_blocks": 1024},
)
STREAMS = {"count": 16, "max_tokens": int(os.environ["MAX_TOKENS"])}


@pytest.fixture(scope="module")
def workers():
    with hosts(2) as workers:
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


def engine_of(worker):
    processes = psutil.Process(worker.ray.pid).children(recursive=True)
    [engine] = [p for p in processes if ENGINE in p.cmdline()]
    return engine


async def test_a_long_step_is_not_taken_for_a_lost_host(workers, port, undisturbed):
    async def hold_up_a_step():
        engine = engine_of(workers[0])
        engine.suspend()
        await asyncio.sleep(1.3 * MODEL.silence_timeout_s)
        assert metric(port, "request_success_total") < num_finished + STREAMS["count"]
        engine.resume()

    num_finished = metric(port, "request_success_total")
    assert await run_streams(port, hold_up_a_step, **STREAMS) == undisturbed
    assert metric(port, "failovers_total") == 0


async def test_streams_leave_a_cut_off_host_before_ray_misses_it(workers, port, undisturbed):
    def cut():
        nonlocal cut_at
        workers[0].cut_off()
        cut_at = time.monotonic()

    cut_at = None
    assert await run_streams(port, cut, **STREAMS) == undisturbed
    print(f"The last stream ended {time.monotonic() - cut_at:.1f} s after the cut.")
    assert 0 < metric(port, "failovers_total") < STREAMS["count"]
    assert [node["Alive"] for node in ray.nodes()] == [True] * 3


async def test_streams_finish_while_kubernetes_stops_the_pods(workers, port, undisturbed):
    async def stop_pods():
        engine = engine_of(workers[1])
        engine.suspend()  # so that the streams are still running when the hook has started
        hooks.append(await asyncio.to_thread(subprocess.Popen, hook))
        await eventually(lambda: health(port), lambda status: status == 503, 0.2)
        workers[1].ray.terminate()
        await eventually(lambda: metric(port, "replicas") == 0, bool, 0.2)  # being stopped
        assert hooks[0].poll() is None
        engine.resume()

    hooks, hook = [], [sys.executable, "-m", "octavo", "drain"]
    assert await run_streams(port, stop_pods, **STREAMS) == undisturbed
    assert hooks[0].wait(60) == 0
