"""Small random checkpoints with awkward shapes, and a tokenizer with one token per byte."""

import json
import random
from copy import deepcopy

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

VOCAB_SIZE = 263  # the tokenizer's 258 and a few that it lacks
BOS, EOS = 256, 257
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)

_LLAMA = {
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "max_position_embeddings": 256,
    "num_attention_heads": 4,
    "bos_token_id": BOS,
}
_T5 = {
    "d_model": 40,
    "d_kv": 8,
    "d_ff": 56,
    "num_heads": 6,
    "num_layers": 2,
    "decoder_start_token_id": 0,
    "relative_attention_num_buckets": 8,
    "relative_attention_max_distance": 20,
}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 4.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
_CONFIGS = {
    "llama": (
        "llama",
        _LLAMA
        | {
            "num_key_value_heads": 2,
            "head_dim": 16,
            "tie_word_embeddings": True,
            "rope_parameters": _LLAMA3_ROPE,
        },
    ),
    "llama-biased": (
        "llama",
        _LLAMA
        | {
            "attention_bias": True,
            "mlp_bias": True,
            "rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0},
        },
    ),
    "gpt2": (
        "gpt2",
        {
            "n_embd": 36,
            "n_head": 6,
            "n_layer": 2,
            "n_positions": 256,
            "bos_token_id": BOS,
            "scale_attn_by_inverse_layer_idx": True,
        },
    ),
    "t5": ("t5", _T5),
    "flan-t5": (
        "t5",
        _T5
        | {
            "feed_forward_proj": "gated-gelu",
            "tie_word_embeddings": False,
            "num_layers": 3,
            "num_decoder_layers": 2,
        },
    ),
}
TINY_MODELS = list(_CONFIGS)

_GROUPED = _LLAMA | {"num_key_value_heads": 2, "pad_token_id": None, "sliding_window": 9}
_QWEN = _GROUPED | {"use_sliding_window": True, "max_window_layers": 1}
_GEMMA = _GROUPED | {
    "head_dim": 16,
    "query_pre_attn_scalar": 10,
    "layer_types": ["sliding_attention", "full_attention"],
    "final_logit_softcapping": 4.0,
}
_OPT = {name: _LLAMA[name] for name in _LLAMA if name != "intermediate_size"} | {"ffn_dim": 72}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 50.0,
    "factor": 4.0,
    "original_max_position_embeddings": 64,
}
_GEMMA3_ROPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    "full_attention": {"rope_type": "linear", "rope_theta": 1e4, "factor": 8.0},
}
_LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.5,
    "short_factor": [1.0, 1.5, 2.0],
    "long_factor": [2.0, 4.0, 8.0],
}
_GRANITE = _LLAMA | {
    "num_key_value_heads": 2,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.4,
    "residual_multiplier": 0.7,
    "logits_scaling": 1.5,
    "tie_word_embeddings": True,
}
_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 22}
_MIXTRAL = _GROUPED | _EXPERTS
_QWEN_MOE = _QWEN | {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 22}
_QWEN2_MOE = _QWEN_MOE | {"shared_expert_intermediate_size": 26, "decoder_sparse_step": 2}
_OLMOE = _LLAMA | {"num_key_value_heads": 2, "num_experts": 5, "num_experts_per_tok": 2}
_MINISTRAL3_ROPE = _YARN | {"original_max_position_embeddings": 8, "llama_4_scaling_beta": 0.3}
# Quantized formats need whole groups and words.
_WIDE = {"hidden_size": 64, "intermediate_size": 96}
_WIDE_EXPERTS = {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 96}

EXPERT_FAMILIES = {
    "mixtral": ("mixtral", _MIXTRAL),
    "qwen2-moe": ("qwen2_moe", _QWEN2_MOE),
    "qwen3-moe": ("qwen3_moe", _QWEN_MOE | {"norm_topk_prob": True, "mlp_only_layers": [1]}),
    "olmoe": ("olmoe", _OLMOE | {"intermediate_size": 22, "clip_qkv": 1.5}),
    "granite-moe": ("granitemoe", _GRANITE | _EXPERTS),
}
_DELTA_NET = _LLAMA | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_key_value_heads": 2,
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 10,
}
_SHARED_EXPERTS = {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 22,
    "shared_expert_intermediate_size": 26,
}
_GEMMA4 = _GROUPED | {
    "head_dim": 16,
    "global_head_dim": 32,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "num_hidden_layers": 3,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 4.0,
}
_GEMMA4_SHARING = {
    "num_hidden_layers": 5,
    "layer_types": [*_GEMMA4["layer_types"], "sliding_attention", "full_attention"],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 6,
    "vocab_size_per_layer_input": VOCAB_SIZE,
}
_GEMMA4_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 5,
    "top_k_experts": 2,
    "moe_intermediate_size": 22,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "global_head_dim": 24,
}
_GPT_OSS = _MIXTRAL | {
    "head_dim": 16,
    "rope_parameters": _YARN | {"truncate": False},
}
RECURRENT_FAMILIES = {
    "qwen3.5": ("qwen3_5_text", _DELTA_NET | {"tie_word_embeddings": True}),
    "qwen3.5-moe": ("qwen3_5_moe_text", _DELTA_NET | _SHARED_EXPERTS),
    "qwen3-next": ("qwen3_next", _DELTA_NET | _SHARED_EXPERTS | {"mlp_only_layers": [2]}),
}
# Their layers keep more than plain KV, or differ in what they keep.
HYBRID_FAMILIES = RECURRENT_FAMILIES | {
    "gemma4": ("gemma4_text", _GEMMA4 | _GEMMA4_SHARING),
    "gemma4-moe": ("gemma4_text", _GEMMA4 | _GEMMA4_EXPERTS),
    "gpt-oss": ("gpt_oss", _GPT_OSS),
}
FAMILIES = (
    EXPERT_FAMILIES
    | HYBRID_FAMILIES
    | {
        "granite": ("granite", _GRANITE | {"attention_bias": True, "mlp_bias": True}),
        "ministral3": (
            "ministral3",
            _GROUPED | {"head_dim": 8, "rope_parameters": _MINISTRAL3_ROPE | {"factor": 32.0}},
        ),
        "qwen2": ("qwen2", _QWEN | {"rope_parameters": _YARN}),
        "qwen3": ("qwen3", _QWEN | {"head_dim": 16, "tie_word_embeddings": True}),
        "mistral": ("mistral", _GROUPED | {"head_dim": 8}),
        "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 2.0}),
        "gemma3": ("gemma3_text", _GEMMA | {"rope_parameters": _GEMMA3_ROPE}),
        "phi3": ("phi3", _GROUPED),
        "opt": ("opt", _OPT),
        "gpt-neox": ("gpt_neox", _LLAMA | {"rotary_pct": 0.5}),
    }
)
VARIANTS = {
    "qwen2-moe-wide": ("qwen2_moe", _QWEN2_MOE | _WIDE | _WIDE_EXPERTS | {"qkv_bias": False}),
    "mixtral-wide": ("mixtral", _MIXTRAL | _WIDE),
    "gemma4-unified": (
        "gemma4_unified_text",
        {name: value for name, value in _GEMMA4.items() if "per_layer" not in name},
    ),
    "gpt-oss-wide": ("gpt_oss", _GPT_OSS | _WIDE),
    "phi3-wide": ("phi3", _GROUPED | _WIDE),
    "opt-350m": ("opt", _OPT | {"do_layer_norm_before": False, "word_embed_proj_dim": 20}),
    "gpt-neox-serial": ("gpt_neox", _LLAMA | {"use_parallel_residual": False, "rotary_pct": 1.0}),
    "llama-yarn": (
        "llama",
        _LLAMA
        | {"rope_parameters": _YARN | {"truncate": False, "mscale": 2.0, "mscale_all_dim": 1.0}},
    ),
    "phi3-longrope": (
        "phi3",
        _GROUPED | {"rope_parameters": _LONGROPE, "original_max_position_embeddings": 64},
    ),
}


def save_tiny_model(name, folder):
    kind, options = deepcopy((_CONFIGS | FAMILIES | VARIANTS)[name])
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=VOCAB_SIZE, eos_token_id=EOS, **options
    )
    auto = transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.AutoModelForCausalLM
    model = auto.from_config(config)
    torch.manual_seed(0)
    for parameter_name, parameter in model.named_parameters():
        # Large enough that context matters, and no bias or norm is neutral.
        is_norm = parameter.ndim == 1 and parameter_name.endswith("weight")
        parameter.data.normal_(float(is_norm), 0.2)
        if parameter_name.endswith("Attention.q.weight"):  # T5 folds its attention scale in here
            parameter.data /= config.d_kv**0.5
        if parameter_name.endswith("A_log"):  # or a state would fade within a few tokens
            parameter.data -= 4
        if parameter_name.endswith(("sinks", "scale")):
            parameter.data += 2
        if parameter_name.endswith("gate_up_proj_bias"):  # so that many values are clamped at 7
            parameter.data *= 25
        if kind == "gpt_oss" and parameter_name.endswith("down_proj"):
            parameter.data /= 10
        if kind.startswith("gemma4") and parameter_name.endswith("q_norm.weight"):  # its only scale
            parameter.data /= 3
    for buffer_name, buffer in model.named_buffers():
        if buffer_name.endswith("layer_scalar"):
            buffer.uniform_(0.6, 1.4)
    model.save_pretrained(folder, max_shard_size="40KB" if name == "llama-biased" else "1GB")
    if name == "flan-t5":  # transformers no longer makes a T5 with a head of its own
        edit_weights(
            folder,
            lambda weights: weights.update({"lm_head.weight": torch.randn(VOCAB_SIZE, 40) / 5}),
        )
    _byte_tokenizer().save_pretrained(folder)
    return str(folder)


def edit_weights(folder, edit):
    weights = load_file(f"{folder}/model.safetensors")
    weights = {name: tensor.clone() for name, tensor in weights.items()}
    edit(weights)
    save_file(weights, f"{folder}/model.safetensors", metadata={"format": "pt"})


def edit_config(folder, name="config.json", **changes):
    path = folder / name
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def random_prompts(*lengths, seed=0):
    rng = random.Random(seed)
    return [[rng.randrange(1, BOS) for _ in range(length)] for length in lengths]


def _byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(alphabet)}, []))
    backend.add_special_tokens(["<s>", "</s>"])
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", BOS)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )
