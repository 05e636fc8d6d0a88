"""GPT-2: LayerNorm, learned positions, and weights stored as [in, out]."""

from functools import partial
from typing import Any

from torch import Tensor

from octavo.engine.layers.attention import SelfAttention
from octavo.engine.layers.batch import Batch, LayerCache
from octavo.engine.layers.blocks import Block, Stack
from octavo.engine.layers.feed_forward import FeedForward
from octavo.engine.loading.builder import LayerBuilder
from octavo.engine.loading.names import Naming
from octavo.engine.loading.sharding import Axis, Fused
from octavo.engine.models.hf_config import activation, context_length
from octavo.kernels.interface import AttentionSpec


class GPT2:
    naming = Naming(
        "transformer.",
        "transformer.wte.weight",
        unneeded=r"\.attn\.(masked_)?bias$",  # causal masks
        transposed=r"\.c_(attn|fc|proj)\.",
    )

    def __init__(self, config: Any, build: LayerBuilder, max_length: int | None) -> None:
        hidden = config.n_embd
        self.heads = build.local_heads(config.n_head)
        self.kv_heads = self.heads
        self.head_dim = hidden // config.n_head
        self.max_length = context_length(max_length, config.n_positions)

        self._embed, self.head = build.vocabulary(
            "transformer.wte", config.vocab_size, hidden, tied=config.tie_word_embeddings
        )
        self._embed_position = build.embedding("transformer.wpe", config.n_positions, hidden)
        blocks = [_block(config, build, f"transformer.h.{i}", i) for i in range(config.n_layer)]
        final_norm = build.layer_norm("transformer.ln_f", hidden, config.layer_norm_epsilon)
        self.decoder = Stack(blocks, final_norm)

    def forward(self, batch: Batch, caches: list[LayerCache]) -> Tensor:
        x = self._embed(batch) + self._embed_position(batch.positions)
        return self.decoder(x, batch, caches)


def _block(config: Any, build: LayerBuilder, name: str, index: int) -> Block:
    hidden = config.n_embd
    head_dim = hidden // config.n_head
    heads = Axis(config.n_head, head_dim)
    inner = Axis(config.n_inner or 4 * hidden)
    scale = head_dim**-0.5 if config.scale_attn_weights else 1.0
    if config.scale_attn_by_inverse_layer_idx:
        scale /= index + 1

    column_parallel = partial(build.column_parallel, bias=True, transposed=True)
    row_parallel = partial(build.row_parallel, bias=True, transposed=True)
    return Block(
        attention_norm=build.layer_norm(f"{name}.ln_1", hidden, config.layer_norm_epsilon),
        attention=SelfAttention(
            build.kernels,
            qkv=column_parallel({f"{name}.attn.c_attn": Fused([heads] * 3)}, hidden),
            output=row_parallel(f"{name}.attn.c_proj", heads, hidden),
            spec=AttentionSpec(scale),
        ),
        feed_forward_norm=build.layer_norm(f"{name}.ln_2", hidden, config.layer_norm_epsilon),
        feed_forward=FeedForward(
            build.kernels,
            up=column_parallel({f"{name}.mlp.c_fc": inner}, hidden),
            down=row_parallel(f"{name}.mlp.c_proj", inner, hidden),
            activation=activation(config.activation_function),
            gated=False,
        ),
    )
