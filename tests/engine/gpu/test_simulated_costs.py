"""What serving costs on the simulated GPU: launches, compilations, memory and waits."""

import json
import threading

import numpy as np
import pytest
import torch

from octavo import ConfigError, SamplingParams
from octavo.engine.adapters import Adapter
from octavo.engine.commands import Ping
from octavo.engine.request import Request
from octavo.engine.runtime import memory
from octavo.engine.runtime.graphs import graph_sizes, most_graphed_tokens
from octavo.engine.runtime.startup import start_runner
from octavo.engine.runtime.transfer import fence
from octavo.kernels.collectives import Group
from tests.support.simulated_engine import SimulatedLLM, needs_interpreter

pytestmark = [pytest.mark.slow, needs_interpreter]

LLAMA = {
    "model_type": "llama",
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "vocab_size": 96,
}


@pytest.fixture
def start(tmp_path):
    def start(shape=None, **options):
        (tmp_path / "config.json").write_text(json.dumps(LLAMA | (shape or {})))
        return SimulatedLLM(str(tmp_path), load_format="dummy", skip_tokenizer_init=True, **options)

    return start


def add(engine, length, draft=(), adapter=None, **options):
    """Its tokens are its own, so nothing comes from the cache."""
    name = engine.scheduler.stats().num_waiting + length
    params = SamplingParams(**{"max_tokens": 8, "ignore_eos": True, "logprobs": 1} | options)
    request = Request(str(name), [name % 96] * length, params, 0, adapter=adapter)
    request.draft_token_ids = list(draft)
    engine.scheduler.add(request)


def costs_of_steps(simulated):
    """Of a steady decoding step, a mixed one and one with a draft."""
    engine = simulated.engine
    with simulated.serving():
        add(engine, 1)
        engine.step()
    costs = []
    for arrive in (lambda: None, lambda: add(engine, 3), lambda: add(engine, 2, draft=[1, 2, 3])):
        with simulated.serving() as counts:
            arrive()
            engine.step()
        assert counts.event_waits == 1
        assert counts.launches["graph"] == 1
        costs.append(counts.launches)
    return costs


def test_a_step_waits_once_and_its_launches_do_not_grow_with_depth(start):
    shallow = start({"num_hidden_layers": 1})
    deep = start({"num_hidden_layers": 3})
    assert costs_of_steps(shallow) == costs_of_steps(deep)


def test_graphs_reach_as_far_as_python_is_the_bottleneck():
    gpt2_layer = 12 * 768**2
    llama_8b_layer = 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336)
    assert most_graphed_tokens(gpt2_layer, token_budget=8192) == 8192
    assert most_graphed_tokens(llama_8b_layer, token_budget=8192) == 512
    assert most_graphed_tokens(llama_8b_layer, token_budget=100) == 100
    assert graph_sizes(200) == [1, 2, 4, 8, 16, 32, 48, 64, 80, 96, 112, 128, 160, 192, 200]


def test_no_length_compiles_a_kernel_with_eight_heads_a_group(start):
    shape = {"num_attention_heads": 8, "head_dim": 16}
    sizes = {"max_model_len": 140, "max_num_batched_tokens": 140, "block_size": 16}
    simulated = start(shape, dtype="float16", enforce_eager=True, **sizes)
    engine = simulated.engine
    with simulated.serving() as counts:
        for length in [*range(1, 18), 32, 33, 64, 65, 128, 129, 139]:
            add(engine, length)
            engine.runner.launch(engine.scheduler.plan())  # never waited for, so it never runs
            engine.reset()
    assert counts.launches["triton"]


CAPACITY = 8 * 2**20
FULL = {
    "capacity": CAPACITY,
    "gpu_memory_utilization": 0.8,
    "num_kv_blocks": None,
    "enable_lora": True,
    "max_loras": 3,
    "max_lora_rank": 32,
}


def test_the_most_demanding_requests_stay_within_the_memory_share(start, monkeypatch):
    monkeypatch.setattr(memory, "_GPU_HEADROOM", 2**14)  # or it would hide whatever is missed
    simulated = start({"vocab_size": 4000}, **FULL)
    engine = simulated.engine
    device = simulated.gpu.device()
    rng = np.random.default_rng(0)

    def largest_adapter():
        pairs = {
            name: (rng.normal(size=(32, site.inputs)), rng.normal(size=(site.outputs, 32)) / 999)
            for name, site in engine.runner.weights.lora_sites().items()
        }
        return Adapter.of(pairs, "lora")

    most = {"logprobs": 20, "prompt_logprobs": 20, "return_logits": True, "max_tokens": 4}
    edits = {"repetition_penalty": 1.2, "logit_bias": dict.fromkeys(range(4000), 0.5)}
    processed = {"top_p": 0.9, "logprobs_mode": "processed_logprobs"}
    with simulated.serving():
        add(
            engine,
            1,
            range(1, 8),
            largest_adapter(),
            **most | edits | processed | {"max_tokens": 9},
        )
        add(engine, 20, (), largest_adapter(), **most | edits, return_prompt_logits=True)
        add(engine, 2, (), largest_adapter(), **most | edits, beam_width=3)
        add(engine, 3, (), largest_adapter(), **most | processed)
        while engine.has_work:
            assert not any(delta.error for delta in engine.step())
    assert 0.75 * CAPACITY < device.peak <= 0.8 * CAPACITY


def test_lora_slots_leave_most_of_the_memory_to_the_cache(start, monkeypatch, caplog):
    monkeypatch.setattr(memory, "_GPU_HEADROOM", 2**16)
    simulated = start(**FULL | {"max_loras": 1000}, enforce_eager=True)
    runner = simulated.engine.runner
    cache_bytes = 2 * runner.caches[0].keys.nbytes
    assert cache_bytes / runner.adapters.num_bytes == pytest.approx(3, abs=0.2)
    assert f"at most {runner.adapters.count} adapters, and not max_loras=1000" in caplog.text
    assert simulated.engine.scheduler._cache.lora_slots._num_slots == runner.adapters.count
    assert simulated.gpu.device().peak <= 0.8 * CAPACITY


def test_what_torch_keeps_for_reuse_is_not_taken_for_free_memory(start, monkeypatch):
    def start_after_a_trainer(*arguments):
        torch.empty(CAPACITY // 8, device="cuda")
        return start_runner(*arguments)

    monkeypatch.setattr(memory, "_GPU_HEADROOM", 2**16)
    monkeypatch.setattr("octavo.engine.engine.start_runner", start_after_a_trainer)
    simulated = start(**FULL, enforce_eager=True)
    assert simulated.gpu.device().reserved <= 0.8 * CAPACITY


def test_a_full_gpu_says_what_fills_it(start):
    message = r"weights [\d.]+, one LoRA slot [\d.]+, graphs .* set enable_lora=False"
    with pytest.raises(ConfigError, match=message):
        start(**FULL, max_num_batched_tokens=1)
    with pytest.raises(ConfigError, match=r"its LoRA slots \(see enable_lora\) .* do not fit"):
        start(**FULL | {"max_loras": 1000, "num_kv_blocks": 8})


def test_a_whole_start_passes_its_checks_and_closing_frees_the_device(start):
    sizes = {"max_num_seqs": 2, "max_num_batched_tokens": 4, "max_model_len": 10, "max_loras": 1}
    simulated = start(
        thorough=True, **FULL | sizes | {"capacity": 2**29 + CAPACITY, "gpu_memory_utilization": 1}
    )
    del simulated.engine
    with simulated.gpu.installed():
        assert simulated.llm._engine.execute(Ping()).ranks
        simulated.llm.close()
    assert simulated.gpu.device().reserved == 0


def test_an_abort_ends_the_wait_for_a_collective_that_never_ends():
    from tests.support.simulated_cuda import SimulatedCuda

    group = Group(rank=0, size=2)
    with SimulatedCuda().installed() as gpu:
        torch.zeros(1, device="cuda")
        gpu.device().is_stuck = True
        wait = fence(torch.device("cuda"), group)
        threading.Timer(0.05, setattr, (group, "aborted", True)).start()
        with pytest.raises(RuntimeError, match="a rank was lost"):
            wait()
