"""No fault of a rank hangs rank 0, even if collectives never raise and their abort waits."""

import gc
import os
import threading
from types import SimpleNamespace
from unittest.mock import Mock

import psutil
import pytest
import torch

from octavo import LLM, AsyncLLM, EngineError, SamplingParams
from octavo.engine.commands import Ping
from octavo.engine.ranks import driver, rendezvous, watchdog
from octavo.engine.ranks.messages import RankFailure
from octavo.kernels import collectives
from tests.support.forking import forked_children
from tests.support.like_nccl import like_nccl
from tests.support.waiting import DEADLINE_S


@pytest.fixture
def start(tiny):
    def start(**options):
        with forked_children() as ranks, like_nccl() as graphs:
            llm = LLM(tiny("gpt2"), device="cpu", tensor_parallel_size=2, **options)
        assert graphs
        assert llm.generate("Hi", SamplingParams(max_tokens=2), use_tqdm=False)
        return llm, psutil.Process(ranks[0].pid), llm._engine.runner.group._backend

    return start


@pytest.mark.slow
@pytest.mark.parametrize("how", ["closed", "dropped"])
def test_an_engine_frees_its_graphs_before_it_ends_its_group(start, how):
    llm, rank, nccl = start()
    if how == "closed":
        llm._engine.close()  # its runner lives on
    else:
        del llm
        gc.collect()
    assert nccl.abort_ended.is_set()
    assert not rank.is_running()


@pytest.mark.slow
def test_closing_does_not_wait_for_an_abort_that_never_ends(start, monkeypatch, caplog):
    monkeypatch.setattr(driver, "_CLOSE_WAIT_S", 0.1)
    llm, _, nccl = start()
    leaked = dict(llm._engine.runner.graphs._replays)
    llm.close()
    assert not nccl.abort_ended.is_set()
    assert "communicator did not end" in caplog.text
    leaked.clear()
    assert nccl.abort_ended.wait(30)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "cause"),
    [("kill", "rank 1 ended with status -9"), ("suspend", "rank 1 has been silent for 2 s")],
)
def test_a_rank_that_is_lost_in_mid_collective(start, monkeypatch, fault, cause):
    monkeypatch.setattr(watchdog, "_SILENCE_S", 2)
    llm, rank, nccl = start()
    allreduce = nccl.allreduce

    def lose_the_rank_first(*arguments):
        nccl.allreduce = allreduce
        getattr(rank, fault)()
        if fault == "kill":  # the worst moment: the abort begins just before this collective
            nccl._released.wait(DEADLINE_S)
        return allreduce(*arguments)

    nccl.allreduce = lose_the_rank_first
    with pytest.raises(EngineError, match=cause):
        llm.generate("Hi")
    assert nccl.abort_ended.is_set()
    assert not rank.is_running()
    llm.close()


@pytest.mark.slow
def test_a_step_that_hangs_while_every_rank_lives(start):
    llm, rank, nccl = start(stall_timeout_s=3)
    assert nccl.timeout.total_seconds() > 3  # torch's own must not come first
    nccl.is_stuck = True
    with pytest.raises(EngineError, match="a step made no progress for 3 s"):
        llm.generate("Hi")
    assert nccl.abort_ended.is_set()
    assert not rank.is_running()


@pytest.mark.slow
def test_a_rank_that_freezes_while_idle_is_ended(tiny):
    with forked_children() as ranks:
        llm = LLM(tiny("gpt2"), device="cpu", tensor_parallel_size=2, stall_timeout_s=2)
    psutil.Process(ranks[0].pid).suspend()
    assert ranks[0].wait(DEADLINE_S) == -9
    with pytest.raises(EngineError, match="group failed: rank 1 has been silent"):
        llm.generate("Hi")


@pytest.mark.slow
def test_a_rank_that_dies_during_the_rendezvous(tiny, monkeypatch):
    over = threading.Event()

    def connect_alone(*arguments):
        ranks[0].kill()
        over.wait(DEADLINE_S)

    monkeypatch.setattr(rendezvous, "_connect", connect_alone)
    with forked_children() as ranks, pytest.raises(EngineError, match="rank 1 ended with status"):
        LLM(tiny("gpt2"), device="cpu", tensor_parallel_size=2)
    over.set()


@pytest.mark.slow
async def test_a_frozen_rank_fails_a_replicas_engine(tiny, tmp_path, monkeypatch):
    """Long before `stall_timeout_s`, which is all that its client could go by."""
    (tmp_path / "sitecustomize.py").write_text("""
import sys
if "octavo.replicas.process.main" in sys.orig_argv:
    from octavo.engine.ranks import watchdog
    from tests.support.like_nccl import like_nccl
    watchdog._SILENCE_S = 2
    patched = like_nccl()
    patched.__enter__()
""")
    monkeypatch.syspath_prepend(tmp_path)
    async with AsyncLLM(tiny("gpt2"), device="cpu", tensor_parallel_size=2) as llm:
        reply = await llm._client.control(Ping())
        psutil.Process(reply.ranks[1].pid).suspend()
        with pytest.raises(EngineError, match="rank 1 has been silent for 2 s"):
            [output async for output in llm.generate("Hi")]


def test_a_pause_of_all_ranks_loses_none(monkeypatch):
    """As after Ctrl-Z: a minute passes between two looks, and the heartbeat comes a bit later."""
    peer = Mock()
    seconds = iter([0, 60, 60.25, 60.5])
    looks = iter([[], [], [peer.link.fileno()]])
    peer.link.receive.return_value = RankFailure("the rank's own words", bad_config=False)
    monkeypatch.setattr(watchdog, "time", SimpleNamespace(monotonic=lambda: next(seconds)))
    monkeypatch.setattr(watchdog, "wait", lambda *_: next(looks))
    dog = watchdog.Watchdog([peer], progress=lambda: 0, on_entry=Mock(), on_loss=Mock())
    dog.tighten(stall_timeout_s=2)
    dog.start()
    with pytest.raises(EngineError, match="own words"):
        dog.next_answer(DEADLINE_S)


def test_the_stated_limits_add_up_to_less_than_30_seconds():
    assert watchdog._SILENCE_S + driver._EXIT_WAIT_S + driver._CLOSE_WAIT_S < 30


def test_torch_is_told_not_to_end_the_process_and_other_groups_are_not(monkeypatch):
    class Nccl:
        Options = SimpleNamespace

        def __init__(self, *arguments):
            self.environment = dict(os.environ)

    monkeypatch.setattr(torch.distributed, "ProcessGroupNCCL", Nccl, raising=False)
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")  # as torchrun sets it
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "")  # so that it is restored
    monkeypatch.delenv("NCCL_SOCKET_IFNAME")
    group = collectives._connect_nccl(store=None, rank=0, size=2, address="127.0.0.1")
    assert group.environment["NCCL_SOCKET_IFNAME"] == "=lo"
    assert group.environment["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "0"
    assert group.environment["TORCH_NCCL_ENABLE_MONITORING"] == "0"
    assert os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "1"
    assert "TORCH_NCCL_ENABLE_MONITORING" not in os.environ
