"""Quantized checkpoints against transformers on the same weights, unpacked by someone else."""

import json
import shutil
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file

from octavo import LLM, ConfigError, LoRARequest, SamplingParams
from octavo.engine.loading.table import load
from octavo.kernels.cpu.backend import CpuKernels
from octavo.kernels.packing import PackedParameter
from tests.support import oracle, peft_oracle
from tests.support.forking import forked_children
from tests.support.quantized_models import (
    FORMATS,
    PROJECTIONS,
    STORED_FORMATS,
    rounded_at_load,
    save_quantized,
)
from tests.support.tiny_models import edit_config, edit_weights, random_prompts

MODEL = "qwen2-moe-wide"  # a dense layer, and one with experts and a shared expert
PARAMS = SamplingParams(temperature=0, max_tokens=3, logprobs=2, prompt_logprobs=1)
PROMPTS = random_prompts(21, 2)
OPTIONS = {"device": "cpu", "dtype": "float32", "max_model_len": 64, "skip_tokenizer_init": True}
WAYS = {
    "cpu": {},
    "reference": {"kernel_backend": "reference"},
    "triton": {"kernel_backend": "triton", "device": "auto"},
    "two ranks": {"tensor_parallel_size": 2},  # they cut groups and blocks
    "expert parallel": {"tensor_parallel_size": 2, "enable_expert_parallel": True},
}
# Once a weight is read, its format no longer matters. So the slow ways take one of each kind.
SLOW_CASES = [
    *((name, "triton") for name in ("fp8 block", "gptq desc_act", "NVFP4")),
    *((name, "two ranks") for name in ("fp8 block", "W4A16 asymmetric", "awq", "gptq desc_act")),
    ("MXFP4", "expert parallel"),
]


def assert_matches(folder, plain, prompts=PROMPTS, **options):
    with forked_children(), LLM(folder, **OPTIONS | options) as llm:
        for output in llm.generate(prompts, PARAMS):
            oracle.assert_logprobs_match(plain, output, tolerance=2e-4)


def packed_weights(llm):
    weights = llm._engine.runner.weights.weights
    return {
        name.removesuffix(".weight"): binding.parameter
        for name, weight in weights.items()
        for binding in weight.bindings
        if isinstance(binding.parameter, PackedParameter)
    }


@pytest.mark.parametrize(
    ("name", "way"),
    [
        *((name, way) for name in STORED_FORMATS for way in ("cpu", "reference")),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in SLOW_CASES),
    ],
)
def test_a_format_matches_its_unpacked_twin(quantized, name, way):
    prompts = PROMPTS[1:] if way == "triton" else PROMPTS
    assert_matches(*quantized(MODEL, name), prompts, **WAYS[way])


@pytest.mark.parametrize(("name", "bits"), [("W4A16", 4.5), ("NVFP4", 4.5), ("FP8_DYNAMIC", 8)])
def test_weights_stay_packed(quantized, name, bits):
    folder, plain = quantized(MODEL, name)
    packed = packed_weights(LLM(folder, **OPTIONS))
    stored = load_file(f"{plain}/model.safetensors")
    assert packed.keys() == {key[:-7] for key in stored if key.endswith("_proj.weight")}
    held = sum(each.codes.tensor.nbytes + each.scales.tensor.nbytes for each in {*packed.values()})
    rows, weights = (sum(f(stored[f"{key}.weight"]) for key in packed) for f in (len, torch.numel))
    assert held == weights * bits / 8 + (4 * rows if bits == 8 else 0)


@pytest.mark.parametrize(
    ("model", "formats", "modules"),
    [
        (MODEL, ["W4A16"], r"[qv]_proj|1\.mlp\.experts.*down_proj"),  # fused with plain parts
        (MODEL, ["W4A16", "FP8_DYNAMIC", "W8A16"], r"self_attn\.._proj"),
        (MODEL, ["W4A16"], r"lm_head|embed_tokens|mlp\.gate$|expert_gate"),
        ("mixtral-wide", ["awq"], PROJECTIONS),
        ("phi3-wide", ["gptq"], PROJECTIONS),  # stored fused
        ("llama", ["FP8_DYNAMIC"], "embed_tokens"),  # and tied
    ],
)
def test_any_module_may_be_quantized_or_not(tiny, tmp_path, model, formats, modules):
    assert_matches(*save_quantized(tiny(model), tmp_path, *formats, modules=modules))


def test_quantized_experts_may_be_stored_fused(quantized, tmp_path):
    folder, plain = quantized(MODEL, "FP8_BLOCK")
    folder = shutil.copytree(folder, tmp_path / "fused")

    def fuse(weights):
        root = "model.layers.1.mlp.experts"
        for fused, names in {"gate_up_proj": ["gate", "up"], "down_proj": ["down"]}.items():
            for part, suffix in {"weight": "", "weight_scale": "_scale"}.items():
                experts = [
                    torch.cat([weights.pop(f"{root}.{index}.{name}_proj.{part}") for name in names])
                    for index in range(5)
                ]
                weights[f"{root}.{fused}{suffix}"] = torch.stack(experts)

    edit_weights(folder, fuse)
    assert_matches(folder, plain)


@pytest.fixture
def weights_only(monkeypatch):
    """test_int8.py covers the rounding of inputs."""
    monkeypatch.setattr("octavo.kernels.cpu.dots.HAS_INT8_DOT", False)


@pytest.mark.parametrize(
    ("encoding", "model", "options"),
    [
        ("int8", MODEL, {}),
        ("fp8", MODEL, {}),
        ("int8", "mixtral", WAYS["reference"]),
        pytest.param(
            "int8", "qwen3-moe", WAYS["two ranks"] | WAYS["reference"], marks=pytest.mark.slow
        ),
    ],
)
def test_quantizing_at_load(tiny, tmp_path, weights_only, encoding, model, options):
    modules = f"{PROJECTIONS}|lm_head" if encoding == "int8" else PROJECTIONS
    _, plain = save_quantized(tiny(model), tmp_path, f"{encoding} at load", modules=modules)
    assert_matches(tiny(model), plain, quantization=encoding, **options)


def test_a_transposed_checkpoint_is_quantized_by_output(tiny, tmp_path, weights_only):
    def round_blocks(weights):
        for name, weight in weights.items():
            if ".h." in name and weight.ndim == 2:
                weights[name] = rounded_at_load("int8", weight.T)[1].T.contiguous()
            elif "wte" in name:  # it is the head too
                weights[name] = rounded_at_load("int8", weight)[1]

    plain = shutil.copytree(tiny("gpt2"), tmp_path / "plain")
    edit_weights(plain, round_blocks)
    assert_matches(tiny("gpt2"), str(plain), quantization="int8")


def test_the_option_may_name_the_checkpoints_method(quantized):
    folder, plain = quantized(MODEL, "awq")
    assert_matches(folder, plain, quantization="awq_marlin")
    with pytest.raises(ConfigError, match=r"quantization is 'gptq', but .* quantized by awq"):
        LLM(folder, quantization="gptq")


def test_lora_over_a_quantized_base_per_request_and_merged(quantized, tmp_path):
    folder, plain = quantized(MODEL, "gptq desc_act")
    adapted = peft_oracle.with_lora(plain, target_modules=["q_proj", "v_proj", "o_proj"])
    adapted.save_pretrained(tmp_path)
    edit_config(tmp_path, "adapter_config.json", base_model_name_or_path=folder)
    lora = LoRARequest("a", 1, tmp_path)
    for model, request in [(folder, lora), (tmp_path, None)]:
        [output] = LLM(model, **OPTIONS).generate(PROMPTS[0], PARAMS, lora_request=request)
        [sample] = output.outputs
        expected = peft_oracle.logprobs(adapted, PROMPTS[0], sample.token_ids)
        assert sample.logprobs.arrays.logprobs[:, 0].tolist() == pytest.approx(expected, abs=2e-4)


def test_an_update_must_be_quantized_alike(quantized):
    folder, plain = quantized(MODEL, "W4A16")
    table = LLM(folder, **OPTIONS)._engine.runner.weights
    load(table, load_file(f"{folder}/model.safetensors"))
    with pytest.raises(ConfigError, match=r"q_proj\.weight is not quantized like"):
        load(table, load_file(f"{plain}/model.safetensors"))


def test_gptqs_placeholder_biases_are_dropped_but_real_ones_are_not(quantized, tmp_path):
    source, plain = quantized(MODEL, "gptq")
    folder = shutil.copytree(source, tmp_path / "model")
    name = "model.layers.0.mlp.down_proj.bias"
    edit_weights(folder, lambda weights: weights.update({name: torch.zeros(64)}))
    assert_matches(folder, plain)
    edit_weights(folder, lambda weights: weights[name].add_(1))
    with pytest.raises(ConfigError, match=f"unexpected weights: {name}"):
        LLM(folder)


def test_placeholder_biases_do_not_hinder_a_merged_adapter(quantized, tmp_path):
    source, plain = quantized(MODEL, "gptq")
    folder = shutil.copytree(source, tmp_path / "model")
    bias = {"model.layers.0.self_attn.o_proj.bias": torch.zeros(64)}
    edit_weights(folder, lambda weights: weights.update(bias))
    adapted = peft_oracle.with_lora(plain)
    adapted.save_pretrained(tmp_path / "lora")
    edit_config(tmp_path / "lora", "adapter_config.json", base_model_name_or_path=str(folder))
    peft_oracle.assert_same_logprobs(LLM(tmp_path / "lora", **OPTIONS), adapted, PROMPTS[0])


def test_some_experts_may_be_in_plain_order_and_others_not(tiny, tmp_path):
    formats = ["gptq_32", "gptq desc_act"]
    with patch.dict(FORMATS, gptq_32=partial(FORMATS["gptq"], group_size=32)):
        folders = save_quantized(tiny("mixtral-wide"), tmp_path, *formats, modules=r"\.w2$")
    assert_matches(*folders)


@pytest.mark.parametrize("name", ["modelopt NVFP4", "W4A16"])
def test_the_scheme_may_be_where_older_tools_wrote_it(quantized, tmp_path, name):
    source, plain = quantized(MODEL, name)
    folder = shutil.copytree(source, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    settings = config.pop("quantization_config")
    if name == "W4A16":
        config["compression_config"] = settings
    else:
        modelopt = {"quantization": {"quant_algo": settings["quant_algo"]}}
        (folder / "hf_quant_config.json").write_text(json.dumps(modelopt))
    (folder / "config.json").write_text(json.dumps(config))
    assert_matches(folder, plain)


def assert_refused_before_allocating(folder, message):
    with patch.object(CpuKernels, "allocate_linear") as allocate:
        with pytest.raises(ConfigError, match=message):
            LLM(folder, **OPTIONS)
        allocate.assert_not_called()


def _group(**changes):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32} | changes
    return {"config_groups": {"group_0": {"weights": weights}}}


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes'"),
        ("awq", {"version": "gemv"}, "version 'gemv'"),
        ("awq", {"group_size": 16}, r"qzeros has shape \(3, 8\), but .* \(6, 8\)"),
        ("awq", {"group_size": 0}, "group_size that is not a positive size"),
        ("awq", {"version": 2}, "of awq is malformed"),
        ("gptq", {"bits": 3}, "bits 3"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        ("gptq", {"rotation": "hadamard"}, "has rotation"),
        ("fp8 block", {"weight_block_size": None}, "weight_scale_inv has shape"),
        ("modelopt FP8", {"quant_algo": "W4A8_AWQ"}, "quant_algo 'W4A8_AWQ'"),
        ("modelopt FP8", {"quant_algo": "NVFP4"}, "weight is torch.float8_e4m3fn, but"),
        ("W4A16", _group() | {"format": "marlin-24"}, "format 'marlin-24'"),
        ("W4A16", _group(num_bits=3), "num_bits 3"),
        ("W4A16", _group(num_bits=8), "weight_packed has shape"),
        ("W4A16", _group(strategy="token"), "strategy 'token'"),
        ("W4A16", {"transform_config": {"config_groups": {}}}, "has transform_config"),
        ("W4A16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("W4A16", {"config_groups": {}}, "is quantized, but config.json has no"),
    ],
)
def test_an_unknown_or_wrong_scheme_is_refused(quantized, tmp_path, name, changes, message):
    folder = shutil.copytree(quantized(MODEL, name)[0], tmp_path / "model")
    settings = json.loads(Path(folder, "config.json").read_text())["quantization_config"]
    edit_config(folder, quantization_config=settings | changes)
    assert_refused_before_allocating(folder, message)


LAST = "model.layers.1.mlp.experts.4.down_proj"


@pytest.mark.parametrize(
    ("name", "part", "change", "message"),
    [
        ("awq", "scales", lambda x: x[:, :-1], "scales has shape"),
        ("awq", "qzeros", lambda x: None, f"lacks the weight {LAST}.qzeros"),
        ("awq", "qweight", lambda x: x.flatten(), "qweight has shape .* no matrix"),
        ("gptq", "g_idx", lambda x: x + 1, "g_idx names a group outside"),
        ("fp8 tensor", "weight", lambda x: x[:-1], r"has shape \(63, 32\), but the config says"),
        ("fp8 tensor", "weight_scale", lambda x: None, "has no quantization scales"),
        ("fp8 tensor", "weight_scale", lambda x: x.half(), "not quantized like the experts'"),
        ("NVFP4", "pre_quant_scale", lambda x: torch.ones(32), "unexpected weights: .*pre_quant"),
        ("W4A16", "weight", lambda x: torch.ones(64, 32), "twice: once quantized"),
    ],
)
def test_a_wrong_tensor_in_the_last_expert_is_refused(
    quantized, tmp_path, name, part, change, message
):
    def edit(weights):
        changed = change(weights.pop(f"{LAST}.{part}", None))
        if changed is not None:
            weights[f"{LAST}.{part}"] = changed.contiguous()

    folder = shutil.copytree(quantized(MODEL, name)[0], tmp_path / "model")
    edit_weights(folder, edit)
    assert_refused_before_allocating(folder, message)
