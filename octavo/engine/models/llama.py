"""Llama and its relatives: RMSNorm, rotary positions, grouped heads and a gated feed-forward."""

from dataclasses import replace
from functools import cached_property
from typing import Any

from torch import Tensor

from octavo.engine.errors import ConfigError
from octavo.engine.layers.attention import Rotary, SelfAttention
from octavo.engine.layers.batch import Batch, LayerCache, Sublayer
from octavo.engine.layers.blocks import Block, Mixer, Stack
from octavo.engine.layers.feed_forward import FeedForward
from octavo.engine.layers.norms import AddNorm
from octavo.engine.layers.projection import Projection
from octavo.engine.layers.rotary import max_positions, query_scales, rotary_table
from octavo.engine.loading.builder import LayerBuilder
from octavo.engine.loading.names import Naming
from octavo.engine.loading.sharding import Axis, Fused
from octavo.engine.models.hf_config import activation, context_length
from octavo.kernels.interface import AttentionSpec, HeadNorm

FULL = "full_attention"
SLIDING = "sliding_attention"
LINEAR = "linear_attention"


class Llama:
    """A relative changes these attributes, or overrides the method that builds one part."""

    naming = Naming("model.", "model.embed_tokens.weight", unneeded=r"rotary_emb\.inv_freq$")
    has_head_norms = False
    has_windows = False
    has_recurrent_layers = False
    has_zero_centered_norms = False
    allows_partial_rotary = False

    def __init__(self, config: Any, build: LayerBuilder, max_length: int | None) -> None:
        self._config = config
        self._build = build
        hidden = config.hidden_size
        self.heads = build.local_heads(config.num_attention_heads)
        self.kv_heads = build.local_heads(config.num_key_value_heads)
        self.head_dim = getattr(config, "head_dim", None) or hidden // config.num_attention_heads
        self.max_length = context_length(max_length, max_positions(config))

        layer_types = self._layer_types()
        self._cos_sin = {kind: self._rotary_table(kind) for kind in set(layer_types) - {LINEAR}}
        self.embed, self.head = build.vocabulary(
            "model.embed_tokens", config.vocab_size, hidden, tied=config.tie_word_embeddings
        )
        blocks = [self._block(f"model.layers.{i}", i, kind) for i, kind in enumerate(layer_types)]
        self.decoder = Stack(blocks, final_norm=self._norm("model.norm"))

    def forward(self, batch: Batch, caches: list[LayerCache]) -> Tensor:
        x = self.embed(batch)
        return self.decoder(x, batch, caches)

    def _layer_types(self) -> list[str]:
        layer_types: list[str] | None = getattr(self._config, "layer_types", None)
        if not layer_types:
            is_sliding = self.has_windows and self._config.sliding_window
            return [SLIDING if is_sliding else FULL] * self._config.num_hidden_layers
        supported = {FULL: True, SLIDING: self.has_windows, LINEAR: self.has_recurrent_layers}
        if set(layer_types) == {LINEAR}:
            raise ConfigError(f"layer_types has only {LINEAR!r}, which is not supported")
        for layer_type in layer_types:
            if not supported.get(layer_type):
                raise ConfigError(f"layer_types has {layer_type!r}, which is not supported")
        return layer_types

    def _rotary_table(self, layer_type: str) -> Tensor:
        cos_sin = rotary_table(self._config, self.head_dim, self.max_length, layer_type)
        if cos_sin.shape[1] < self.head_dim and not self.allows_partial_rotary:
            raise ConfigError("partial_rotary_factor is not supported for this architecture")
        return cos_sin.to(self._build.device)

    def _block(self, name: str, layer: int, layer_type: str) -> Block:
        return Block(
            attention_norm=self._norm(f"{name}.input_layernorm"),
            attention=self._mixer(name, layer, layer_type),
            feed_forward_norm=self._norm(f"{name}.post_attention_layernorm"),
            feed_forward=self._feed_forward(f"{name}.mlp", layer),
        )

    def _norm(self, name: str) -> AddNorm:
        config = self._config
        zero_centered = self.has_zero_centered_norms
        return self._build.rms_norm(
            name, config.hidden_size, config.rms_norm_eps, zero_centered=zero_centered
        )

    def _mixer(self, block: str, layer: int, layer_type: str) -> Mixer:
        return self._attention(f"{block}.self_attn", layer_type)

    def _attention(self, name: str, layer_type: str) -> SelfAttention:
        config = self._config
        build = self._build
        heads = Axis(config.num_attention_heads, self.head_dim)
        kv_heads = Axis(config.num_key_value_heads, self.head_dim)
        qkv_bias, out_bias = self._biases()
        window = config.sliding_window if layer_type == SLIDING else None
        head_norm = self._head_norm(name) if self.has_head_norms else None
        return SelfAttention(
            build.kernels,
            qkv=self._qkv(name, heads, kv_heads, qkv_bias),
            output=build.row_parallel(f"{name}.o_proj", heads, config.hidden_size, bias=out_bias),
            spec=self._spec(window or 0),
            rotary=Rotary(self._cos_sin[layer_type], head_norm),
        )

    def _biases(self) -> tuple[bool, bool]:
        """Whether attention's first projections have them, and whether its last has."""
        bias = getattr(self._config, "attention_bias", False)
        return bias, bias

    def _head_norm(self, name: str) -> HeadNorm:
        config = self._config
        heads = {
            f"{name}.q_norm": config.num_attention_heads,
            f"{name}.k_norm": config.num_key_value_heads,
        }
        return self._build.head_norm(
            heads, self.head_dim, config.rms_norm_eps, zero_centered=self.has_zero_centered_norms
        )

    def _qkv(self, name: str, heads: Axis, kv_heads: Axis, bias: bool) -> Projection:
        outputs = {f"{name}.q_proj": heads, f"{name}.k_proj": kv_heads, f"{name}.v_proj": kv_heads}
        return self._build.column_parallel(outputs, self._config.hidden_size, bias=bias)

    def _spec(self, window: int) -> AttentionSpec:
        return AttentionSpec(scale=self.head_dim**-0.5, window=window)

    def _feed_forward(self, name: str, layer: int) -> Sublayer:
        return self._gated(name, self._config.intermediate_size)

    def _gated(self, name: str, width: int) -> FeedForward:
        config = self._config
        build = self._build
        inner = Axis(width)
        bias = getattr(config, "mlp_bias", False)
        return FeedForward(
            build.kernels,
            up=self._gate_up(name, inner, bias),
            down=build.row_parallel(f"{name}.down_proj", inner, config.hidden_size, bias=bias),
            activation=activation(getattr(config, "hidden_activation", None) or config.hidden_act),
            gated=True,
        )

    def _gate_up(self, name: str, inner: Axis, bias: bool) -> Projection:
        outputs = {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}
        return self._build.column_parallel(outputs, self._config.hidden_size, bias=bias)


class Mistral(Llama):
    has_windows = True


class Ministral3(Mistral):
    def _attention(self, name: str, layer_type: str) -> SelfAttention:
        rotary = Rotary(self._cos_sin[layer_type], query_scales=self._query_scales)
        return replace(super()._attention(name, layer_type), rotary=rotary)

    @cached_property
    def _query_scales(self) -> Tensor:
        return query_scales(self._config, self.max_length).to(self._build.device)


class Qwen2(Llama):
    has_windows = True

    def _biases(self) -> tuple[bool, bool]:
        return True, False


class Qwen3(Llama):
    has_windows = True
    has_head_norms = True


class Phi3(Llama):
    """It stores its projections fused."""

    has_windows = True
    allows_partial_rotary = True

    def _qkv(self, name: str, heads: Axis, kv_heads: Axis, bias: bool) -> Projection:
        outputs = {f"{name}.qkv_proj": Fused([heads, kv_heads, kv_heads])}
        return self._build.column_parallel(outputs, self._config.hidden_size)

    def _gate_up(self, name: str, inner: Axis, bias: bool) -> Projection:
        outputs = {f"{name}.gate_up_proj": Fused([inner, inner])}
        return self._build.column_parallel(outputs, self._config.hidden_size)
