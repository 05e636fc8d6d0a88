import numpy as np
import pytest

from octavo import LLM
from octavo.protocols.kserve.lora_layout import adapter_from_tensors
from tests.support import peft_oracle


@pytest.mark.parametrize(
    ("projections", "modules"),
    [
        ({"h.{}.attn.c_attn": [1, 2, 6]}, [1, 2, 3]),
        ({f"model.layers.{{}}.self_attn.{part}_proj": [1, 2, 2] for part in "qkv"}, [0]),
    ],
)
def test_fused_and_separate_modules_suit_either_kind_of_model(projections, modules):
    a, b = np.array([[1.0, 2.0]]), np.arange(1.0, 7.0)
    weights = np.array([[*a[0], *part] for part in np.split(b, len(modules))])
    adapter = adapter_from_tensors(weights, np.array([[m, 0, 1] for m in modules]), projections)
    updates = [adapter.weights[family.format(0)] for family in projections]
    np.testing.assert_array_equal(np.vstack([up @ down for down, up in updates]), b[:, None] @ a)


def test_gpt2s_module_ids_reach_the_projections_that_peft_adapted(tiny):
    peer = peft_oracle.with_lora(tiny("gpt2"))
    [weights], [config] = peft_oracle.as_nvidia_tensors(peer)
    with LLM(tiny("gpt2"), device="cpu") as llm:
        adapter = adapter_from_tensors(weights, config, llm._engine.limits.projections)

    assert len(adapter.weights) == len(config)
    for name, (down, up) in adapter.weights.items():
        expected = peer.transformer.get_submodule(name).get_delta_weight("default")  # [in, out]
        np.testing.assert_allclose(up @ down, expected.detach().T, atol=1e-6)
