"""Llama: RMSNorm, rotary positions, grouped heads and a gated feed-forward."""

from typing import Any

from torch import Tensor

from octavo.engine.models.batch import Batch
from octavo.engine.models.builder import LayerBuilder, activation, context_length
from octavo.engine.models.layers import Block, FeedForward, SelfAttention, Stack
from octavo.engine.models.rotary import rotary_table
from octavo.engine.models.sharding import Axis
from octavo.kernels.interface import AttentionSpec, KVCache


class Llama:
    unneeded_weights = r"rotary_emb\.inv_freq$"

    def __init__(self, config: Any, build: LayerBuilder, max_length: int | None) -> None:
        self.num_layers = config.num_hidden_layers
        self.heads = build.own_heads(config.num_attention_heads)
        self.kv_heads = build.own_heads(config.num_key_value_heads)
        self.head_dim = config.head_dim
        self.max_length = context_length(max_length, config.max_position_embeddings)

        angles = rotary_table(config.rope_parameters, self.head_dim, self.max_length)
        cos_sin = angles.to(build.device)
        self._embed, self.head = build.vocabulary(
            "model.embed_tokens",
            config.vocab_size,
            config.hidden_size,
            tied=config.tie_word_embeddings,
        )
        self._stack = Stack(
            [_block(config, build, f"model.layers.{i}", cos_sin) for i in range(self.num_layers)],
            build.norm("model.norm", config.hidden_size, config.rms_norm_eps),
        )

    def forward(self, batch: Batch, caches: list[KVCache]) -> Tensor:
        return self._stack(self._embed(batch), batch, caches)


def _block(config: Any, build: LayerBuilder, name: str, cos_sin: Tensor) -> Block:
    hidden, inner, eps = config.hidden_size, Axis(config.intermediate_size), config.rms_norm_eps
    heads = Axis(config.num_attention_heads, config.head_dim)
    kv_heads = Axis(config.num_key_value_heads, config.head_dim)
    attn, mlp = f"{name}.self_attn", f"{name}.mlp"
    qkv = {f"{attn}.q_proj": heads, f"{attn}.k_proj": kv_heads, f"{attn}.v_proj": kv_heads}
    gate_up = {f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}
    return Block(
        build.norm(f"{name}.input_layernorm", hidden, eps),
        SelfAttention(
            build.kernels,
            build.fan_out(qkv, hidden, bias=config.attention_bias),
            build.fan_in(f"{attn}.o_proj", heads, hidden, bias=config.attention_bias),
            AttentionSpec(scale=config.head_dim**-0.5),
            cos_sin,
        ),
        build.norm(f"{name}.post_attention_layernorm", hidden, eps),
        FeedForward(
            build.kernels,
            build.fan_out(gate_up, hidden, bias=config.mlp_bias),
            build.fan_in(f"{mlp}.down_proj", inner, hidden, bias=config.mlp_bias),
            activation(config.hidden_act),
            gated=True,
        ),
    )
