"""Launchers and links, with loopback addresses for machines. across_hosts.py cuts a real link."""

import shutil
import socket
from contextlib import closing, contextmanager
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import psutil
import pytest
import torch

from octavo import LLM, ConfigError, EngineError, SamplingParams
from octavo.api import local_engine
from octavo.engine.config import EngineConfig
from octavo.engine.engine import Engine
from octavo.engine.ranks import driver, watchdog
from octavo.engine.ranks.hosts import Hosts, RemoteHost
from octavo.engine.ranks.launcher import Launcher
from octavo.engine.ranks.link import Link
from octavo.engine.runtime import memory
from octavo.engine.runtime.startup import choose_devices
from octavo.kernels import collectives
from tests.support.forking import forked_children
from tests.support.tiny_models import edit_weights
from tests.support.waiting import DEADLINE_S
from tests.support.workloads import assert_close, generate_all

FIRST = "127.0.0.1"
SECOND = "127.0.0.2"


@contextmanager
def second_machine(num_ranks=1):
    """Yields its launcher, and the worker ranks of both machines. `LLM` then spans the two."""
    with forked_children() as ranks, closing(Launcher(SECOND, num_ranks, 1, 10)) as launcher:
        hosts = Hosts(FIRST, [RemoteHost(SECOND, launcher.port, launcher.secret, 0.1)], 10)
        with patch.object(local_engine, "Engine", partial(Engine, hosts=hosts)):
            yield launcher, ranks


def listening_addresses(pid):
    connections = psutil.Process(pid).net_connections()
    return {each.laddr.ip for each in connections if each.status == psutil.CONN_LISTEN}


@pytest.mark.slow
def test_two_machines_with_two_ranks_each_give_one_ranks_results(tiny):
    def everything(llm):
        plain, featured = generate_all(llm, "llama")
        guided = SamplingParams(seed=0, logprobs=0, structured_outputs={"regex": "[a-f]{9}"})
        return plain + featured + llm.generate("Hi", guided)

    expected = everything(LLM(tiny("llama"), device="cpu"))
    with (
        second_machine(num_ranks=2) as (launcher, ranks),
        LLM(tiny("llama"), device="cpu", tensor_parallel_size=4) as llm,
    ):
        assert [listening_addresses(rank.pid) for rank in ranks] == [{FIRST}, {SECOND}, {SECOND}]
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection((SECOND, launcher.port))
        with pytest.raises(ConfigError, match="updates are not supported for ranks on several"):
            llm.update_weights(tiny("llama"))
        llm.sleep()
        llm.wake_up()
        assert_close(everything(llm), expected)

        llm.close()
        for rank in ranks:
            rank.wait(DEADLINE_S)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "cause"), [("kill", "ended, or its machine"), ("suspend", "has been silent for 2 s")]
)
def test_a_rank_that_is_lost_on_another_machine(tiny, monkeypatch, fault, cause):
    monkeypatch.setattr(watchdog, "_SILENCE_S", 2)
    with second_machine() as (_, ranks):
        llm = LLM(tiny("gpt2"), device="cpu", tensor_parallel_size=2)
        getattr(psutil.Process(ranks[0].pid), fault)()
        with pytest.raises(EngineError, match=f"rank 1 on {SECOND} {cause}"):
            llm.generate("Hi")
        assert ranks[0].wait(DEADLINE_S) == -9


@pytest.mark.slow
@pytest.mark.parametrize("problem", ["no checkpoint", "another checkpoint"])
def test_a_machine_without_the_same_checkpoint_is_named(tiny, tmp_path, monkeypatch, problem):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    fingerprint = driver.fingerprint

    def change_after_rank_0_has_looked(model):
        seen = fingerprint(model)
        edit_weights(folder, lambda weights: weights["model.norm.weight"].add_(1))
        if problem == "no checkpoint":
            shutil.rmtree(folder)
        return seen

    monkeypatch.setattr(driver, "fingerprint", change_after_rank_0_has_looked)
    with second_machine(), pytest.raises(ConfigError, match=f"rank 1 on {SECOND} .* has {problem}"):
        LLM(folder, device="cpu", tensor_parallel_size=2)


@pytest.mark.slow
def test_only_the_secret_starts_a_rank_and_strangers_hold_up_nobody():
    with second_machine() as (launcher, ranks):
        place = (SECOND, launcher.port)
        with pytest.raises(ConnectionError, match="AuthenticationError"):
            Link.dial(*place, b"a guess", 10)
        assert not ranks

        with (
            socket.create_connection(place),
            closing(Link.dial(*place, launcher.secret, 10)) as link,
        ):
            assert link.receive() is None  # a heartbeat
        [rank] = ranks
        rank.wait(DEADLINE_S)


def test_gpus_and_memory_are_counted_per_machine(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    config = EngineConfig("m", device="cuda", tensor_parallel_size=4)
    groups = [collectives.Group(rank, 4, num_hosts=2) for rank in range(4)]
    devices = [choose_devices(config, group.num_hosts)[group.local_rank] for group in groups]
    assert [device.index for device in devices] == [0, 1, 0, 1]

    group = SimpleNamespace(num_hosts=2, gather=lambda free: [free])
    monkeypatch.setattr(memory, "free_host_memory", lambda: 6 * 10**9)
    memory.check_weights_fit(12 * 10**9, group)
    with pytest.raises(ConfigError, match=r"7\.0 GB of memory on each machine"):
        memory.check_weights_fit(14 * 10**9, group)
