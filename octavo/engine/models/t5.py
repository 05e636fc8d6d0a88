"""T5 and Flan-T5: an encoder, a decoder that attends to it, and a learned bias by distance."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from octavo.engine.layers.attention import CrossAttention, SelfAttention
from octavo.engine.layers.batch import Batch, LayerCache
from octavo.engine.layers.blocks import Block, Stack
from octavo.engine.layers.distances import distance_buckets
from octavo.engine.layers.embedding import TokenEmbedding
from octavo.engine.layers.feed_forward import FeedForward
from octavo.engine.loading.builder import LayerBuilder
from octavo.engine.loading.names import HEAD, Naming
from octavo.engine.loading.sharding import Axis
from octavo.engine.models.hf_config import activation
from octavo.kernels.interface import AttentionSpec

_TRAINED_LENGTH = 512


class T5:
    naming = Naming(
        "",
        "shared.weight",
        unneeded=r"EncDecAttention\.relative_attention_bias",  # stored, but never used
        tied=("encoder.embed_tokens.weight", "decoder.embed_tokens.weight", HEAD),
    )

    def __init__(self, config: Any, build: LayerBuilder, max_length: int | None) -> None:
        self.heads = build.local_heads(config.num_heads)
        self.kv_heads = self.heads
        self.head_dim = config.d_kv
        # Positions are relative, so any length the user asks for will run.
        self.max_length = max_length or getattr(config, "n_positions", _TRAINED_LENGTH)

        shared, self.head = build.vocabulary("shared", config.vocab_size, config.d_model, tied=True)
        self._embed_input = _own_embedding(config, build, "encoder") or shared
        self._embed = _own_embedding(config, build, "decoder") or shared
        self._encoder = _stack(config, build, "encoder", config.num_layers)
        self.decoder = _stack(config, build, "decoder", config.num_decoder_layers)
        # Only a tied head scales its input. Recent transformers marks every T5 as tied, and keeps
        # the checkpoint's own setting in `scale_decoder_outputs`.
        is_scaled = getattr(config, "scale_decoder_outputs", config.tie_word_embeddings)
        self._output_scale = config.d_model**-0.5 if is_scaled else 1.0

    def encode(self, batch: Batch, caches: list[LayerCache]) -> None:
        # An encoder layer's KV is not needed after that layer. So all of them use, as scratch, the
        # slots that the first decoder layer's cross-attention KV then overwrites.
        scratch = caches[:1] * len(self._encoder.blocks)
        x = self._embed_input(batch)
        encoded = self._encoder(x, batch, scratch)
        for block, cache in zip(self.decoder.blocks, caches, strict=True):
            assert block.cross is not None
            _, cross_attention = block.cross
            cross_attention.store(encoded, batch, cache)

    def forward(self, batch: Batch, caches: list[LayerCache]) -> Tensor:
        x = self._embed(batch)
        return self.decoder(x, batch, caches) * self._output_scale


def _own_embedding(config: Any, build: LayerBuilder, side: str) -> TokenEmbedding | None:
    """Fine-tuning may have parted it from the shared one."""
    name = f"{side}.embed_tokens"
    if f"{name}.weight" not in build.table.headers:
        return None
    return build.token_embedding(name, config.vocab_size, config.d_model)


def _stack(config: Any, build: LayerBuilder, side: str, num_layers: int) -> Stack:
    causal = side == "decoder"
    bias = build.distance_bias(  # the first layer's serves them all
        f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias",
        config.relative_attention_num_buckets,
        config.num_heads,
        distance_buckets(
            config.relative_attention_num_buckets, config.relative_attention_max_distance, causal
        ),
    )
    spec = AttentionSpec(scale=1.0, causal=causal, distance_bias=bias)
    blocks = [_block(config, build, f"{side}.block.{i}.layer", spec) for i in range(num_layers)]
    eps = config.layer_norm_epsilon
    return Stack(blocks, build.rms_norm(f"{side}.final_layer_norm", config.d_model, eps))


def _block(config: Any, build: LayerBuilder, name: str, spec: AttentionSpec) -> Block:
    """Sublayers are stored by number, and only a decoder has cross-attention as its second."""
    norm = partial(build.rms_norm, size=config.d_model, eps=config.layer_norm_epsilon)
    attention = _self_attention(config, build, f"{name}.0.SelfAttention", spec)
    cross = None
    last = f"{name}.1"
    if spec.causal:
        cross_attention = _cross_attention(config, build, f"{name}.1.EncDecAttention")
        cross = (norm(f"{name}.1.layer_norm"), cross_attention)
        last = f"{name}.2"
    feed_forward = _feed_forward(config, build, f"{last}.DenseReluDense")
    return Block(
        attention_norm=norm(f"{name}.0.layer_norm"),
        attention=attention,
        cross=cross,
        feed_forward_norm=norm(f"{last}.layer_norm"),
        feed_forward=feed_forward,
    )


def _self_attention(
    config: Any, build: LayerBuilder, name: str, spec: AttentionSpec
) -> SelfAttention:
    hidden = config.d_model
    heads = Axis(config.num_heads, config.d_kv)
    return SelfAttention(
        build.kernels,
        qkv=build.column_parallel({f"{name}.{part}": heads for part in "qkv"}, hidden),
        output=build.row_parallel(f"{name}.o", heads, hidden),
        spec=spec,
    )


def _cross_attention(config: Any, build: LayerBuilder, name: str) -> CrossAttention:
    hidden = config.d_model
    heads = Axis(config.num_heads, config.d_kv)
    return CrossAttention(
        build.kernels,
        query=build.column_parallel({f"{name}.q": heads}, hidden),
        key_value=build.column_parallel({f"{name}.k": heads, f"{name}.v": heads}, hidden),
        output=build.row_parallel(f"{name}.o", heads, hidden),
        spec=AttentionSpec(scale=1.0, causal=False),
    )


def _feed_forward(config: Any, build: LayerBuilder, name: str) -> FeedForward:
    hidden = config.d_model
    inner = Axis(config.d_ff)
    parts = ("wi_0", "wi_1") if config.is_gated_act else ("wi",)
    widen = build.dtype == torch.float16  # Flan-T5's outputs reach 145,000, and would overflow
    build_down = build.with_dtype(torch.float32) if widen else build
    return FeedForward(
        build.kernels,
        up=build.column_parallel({f"{name}.{part}": inner for part in parts}, hidden),
        down=build_down.row_parallel(f"{name}.wo", inner, hidden),
        activation=activation(config.dense_act_fn),
        gated=config.is_gated_act,
        widen=widen,
    )
