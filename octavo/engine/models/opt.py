"""OPT: LayerNorm and learned positions. OPT-350M normalises last, and has narrow embeddings."""

from functools import partial
from typing import Any

from torch import Tensor

from octavo.engine.errors import ConfigError
from octavo.engine.layers.attention import SelfAttention
from octavo.engine.layers.batch import Batch
from octavo.engine.layers.blocks import Block, Stack
from octavo.engine.layers.embedding import Layer
from octavo.engine.layers.feed_forward import FeedForward
from octavo.engine.loading.builder import LayerBuilder, activation, context_length
from octavo.engine.loading.sharding import Axis
from octavo.kernels.interface import AttentionSpec, KVCache

_FIRST_POSITION = 2


class OPT:
    unneeded_weights = r"decoder\.version$"

    def __init__(self, config: Any, build: LayerBuilder, max_length: int | None) -> None:
        if config._remove_final_layer_norm or not config.layer_norm_elementwise_affine:
            raise ConfigError(
                "_remove_final_layer_norm and layer_norm_elementwise_affine=false are unsupported"
            )
        hidden, narrow = config.hidden_size, config.word_embed_proj_dim
        self.num_layers = config.num_hidden_layers
        self.heads = self.kv_heads = build.own_heads(config.num_attention_heads)
        self.head_dim = hidden // config.num_attention_heads
        self.max_length = context_length(max_length, config.max_position_embeddings)

        root = "decoder" if "decoder.embed_tokens.weight" in build.weights else "model.decoder"
        self._embed, self.head = build.vocabulary(
            f"{root}.embed_tokens", config.vocab_size, narrow, tied=config.tie_word_embeddings
        )
        positions = _FIRST_POSITION + config.max_position_embeddings
        self._embed_position = build.embedding(
            f"{root}.embed_positions", positions, hidden, slice(_FIRST_POSITION, None)
        )
        self._widen: Layer = lambda x: x
        self._narrow = self._widen
        if narrow != hidden:
            self._widen = build.whole(f"{root}.project_in", hidden, narrow)
            self._narrow = build.whole(f"{root}.project_out", narrow, hidden)
        blocks = [_block(config, build, f"{root}.layers.{i}") for i in range(self.num_layers)]
        self.decoder = (
            Stack(blocks, build.norm(f"{root}.final_layer_norm", hidden, 1e-5, centered=True))
            if config.do_layer_norm_before
            else partial(_normalising_last, blocks)
        )

    def forward(self, batch: Batch, caches: list[KVCache]) -> Tensor:
        x = self._widen(self._embed(batch)) + self._embed_position(batch.positions)
        return self._narrow(self.decoder(x, batch, caches))


def _normalising_last(
    blocks: list[Block], x: Tensor, batch: Batch, caches: list[KVCache]
) -> Tensor:
    for block, cache in zip(blocks, caches, strict=True):
        x = block.attention_norm(block.attention(x, batch, cache), x.float())
        x = block.feed_forward_norm(block.feed_forward(x, batch), x.float())
    return x


def _block(config: Any, build: LayerBuilder, name: str) -> Block:
    hidden, inner = config.hidden_size, Axis(config.ffn_dim)
    heads = Axis(config.num_attention_heads, hidden // config.num_attention_heads)
    column_parallel = partial(build.column_parallel, bias=config.enable_bias)
    row_parallel = partial(build.row_parallel, bias=config.enable_bias)
    norm = partial(build.norm, size=hidden, eps=1e-5, centered=True)
    return Block(
        norm(f"{name}.self_attn_layer_norm"),
        SelfAttention(
            build.kernels,
            column_parallel({f"{name}.self_attn.{part}_proj": heads for part in "qkv"}, hidden),
            row_parallel(f"{name}.self_attn.out_proj", heads, hidden),
            AttentionSpec(scale=heads.unit_size**-0.5),
        ),
        norm(f"{name}.final_layer_norm"),
        FeedForward(
            build.kernels,
            column_parallel({f"{name}.fc1": inner}, hidden),
            row_parallel(f"{name}.fc2", inner, hidden),
            activation(config.activation_function),
            gated=False,
        ),
    )
