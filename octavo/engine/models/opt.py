"""OPT: LayerNorm and learned positions. OPT-350M is post-norm, and has narrow embeddings."""

from functools import partial
from typing import Any

from torch import Tensor

from octavo.engine.errors import ConfigError
from octavo.engine.layers.attention import SelfAttention
from octavo.engine.layers.batch import Batch, Layer, LayerCache
from octavo.engine.layers.blocks import Block, PostNormStack, Stack
from octavo.engine.layers.feed_forward import FeedForward
from octavo.engine.loading.builder import LayerBuilder
from octavo.engine.loading.names import Naming
from octavo.engine.loading.sharding import Axis
from octavo.engine.models.hf_config import activation, context_length
from octavo.kernels.interface import AttentionSpec

_POSITION_OFFSET = 2  # the first rows of the position table are unused
_NORM_EPS = 1e-5


class OPT:
    naming = Naming("model.", "model.decoder.embed_tokens.weight", unneeded=r"decoder\.version$")

    def __init__(self, config: Any, build: LayerBuilder, max_length: int | None) -> None:
        if config._remove_final_layer_norm or not config.layer_norm_elementwise_affine:
            raise ConfigError(
                "_remove_final_layer_norm and layer_norm_elementwise_affine=false are unsupported"
            )
        hidden = config.hidden_size
        embed_dim = config.word_embed_proj_dim
        self.heads = build.local_heads(config.num_attention_heads)
        self.kv_heads = self.heads
        self.head_dim = hidden // config.num_attention_heads
        self.max_length = context_length(max_length, config.max_position_embeddings)

        root = "model.decoder"
        self._embed, self.head = build.vocabulary(
            f"{root}.embed_tokens", config.vocab_size, embed_dim, tied=config.tie_word_embeddings
        )
        num_positions = _POSITION_OFFSET + config.max_position_embeddings
        self._embed_position = build.embedding(
            f"{root}.embed_positions", num_positions, hidden, rows=slice(_POSITION_OFFSET, None)
        )
        self._project_in: Layer = _identity
        self._project_out: Layer = _identity
        if embed_dim != hidden:
            self._project_in = build.replicated(f"{root}.project_in", hidden, embed_dim)
            self._project_out = build.replicated(f"{root}.project_out", embed_dim, hidden)

        layers = range(config.num_hidden_layers)
        blocks = [_block(config, build, f"{root}.layers.{i}") for i in layers]
        self.decoder: Stack | PostNormStack
        if config.do_layer_norm_before:
            final_norm = build.layer_norm(f"{root}.final_layer_norm", hidden, _NORM_EPS)
            self.decoder = Stack(blocks, final_norm)
        else:
            self.decoder = PostNormStack(blocks)

    def forward(self, batch: Batch, caches: list[LayerCache]) -> Tensor:
        x = self._project_in(self._embed(batch))
        x = x + self._embed_position(batch.positions)
        x = self.decoder(x, batch, caches)
        return self._project_out(x)


def _block(config: Any, build: LayerBuilder, name: str) -> Block:
    hidden = config.hidden_size
    head_dim = hidden // config.num_attention_heads
    heads = Axis(config.num_attention_heads, head_dim)
    inner = Axis(config.ffn_dim)
    qkv = {f"{name}.self_attn.{part}_proj": heads for part in "qkv"}

    column_parallel = partial(build.column_parallel, bias=config.enable_bias)
    row_parallel = partial(build.row_parallel, bias=config.enable_bias)
    return Block(
        attention_norm=build.layer_norm(f"{name}.self_attn_layer_norm", hidden, _NORM_EPS),
        attention=SelfAttention(
            build.kernels,
            qkv=column_parallel(qkv, hidden),
            output=row_parallel(f"{name}.self_attn.out_proj", heads, hidden),
            spec=AttentionSpec(scale=head_dim**-0.5),
        ),
        feed_forward_norm=build.layer_norm(f"{name}.final_layer_norm", hidden, _NORM_EPS),
        feed_forward=FeedForward(
            build.kernels,
            up=column_parallel({f"{name}.fc1": inner}, hidden),
            down=row_parallel(f"{name}.fc2", inner, hidden),
            activation=activation(config.activation_function),
            gated=False,
        ),
    )


def _identity(x: Tensor) -> Tensor:
    return x
