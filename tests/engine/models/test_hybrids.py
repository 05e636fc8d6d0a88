"""Qwen3.5, Qwen3-Next, Gemma 4 and gpt-oss under every feature, against transformers."""

import json
import operator
import shutil
from copy import deepcopy
from pathlib import Path

import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from octavo import LLM, ConfigError, InvalidRequestError, LoRARequest, SamplingParams
from octavo.bench.suites.hybrids import saving_of_windows
from tests.support import oracle, peft_oracle
from tests.support.forking import forked_children
from tests.support.tiny_models import (
    HYBRID_FAMILIES,
    edit_config,
    edit_weights,
    random_prompts,
)

OPTIONS = {
    "device": "cpu",
    "dtype": "float32",
    "block_size": 4,
    "max_num_batched_tokens": 11,
    "max_model_len": 128,
    "max_num_seqs": 6,
}
LONG, WRONG = random_prompts(43, 12)


def scored(**changes):
    settings = {"temperature": 0, "max_tokens": 10, "logprobs": 2, "prompt_logprobs": 1}
    return SamplingParams(**settings | changes, ignore_eos=True)


def copy_of(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "model")


def check_every_feature(folder, **options):
    with forked_children(), LLM(folder, **OPTIONS | options) as llm:
        [cold] = llm.generate([LONG], scored())
        reply = cold.outputs[0].token_ids
        cached = llm.generate(
            [LONG, LONG + reply + WRONG[:3]], [scored(), scored(prompt_logprobs=None)]
        )
        wrong = [token_id + 1 for token_id in reply[3:]]
        cached += llm.generate(
            {"prompt_token_ids": LONG, "draft_token_ids": reply[:3] + wrong}, scored()
        )
        branches = llm.generate(
            [LONG[:22] + WRONG, LONG[:22] + WRONG[::-1]], scored(n=2, temperature=1, seed=0)
        )
        [searched] = llm.generate(
            [LONG], SamplingParams(n=3, beam_width=3, max_tokens=6, logprobs=1)
        )
        assert llm._engine.scheduler.stats().num_used_blocks == 0

    for output in (cold, *cached, *branches, searched):
        oracle.assert_logprobs_match(folder, output, tolerance=2e-4)
    repeated, next_turn, drafted = cached
    assert repeated.num_cached_tokens >= 40
    assert next_turn.num_cached_tokens == len(LONG + reply) - 1
    assert branches[1].num_cached_tokens >= 20
    assert drafted.outputs[0].token_ids == reply
    assert drafted.outputs[0].num_draft_tokens > drafted.outputs[0].num_accepted_tokens >= 3
    assert [beam.token_ids for beam in searched.outputs] == oracle.beams(folder, LONG, 3, 6)[0]


@pytest.mark.parametrize("model", HYBRID_FAMILIES)
def test_cache_hits_scores_samples_beams_and_drafts(tiny, model):
    check_every_feature(tiny(model))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("qwen3-next", {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
        ("gemma4-moe", {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
        ("gpt-oss", {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
        ("qwen3.5", {"kernel_backend": "reference"}),
    ],
)
def test_the_same_with_other_options(tiny, model, options):
    check_every_feature(tiny(model), **options)


@pytest.mark.parametrize("model", HYBRID_FAMILIES)
@pytest.mark.parametrize("overlap_steps", [False, True])
def test_with_too_little_memory(tiny, model, overlap_steps):
    llm = LLM(tiny(model), **OPTIONS, num_kv_blocks=12, overlap_steps=overlap_steps)
    outputs = llm.generate(random_prompts(9, 3, 14, 1, 6, 7, 2), scored(max_tokens=24))
    assert llm._engine.scheduler.stats().num_preemptions > 0
    for output in outputs:
        oracle.assert_logprobs_match(tiny(model), output, tolerance=2e-4)


@pytest.mark.parametrize("model", HYBRID_FAMILIES)
def test_steps_and_neighbours_change_no_bit(tiny, model):
    *_, among = LLM(tiny(model), **OPTIONS).generate([WRONG, LONG[:30], LONG], scored())
    [whole] = LLM(
        tiny(model), **OPTIONS | {"max_num_batched_tokens": 64, "enforce_eager": True}
    ).generate([LONG], scored())
    assert among.outputs[0].logprobs == whole.outputs[0].logprobs
    assert among.prompt_logprobs == whole.prompt_logprobs


@pytest.mark.slow
def test_tritons_chunks_which_only_16_bit_types_take(tiny):
    folder = tiny("qwen3.5")
    llm = LLM(folder, dtype="float16", kernel_backend="triton", max_model_len=64)
    outputs = llm.generate([LONG, LONG[:21] + WRONG], scored(max_tokens=1))
    assert outputs[1].num_cached_tokens == 20
    for output in outputs:
        tolerance = 2 * oracle.rounding_error(folder, output, "float16")
        oracle.assert_logprobs_match(folder, output, tolerance)


@pytest.mark.parametrize(
    ("model", "attribute", "change"),
    [("qwen3.5", "A_log", 20), ("gpt-oss", "sinks", -50), ("gpt-oss", "limit", 1e9)],
)
def test_these_weights_would_show_a_lost_state_sink_or_clamp(tiny, model, attribute, change):
    weakened = deepcopy(oracle.load(tiny(model), "float32")).requires_grad_(False)
    for module in weakened.modules():
        if hasattr(module, attribute):
            setattr(module, attribute, operator.iadd(getattr(module, attribute), change))
    gaps = weakened(torch.tensor([LONG])).logits[0] - oracle.logits(tiny(model), LONG)
    assert gaps[-1].abs().max() > 0.05


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"kernel_backend": "reference"},
        pytest.param({"tensor_parallel_size": 2}, marks=pytest.mark.slow),
    ],
)
def test_gpt_oss_in_mxfp4(tiny, tmp_path, options):
    plain = shutil.copytree(tiny("gpt-oss-wide"), tmp_path / "plain")
    packed = shutil.copytree(plain, tmp_path / "packed")
    parts = {}

    def pack(weights):
        torch.manual_seed(0)
        for name in [name for name in weights if name.endswith("_proj")]:
            experts, inputs, outputs = weights.pop(name).shape
            size = (experts, outputs, inputs // 32)
            blocks = torch.randint(256, (*size, 16), dtype=torch.uint8)
            scales = torch.randint(119, 123, size, dtype=torch.uint8)
            weights.update({f"{name}_blocks": blocks, f"{name}_scales": scales})
            parts[name] = convert_moe_packed_tensors(blocks, scales).float().contiguous()

    edit_weights(packed, pack)
    edit_weights(plain, lambda weights: weights.update(parts))
    edit_config(
        packed, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    )
    with forked_children(), LLM(packed, quantization="mxfp4", **OPTIONS | options) as llm:
        [output] = llm.generate([LONG], scored())
        assert llm._engine.runner.weights.encodings() == {"fp4"}
    oracle.assert_logprobs_match(str(plain), output, tolerance=2e-4)


def test_gemma4_skips_the_keys_and_values_that_sharing_layers_may_store(tiny, tmp_path):
    folder = copy_of(tiny("gemma4"), tmp_path)

    def add(weights):
        for part in ("k_proj", "v_proj", "k_norm"):
            own = weights[f"model.layers.0.self_attn.{part}.weight"]
            weights[f"model.layers.3.self_attn.{part}.weight"] = torch.randn_like(own)

    edit_weights(folder, add)
    [output] = LLM(folder, **OPTIONS).generate([LONG], scored())
    oracle.assert_logprobs_match(tiny("gemma4"), output, tolerance=2e-4)


def test_gemma4_keeps_its_buffers_through_sleep_for_an_update_that_lacks_them(tiny):
    llm = LLM(tiny("gemma4"), **OPTIONS)
    llm.sleep(level=2)
    llm.wake_up()
    llm.update_weights(oracle.load(tiny("gemma4"), "float32").named_parameters())
    [output] = llm.generate([LONG], scored())
    oracle.assert_logprobs_match(tiny("gemma4"), output, tolerance=2e-4)


def test_an_adapter_must_fit_each_of_gemma4s_layers(tiny, tmp_path):
    peft_oracle.with_lora(tiny("gemma4-moe"), target_modules=["k_proj"]).save_pretrained(tmp_path)
    with pytest.raises(InvalidRequestError, match=r"layers\.2\.self_attn\.k_proj has inputs and"):
        LLM(tiny("gemma4")).generate([LONG], lora_request=LoRARequest("a", 1, tmp_path))


def test_gemma4_holds_its_full_layers_and_one_window_of_the_others():
    config = {
        "model_type": "gemma4_text",
        "vocab_size": 8,
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 12,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "global_head_dim": 16,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 0,
        "sliding_window": 64,
    }
    # Two full layers take the room of one of the ten windowed ones, which hold five blocks.
    assert saving_of_windows(config, 800) == pytest.approx(11 * 50 / (50 + 10 * 5))


def test_recurrent_layers_take_no_rotary_table(tiny):
    with LLM(tiny("qwen3.5"), **OPTIONS) as llm:
        assert list(llm._engine.runner.model._cos_sin) == ["full_attention"]


@pytest.mark.parametrize(
    ("model", "changes", "options", "message"),
    [
        ("qwen3.5", {"layer_types": ["linear_attention"] * 3}, {}, "only 'linear_attention'"),
        ("qwen3.5", {"layer_types": ["sliding_attention"] * 3}, {}, "'sliding_attention'"),
        ("qwen3.5", {"hidden_act": "gelu"}, {}, "hidden_act 'gelu'"),
        ("qwen3.5", {"linear_num_value_heads": 3}, {}, "linear_num_value_heads"),
        ("qwen3.5", {}, {"tensor_parallel_size": 4}, "2 linear key heads .* only among 1, 2 ranks"),
        ("qwen3", {"layer_types": ["linear_attention", "full_attention"]}, {}, "linear_attention"),
        ("gemma4", {"use_bidirectional_attention": "all"}, {}, "is_causal|use_bidirectional"),
        ("gemma4", {"num_kv_shared_layers": 3}, {}, "num_kv_shared_layers|layer types"),
        ("gemma4", {"vocab_size_per_layer_input": 9}, {}, "vocab_size_per_layer_input"),
        ("gemma4", {"architectures": ["Gemma4AssistantForCausalLM"]}, {}, "Gemma4Assistant"),
    ],
)
def test_unsupported_variants_are_refused_by_name(tiny, tmp_path, model, changes, options, message):
    config = json.loads(Path(tiny(model), "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | changes))
    with pytest.raises(ConfigError, match=message):
        LLM(tmp_path, load_format="dummy", skip_tokenizer_init=True, **options)
