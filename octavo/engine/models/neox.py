"""GPT-NeoX and Pythia: LayerNorm, rotary on a part of each head, and sublayers side by side."""

from functools import partial
from typing import Any

from torch import Tensor

from octavo.engine.layers.attention import Rotary, SelfAttention
from octavo.engine.layers.batch import Batch
from octavo.engine.layers.blocks import Block, Stack
from octavo.engine.layers.feed_forward import FeedForward
from octavo.engine.layers.rotary import rotary_table, stretched_length
from octavo.engine.loading.builder import LayerBuilder, activation, context_length
from octavo.engine.loading.sharding import Axis, Fused
from octavo.kernels.interface import AttentionSpec, KVCache


class ParallelBlock(Block):
    def __call__(self, x: Tensor, residual: Tensor, batch: Batch, cache: KVCache) -> Tensor:
        attended = self.attention(self.attention_norm(x, residual), batch, cache)
        fed = self.feed_forward(self.feed_forward_norm.alone(residual), batch)
        residual += attended
        return fed


class GPTNeoX:
    unneeded_weights = r"\.attention\.((masked_)?bias|rotary_emb\.inv_freq)$"

    def __init__(self, config: Any, build: LayerBuilder, max_length: int | None) -> None:
        self.num_layers = config.num_hidden_layers
        self.heads = self.kv_heads = build.own_heads(config.num_attention_heads)
        self.head_dim = config.hidden_size // config.num_attention_heads
        self.max_length = context_length(max_length, stretched_length(config))

        rotary = Rotary(rotary_table(config, self.head_dim, self.max_length).to(build.device))
        self._embed, self.head = build.vocabulary(
            "gpt_neox.embed_in",
            config.vocab_size,
            config.hidden_size,
            tied=config.tie_word_embeddings,
            head="embed_out" if "embed_out.weight" in build.weights else "lm_head",
        )
        self.decoder = Stack(
            [_block(config, build, f"gpt_neox.layers.{i}", rotary) for i in range(self.num_layers)],
            build.norm(
                "gpt_neox.final_layer_norm",
                config.hidden_size,
                config.layer_norm_eps,
                centered=True,
            ),
        )

    def forward(self, batch: Batch, caches: list[KVCache]) -> Tensor:
        return self.decoder(self._embed(batch), batch, caches)


def _block(config: Any, build: LayerBuilder, name: str, rotary: Rotary) -> Block:
    hidden, inner, bias = config.hidden_size, Axis(config.intermediate_size), config.attention_bias
    heads = Axis(config.num_attention_heads, hidden // config.num_attention_heads)
    qkv = {f"{name}.attention.query_key_value": Fused([heads] * 3, interleaved=True)}
    norm = partial(build.norm, size=hidden, eps=config.layer_norm_eps, centered=True)
    return (ParallelBlock if config.use_parallel_residual else Block)(
        norm(f"{name}.input_layernorm"),
        SelfAttention(
            build.kernels,
            build.column_parallel(qkv, hidden, bias=bias),
            build.row_parallel(f"{name}.attention.dense", heads, hidden, bias=bias),
            AttentionSpec(scale=heads.unit_size**-0.5),
            rotary,
        ),
        norm(f"{name}.post_attention_layernorm"),
        FeedForward(
            build.kernels,
            build.column_parallel({f"{name}.mlp.dense_h_to_4h": inner}, hidden, bias=True),
            build.row_parallel(f"{name}.mlp.dense_4h_to_h", inner, hidden, bias=True),
            activation(config.hidden_act),
            gated=False,
        ),
    )
