"""On the simulated GPU, an update keeps the graphs, and sleep gives the memory back."""

from unittest.mock import Mock

import pytest
import torch

from octavo import LLM, ConfigError, EngineError, SamplingParams
from octavo.engine.runtime.graphs import StepGraphs
from tests.support import peft_oracle
from tests.support.checkpoints import tensors_in, trained
from tests.support.simulated_engine import SMALL, SimulatedLLM, needs_interpreter
from tests.support.tiny_models import random_prompts

pytestmark = [pytest.mark.slow, needs_interpreter]

FEW_GRAPHS = {"max_num_seqs": 1, "max_num_batched_tokens": 4}


def generate(llm, **options):
    params = SamplingParams(seed=0, max_tokens=2, ignore_eos=True, logprobs=2, prompt_logprobs=0)
    [output] = llm.generate(random_prompts(6), params, use_tqdm=False, **options)
    scores = (output.outputs[0].logprobs, output.prompt_logprobs)
    return [value for each in scores for value in each.arrays.logprobs.ravel().tolist()]


def taking_all_but(num_bytes, device):
    size = device.capacity - device.pool.used - num_bytes - 512
    return torch.empty(size, dtype=torch.uint8, device="cuda:1")


def served(simulated, **options):
    with simulated.serving() as counts:
        numbers = generate(simulated.llm, **options)
    assert counts.launches["graph"] == counts.event_waits
    return numbers


@pytest.mark.parametrize(("name", "quantization"), [("llama", None), ("mixtral", "fp8")])
def test_an_update_equals_a_fresh_start_and_captures_nothing(tiny, tmp_path, name, quantization):
    new = trained(tiny(name), 1, tmp_path / "new")
    expected = served(SimulatedLLM(new, quantization=quantization, **FEW_GRAPHS))
    simulated = SimulatedLLM(tiny(name), quantization=quantization, **FEW_GRAPHS)
    assert served(simulated) != expected

    counts = simulated.gpu.count_afresh()
    with simulated.gpu.installed():
        on_the_gpu = {name: tensor.to("cuda") for name, tensor in tensors_in(new).items()}
        simulated.llm.update_weights(on_the_gpu)
    assert (counts.captures, counts.compiled) == (0, [])
    assert served(simulated) == expected


def test_sleep_frees_the_device_and_waking_restores_the_latest_weights(tiny, tmp_path, monkeypatch):
    options = FEW_GRAPHS | {"enable_lora": True, "max_loras": 1, "quantization": "fp8"}
    simulated = SimulatedLLM(tiny("llama"), "cuda:1", capacity=2**24, **options)
    llm = simulated.llm
    device = simulated.gpu.device("cuda:1")
    [lora, _] = peft_oracle.lora_requests(tiny("llama"))
    new = trained(tiny("llama"), 1, tmp_path / "new")
    with LLM(new, device="cpu", **SMALL | options) as on_cpu:
        expected = pytest.approx(generate(on_cpu, lora_request=lora), abs=1e-4)
    served(simulated, lora_request=lora)
    awake = device.reserved

    with simulated.gpu.installed():
        llm.update_weights(new)
        llm.sleep(1)
        assert device.reserved < 0.02 * awake
        for spare in (0, awake // 2):
            trainer = taking_all_but(spare, device)
            with pytest.raises(ConfigError, match="no memory to wake up in"):
                llm.wake_up()
            assert device.reserved < trainer.nbytes + 0.02 * awake
            del trainer
        trainer = taking_all_but(1024, device)
        with pytest.raises(ConfigError, match="no memory for the update"):
            llm.update_weights(tiny("llama"))
        del trainer
        with monkeypatch.context() as patch:
            patch.setattr(StepGraphs, "capture", Mock(side_effect=torch.OutOfMemoryError))
            with pytest.raises(ConfigError, match="no memory to wake up in"):
                llm.wake_up()
        assert llm.is_sleeping()
        llm.wake_up()
    assert served(simulated, lora_request=lora) == expected

    with simulated.gpu.installed():
        llm.sleep(2)
        assert device.reserved < 0.02 * awake
        llm.wake_up(["weights"])
        llm.update_weights(new)
        with pytest.raises(EngineError, match="asleep"):
            generate(llm)
        llm.wake_up(["kv_cache"])
    assert served(simulated, lora_request=lora) == expected
