"""GPT-2: LayerNorm, learned positions, and weights stored as [in, out]."""

from functools import partial
from typing import Any

from torch import Tensor

from octavo.engine.layers.attention import SelfAttention
from octavo.engine.layers.batch import Batch
from octavo.engine.layers.blocks import Block, Stack
from octavo.engine.layers.feed_forward import FeedForward
from octavo.engine.loading.builder import LayerBuilder, activation, context_length
from octavo.engine.loading.sharding import Axis, Fused
from octavo.kernels.interface import AttentionSpec, KVCache


class GPT2:
    unneeded_weights = r"\.attn\.(masked_)?bias$"  # causal masks

    def __init__(self, config: Any, build: LayerBuilder, max_length: int | None) -> None:
        self.num_layers = config.n_layer
        self.heads = self.kv_heads = build.own_heads(config.n_head)
        self.head_dim = config.n_embd // config.n_head
        self.max_length = context_length(max_length, config.n_positions)

        root = "" if "wte.weight" in build.weights else "transformer."
        self._embed, self.head = build.vocabulary(
            f"{root}wte", config.vocab_size, config.n_embd, tied=config.tie_word_embeddings
        )
        self._embed_position = build.embedding(f"{root}wpe", config.n_positions, config.n_embd)
        self.decoder = Stack(
            [_block(config, build, f"{root}h.{i}", i) for i in range(self.num_layers)],
            build.norm(f"{root}ln_f", config.n_embd, config.layer_norm_epsilon, centered=True),
        )

    def forward(self, batch: Batch, caches: list[KVCache]) -> Tensor:
        x = self._embed(batch) + self._embed_position(batch.positions)
        return self.decoder(x, batch, caches)


def _block(config: Any, build: LayerBuilder, name: str, index: int) -> Block:
    hidden, inner = config.n_embd, Axis(config.n_inner or 4 * config.n_embd)
    heads = Axis(config.n_head, hidden // config.n_head)
    scale = heads.unit_size**-0.5 if config.scale_attn_weights else 1.0
    if config.scale_attn_by_inverse_layer_idx:
        scale /= index + 1
    column_parallel = partial(build.column_parallel, bias=True, transposed=True)
    row_parallel = partial(build.row_parallel, bias=True, transposed=True)
    norm = partial(build.norm, size=hidden, eps=config.layer_norm_epsilon, centered=True)
    return Block(
        norm(f"{name}.ln_1"),
        SelfAttention(
            build.kernels,
            column_parallel({f"{name}.attn.c_attn": Fused([heads] * 3)}, hidden),
            row_parallel(f"{name}.attn.c_proj", heads, hidden),
            AttentionSpec(scale),
        ),
        norm(f"{name}.ln_2"),
        FeedForward(
            build.kernels,
            column_parallel({f"{name}.mlp.c_fc": inner}, hidden),
            row_parallel(f"{name}.mlp.c_proj", inner, hidden),
            activation(config.activation_function),
            gated=False,
        ),
    )
