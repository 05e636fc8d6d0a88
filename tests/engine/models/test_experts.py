"""What only models with experts have: their layouts, their ranks and their refusals."""

import shutil

import pytest
import torch

from octavo import LLM, ConfigError, InvalidRequestError, LoRARequest, SamplingParams
from tests.support import oracle, peft_oracle
from tests.support.forking import forked_children
from tests.support.tiny_models import (
    EXPERT_FAMILIES,
    VOCAB_SIZE,
    edit_config,
    edit_weights,
    random_prompts,
)

PROMPTS = random_prompts(23, 2)
PARAMS = SamplingParams(temperature=0, max_tokens=4, logprobs=2, prompt_logprobs=1)


def assert_matches(folder, expected, **options):
    with forked_children(), LLM(folder, device="cpu", **options) as llm:
        for output in llm.generate(PROMPTS, PARAMS):
            oracle.assert_logprobs_match(expected, output, tolerance=2e-4)


@pytest.mark.parametrize("model", EXPERT_FAMILIES)
def test_the_fused_layout_of_transformers(tiny, tmp_path, model):
    oracle.load(tiny(model), "float32").save_pretrained(tmp_path, save_original_format=False)
    assert b"experts.gate_up_proj" in (tmp_path / "model.safetensors").read_bytes()
    assert_matches(tmp_path, tiny(model), skip_tokenizer_init=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "ranks", "backend"),
    [("qwen2-moe", 2, "cpu"), ("granite-moe", 2, "reference"), ("olmoe", 4, "cpu")],
)
def test_expert_parallelism(tiny, model, ranks, backend):
    """Five experts do not divide evenly. Four ranks also hold each of OLMoE's KV heads twice."""
    options = {"tensor_parallel_size": ranks, "kernel_backend": backend}
    assert_matches(tiny(model), tiny(model), enable_expert_parallel=True, **options)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_an_expert_that_no_token_chose_is_not_read(tiny, tmp_path, backend):
    """With equal logits, the first two experts win. NaN in the others would show if multiplied."""

    def poison(weights):
        for name, weight in weights.items():
            if name.endswith("moe.gate.weight"):
                weight.zero_()
            if ".experts." in name and int(name.split(".")[5]) >= 2:
                weight.fill_(torch.nan)

    folder = shutil.copytree(tiny("mixtral"), tmp_path / "model")
    edit_weights(folder, poison)
    [output] = LLM(folder, device="cpu", kernel_backend=backend).generate(PROMPTS[0], PARAMS)
    assert len(output.outputs[0].token_ids) == 4


def test_lora_on_an_expert_is_refused_by_name(tiny, tmp_path):
    peft_oracle.with_lora(tiny("mixtral"), target_modules=["q_proj"]).save_pretrained(tmp_path)
    path = tmp_path / "adapter_model.safetensors"
    path.rename(tmp_path / "model.safetensors")

    def move(weights):
        for name in list(weights):
            weights[name.replace("self_attn.q_proj", "mlp.experts.0.up_proj")] = weights.pop(name)

    edit_weights(tmp_path, move)
    (tmp_path / "model.safetensors").rename(path)
    with pytest.raises(InvalidRequestError, match=r"adapts .*experts\.0\.up_proj"):
        LLM(tiny("mixtral")).generate(PROMPTS, lora_request=LoRARequest("a", 1, tmp_path))


def test_lora_on_a_dense_layer_where_the_model_has_experts_is_refused(tiny):
    """Its second layer is dense, and its first is not."""
    name = "base_model.model.model.layers.0.mlp.up_proj"
    pair = {f"{name}.lora_A.weight": torch.ones(2, 48), f"{name}.lora_B.weight": torch.ones(72, 2)}
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2}
    lora = LoRARequest("a", 1, lora_tensors=pair, lora_config=config)
    with pytest.raises(InvalidRequestError, match=r"0\.mlp\.up_proj, which that layer does not"):
        LLM(tiny("qwen3-moe")).generate(PROMPTS, lora_request=lora)


def test_granite_scales_virtual_tokens_too(tiny):
    table = peft_oracle.prompt_table(tiny("granite-moe"))
    token_ids = [*range(VOCAB_SIZE, VOCAB_SIZE + len(table)), *PROMPTS[1]]
    prompt = {"prompt_token_ids": token_ids, "prompt_embedding_table": table}
    [output] = LLM(tiny("granite-moe"), device="cpu").generate(prompt, PARAMS)
    [sample] = output.outputs
    peer = peft_oracle.with_prompt_table(tiny("granite-moe"), table)
    expected = peft_oracle.logprobs(peer, PROMPTS[1], sample.token_ids)
    assert sample.logprobs.arrays.logprobs[:, 0].tolist() == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize(
    ("model", "changes", "options", "message"),
    [
        ("llama", {}, {"enable_expert_parallel": True}, "LlamaForCausalLM has no experts"),
        ("mixtral", {"num_experts_per_tok": 6}, {}, "num_experts_per_tok is 6"),
        ("mixtral", {"num_local_experts": 6}, {}, "lacks the weight .*experts.5"),
        ("granite-moe", {"intermediate_size": 20}, {}, r"experts.0.gate_proj.weight has shape"),
    ],
)
def test_refusals(tiny, tmp_path, model, changes, options, message):
    folder = shutil.copytree(tiny(model), tmp_path / "model")
    edit_config(folder, **changes)
    with pytest.raises(ConfigError, match=message):
        LLM(folder, **options)
