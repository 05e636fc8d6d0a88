"""Recorded steps on a CPU."""

from unittest.mock import patch

import pytest

from octavo import LLM, SamplingParams
from octavo.kernels.cpu import program
from tests.support import peft_oracle
from tests.support.tiny_models import TINY_MODELS, random_prompts

pytestmark = pytest.mark.usefixtures("several_threads")

PARAMS = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, return_logits=True)


def bits(llm, prompts, **options):
    outputs = llm.generate(prompts, PARAMS, use_tqdm=False, **options)
    return [output.outputs[0].logits.tobytes() for output in outputs]


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.slow)])
@pytest.mark.parametrize("model", TINY_MODELS)
def test_a_replay_has_the_bits_of_an_eager_step(tiny, model, dtype):
    replaying = LLM(tiny(model), device="cpu", dtype=dtype, num_kv_blocks=64)
    eager = LLM(tiny(model), device="cpu", dtype=dtype, num_kv_blocks=64, enforce_eager=True)
    for lengths in ([3], [1, 20, 7, 2, 5, 4, 3, 2, 9], [30, 2]):
        prompts = random_prompts(*lengths)
        assert bits(replaying, prompts) == bits(eager, prompts)
    assert len(replaying._engine.runner.graphs._replays) == 2
    assert eager._engine.runner.graphs is None


def test_a_decoding_step_is_a_call_each_for_embedding_layers_and_head(tiny):
    llm = LLM(tiny("llama"), device="cpu")
    with patch.object(program, "_run", wraps=program._run) as run:
        bits(llm, random_prompts(5))
    assert run.call_count == 3 * PARAMS.max_tokens


def test_layers_share_their_buffers(tiny):
    llm = LLM(tiny("llama"), device="cpu")
    bits(llm, random_prompts(5))
    [recording] = llm._engine.runner.graphs._replays.values()
    operations = recording._steps[-1].args[0]
    assert len(recording._buffers) < len(operations)


def test_an_adapter_on_more_projections_than_the_last_is_not_left_out(tiny):
    replaying = LLM(tiny("llama"), device="cpu")
    eager = LLM(tiny("llama"), device="cpu", enforce_eager=True)
    num_banks = []
    for lora in reversed(peft_oracle.lora_requests(tiny("llama"))):
        prompts = random_prompts(5)
        assert bits(replaying, prompts, lora_request=lora) == bits(
            eager, prompts, lora_request=lora
        )
        num_banks.append(replaying._engine.runner.adapters.num_bytes)
    assert num_banks[0] < num_banks[1]
