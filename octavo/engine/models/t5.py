"""T5 and Flan-T5: an encoder, a decoder that attends to it, and a learned bias by distance."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from octavo.engine.layers.attention import CrossAttention, SelfAttention
from octavo.engine.layers.batch import Batch
from octavo.engine.layers.blocks import Block, Stack
from octavo.engine.layers.feed_forward import FeedForward
from octavo.engine.loading.builder import LayerBuilder, activation
from octavo.engine.loading.sharding import Axis
from octavo.kernels.interface import AttentionSpec, KVCache

_TRAINED_LENGTH = 512


class T5:
    # Copies of the shared embedding, and a cross-attention bias that T5 never used.
    unneeded_weights = r"embed_tokens\.weight$|EncDecAttention\.relative_attention_bias"

    def __init__(self, config: Any, build: LayerBuilder, max_length: int | None) -> None:
        self.num_layers = config.num_decoder_layers
        self.heads = self.kv_heads = build.own_heads(config.num_heads)
        self.head_dim = config.d_kv
        # Positions are relative, so any length the user asks for will run.
        self.max_length = max_length or getattr(config, "n_positions", _TRAINED_LENGTH)

        self._embed, self.head = build.vocabulary(
            "shared", config.vocab_size, config.d_model, tied=True
        )
        self._encoder = _stack(config, build, "encoder", config.num_layers)
        self.decoder = _stack(config, build, "decoder", self.num_layers)
        # Recent transformers always says "tied", and keeps the truth under this other name.
        scaled = getattr(config, "scale_decoder_outputs", config.tie_word_embeddings)
        self._output_scale = config.d_model**-0.5 if scaled else 1.0

    def encode(self, batch: Batch, caches: list[KVCache]) -> None:
        # The encoder's own KV lives for one layer, so it borrows the slots it is about to fill.
        scratch = caches[:1] * len(self._encoder.blocks)
        encoded = self._encoder(self._embed(batch), batch, scratch)
        for block, cache in zip(self.decoder.blocks, caches, strict=True):
            assert block.cross is not None
            block.cross[1].store(encoded, batch, cache)

    def forward(self, batch: Batch, caches: list[KVCache]) -> Tensor:
        return self.decoder(self._embed(batch), batch, caches) * self._output_scale


def _stack(config: Any, build: LayerBuilder, side: str, num_layers: int) -> Stack:
    causal = side == "decoder"
    by_bucket = build.per_head(
        f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias",
        config.relative_attention_num_buckets,
        config.num_heads,
    )
    bias = by_bucket[_distance_buckets(config, causal).to(build.device)].T.float().contiguous()
    spec = AttentionSpec(scale=1.0, causal=causal, distance_bias=bias)
    return Stack(
        [_block(config, build, f"{side}.block.{i}.layer", spec) for i in range(num_layers)],
        build.norm(f"{side}.final_layer_norm", config.d_model, config.layer_norm_epsilon),
    )


def _block(config: Any, build: LayerBuilder, name: str, spec: AttentionSpec) -> Block:
    hidden, heads = config.d_model, Axis(config.num_heads, config.d_kv)
    norm = partial(build.norm, size=hidden, eps=config.layer_norm_epsilon)
    own, other = f"{name}.0.SelfAttention", f"{name}.1.EncDecAttention"
    attention = SelfAttention(
        build.kernels,
        build.column_parallel({f"{own}.{part}": heads for part in "qkv"}, hidden),
        build.row_parallel(f"{own}.o", heads, hidden),
        spec,
    )
    cross = None
    if spec.causal:
        cross_attention = CrossAttention(
            build.kernels,
            build.column_parallel({f"{other}.q": heads}, hidden),
            build.column_parallel({f"{other}.{part}": heads for part in "kv"}, hidden),
            build.row_parallel(f"{other}.o", heads, hidden),
            AttentionSpec(scale=1.0, causal=False),
        )
        cross = norm(f"{name}.1.layer_norm"), cross_attention
    last = f"{name}.{2 if cross else 1}"
    feed_forward = _feed_forward(config, build, f"{last}.DenseReluDense")
    return Block(
        norm(f"{name}.0.layer_norm"), attention, norm(f"{last}.layer_norm"), feed_forward, cross
    )


def _feed_forward(config: Any, build: LayerBuilder, name: str) -> FeedForward:
    parts = ("wi_0", "wi_1") if config.is_gated_act else ("wi",)
    widen = build.dtype == torch.float16  # Flan-T5's outputs reach 145,000
    build_down = replace(build, dtype=torch.float32) if widen else build
    return FeedForward(
        build.kernels,
        build.column_parallel(
            {f"{name}.{part}": Axis(config.d_ff) for part in parts}, config.d_model
        ),
        build_down.row_parallel(f"{name}.wo", Axis(config.d_ff), config.d_model),
        activation(config.dense_act_fn),
        config.is_gated_act,
        widen,
    )


def _distance_buckets(config: Any, causal: bool) -> Tensor:
    """The bucket of each key-minus-query distance in [-reach, reach]: exact when near, then log."""
    reach, count = config.relative_attention_max_distance, config.relative_attention_num_buckets
    signed = torch.arange(-reach, reach + 1)
    if causal:
        distance, first = (-signed).clamp(min=0), torch.zeros_like(signed)
    else:
        count //= 2
        distance, first = signed.abs(), (signed > 0) * count
    exact = count // 2
    spread = torch.log(distance.clamp(min=1).float() / exact) / math.log(reach / exact)
    far = (exact + (spread * (count - exact)).long()).clamp(max=count - 1)
    return first + torch.where(distance < exact, distance, far)
