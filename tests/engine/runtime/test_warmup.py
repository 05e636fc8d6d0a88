"""What a GPU does at start-up, as far as a CPU can run it."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from octavo import LLM, ConfigError
from octavo.engine.config import EngineConfig
from octavo.engine.runtime import memory, warmup
from octavo.engine.runtime.rows import BatchShape
from octavo.engine.runtime.runner import running_on
from octavo.engine.runtime.startup import choose_devices
from tests.support import peft_oracle


@pytest.fixture(params=["llama", "t5", "gemma3"])
def runner(request, tiny):
    runner = LLM(tiny(request.param), device="cpu", max_num_seqs=6, num_kv_blocks=6)._engine.runner
    with running_on(runner.device):
        yield runner


def test_kernel_check_names_the_way_out(runner, monkeypatch):
    warmup.check_kernels(runner, batch_invariant=True)
    monkeypatch.setattr(runner.kernels, "store_kv", lambda *arguments: None)
    with pytest.raises(ConfigError, match="kernel_backend='reference'"):
        warmup.check_kernels(runner, batch_invariant=False)


@pytest.mark.parametrize("shape", [BatchShape(4, 4, 1, False), BatchShape(16, 6, 16, False)])
def test_graph_check_names_the_way_out(runner, monkeypatch, shape):
    runner.capture_graphs()
    monkeypatch.setitem(runner.graphs._replays, shape, lambda: runner.graphs._hidden.zero_())
    with pytest.raises(ConfigError, match="enforce_eager"):
        warmup.check_graphs(runner)
    monkeypatch.undo()
    warmup.check_graphs(runner)


@pytest.mark.parametrize("num_rows", [2, 6])
def test_largest_step_fills_the_budget_and_touches_no_real_block(runner, monkeypatch, num_rows):
    monkeypatch.setattr(runner.rows, "count", num_rows)
    plans = []
    launch = runner.launch
    monkeypatch.setattr(runner, "launch", lambda plan: plans.append(plan) or launch(plan))
    runner.caches[0].keys[1:] = 7
    warmup.run_largest_steps(runner, max_logprobs=20)
    assert plans[0].spans.lengths.sum() >= runner.token_budget
    assert (runner.caches[0].keys[1:] == 7).all()


@pytest.mark.parametrize("model", ["llama", "gemma3"])
def test_the_pool_follows_free_memory(tiny, monkeypatch, model):
    block_bytes = 2 * 2 * 16 * 2 * 16 * 4  # layers, keys and values, slots, heads, head size, bytes
    monkeypatch.setattr(memory, "free_host_memory", lambda: 202 * block_bytes)
    llm = LLM(tiny(model), device="cpu", cpu_memory_utilization=0.5)
    assert llm._engine.limits.num_kv_blocks == 100
    with pytest.raises(ConfigError, match="cpu_memory_utilization"):
        LLM(tiny(model), device="cpu", cpu_memory_utilization=0.001)


def test_weights_that_cannot_fit_are_not_loaded(tiny, monkeypatch):
    monkeypatch.setattr(memory, "free_host_memory", lambda: 1000)
    with pytest.raises(ConfigError, match="the weights need at least"):
        LLM(tiny("llama"), device="cpu")


def test_gpus_can_be_named(monkeypatch):
    def choose(device, size=1):
        config = EngineConfig("m", device=device, tensor_parallel_size=size)
        return " ".join(map(str, choose_devices(config)))

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    assert [choose("cuda:1"), choose("auto"), choose("cpu")] == ["cuda:1", "cuda:0", "cpu"]
    assert choose("cuda:1", 2) == "cuda:1 cuda:2"
    for arguments in [("cuda:3",), ("cuda:2", 2)]:
        with pytest.raises(ConfigError, match="sees 3 GPUs"):
            choose(*arguments)


def test_the_ranks_of_a_host_need_room_for_all_their_shards(monkeypatch):
    two_ranks = SimpleNamespace(num_hosts=1, gather=lambda free: [free, free])
    monkeypatch.setattr(memory, "free_host_memory", lambda: 6 * 10**9)
    memory.check_weights_fit(6 * 10**9, two_ranks)
    with pytest.raises(ConfigError, match=r"need at least 10\.0 GB of memory, but 6\.0 GB"):
        memory.check_weights_fit(10 * 10**9, two_ranks)


@pytest.mark.slow
def test_no_request_waits_for_a_kernel_to_compile(tiny):
    """In a process of its own, where no other test has loaded any."""
    [adapter, _] = peft_oracle.lora_requests(tiny("llama"))
    script = """
import sys
from numba.core.event import install_recorder
from octavo import LLM, LoRARequest, SamplingParams

llm = LLM(sys.argv[1], device="cpu")
with install_recorder("numba:compiler_lock") as loads:
    for options in [{}, {"temperature": 0}, {"top_k": 3, "min_p": 0.1}, {"beam_width": 2}]:
        for adapter in [None, LoRARequest("a", 1, sys.argv[2])]:
            llm.generate(["a", "b" * 99], SamplingParams(**options), lora_request=adapter)
print(len(loads.buffer))
"""
    command = [sys.executable, "-c", script, tiny("llama"), adapter.lora_path]
    assert subprocess.check_output(command, text=True) == "0\n"
