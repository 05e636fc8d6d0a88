"""Llama and its relatives: RMSNorm, rotary positions, grouped heads and a gated feed-forward."""

from typing import Any

from torch import Tensor

from octavo.engine.errors import ConfigError
from octavo.engine.layers.attention import Rotary, SelfAttention
from octavo.engine.layers.batch import Batch
from octavo.engine.layers.blocks import Block, Stack
from octavo.engine.layers.feed_forward import FeedForward
from octavo.engine.layers.norms import AddNorm
from octavo.engine.layers.projection import Projection
from octavo.engine.layers.rotary import rotary_table, stretched_length
from octavo.engine.loading.builder import LayerBuilder, activation, context_length
from octavo.engine.loading.sharding import Axis, Fused
from octavo.kernels.interface import AttentionSpec, HeadNorm, KVCache

_FULL, _SLIDING = "full_attention", "sliding_attention"


class Llama:
    """A relative changes these attributes, or overrides the method that builds one part."""

    unneeded_weights = r"rotary_emb\.inv_freq$"
    always_biases_qkv = False
    has_head_norms = False
    has_windows = False
    may_rotate_in_part = False

    def __init__(self, config: Any, build: LayerBuilder, max_length: int | None) -> None:
        self._config, self._build = config, build
        self.num_layers = config.num_hidden_layers
        self.heads = build.own_heads(config.num_attention_heads)
        self.kv_heads = build.own_heads(config.num_key_value_heads)
        self.head_dim = (
            getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        )
        self.max_length = context_length(max_length, stretched_length(config))

        kinds = self._attention_kinds()
        self._angles = {
            kind: rotary_table(config, self.head_dim, self.max_length, kind).to(build.device)
            for kind in set(kinds)
        }
        is_partial = any(table.shape[1] < self.head_dim for table in self._angles.values())
        if is_partial and not self.may_rotate_in_part:
            raise ConfigError("partial_rotary_factor is not supported for this architecture")
        self._embed, self.head = build.vocabulary(
            "model.embed_tokens",
            config.vocab_size,
            config.hidden_size,
            tied=config.tie_word_embeddings,
        )
        blocks = [self._block(f"model.layers.{i}", kind) for i, kind in enumerate(kinds)]
        self.decoder = Stack(blocks, self._norm("model.norm", config.hidden_size))

    def forward(self, batch: Batch, caches: list[KVCache]) -> Tensor:
        return self.decoder(self._embed(batch), batch, caches)

    def _attention_kinds(self) -> list[str]:
        kind = _SLIDING if self.has_windows and self._config.sliding_window else _FULL
        kinds: list[str] = getattr(self._config, "layer_types", None) or [kind] * self.num_layers
        for unknown in set(kinds) - {_FULL, _SLIDING if self.has_windows else _FULL}:
            raise ConfigError(f"layer_types has {unknown!r}, which is not supported")
        return kinds

    def _block(self, name: str, kind: str) -> Block:
        hidden = self._config.hidden_size
        return Block(
            self._norm(f"{name}.input_layernorm", hidden),
            self._attention(f"{name}.self_attn", kind),
            self._norm(f"{name}.post_attention_layernorm", hidden),
            self._feed_forward(f"{name}.mlp"),
        )

    def _norm(self, name: str, size: int) -> AddNorm:
        return self._build.norm(name, size, self._config.rms_norm_eps)

    def _attention(self, name: str, kind: str) -> SelfAttention:
        config, build = self._config, self._build
        heads = Axis(config.num_attention_heads, self.head_dim)
        kv_heads = Axis(config.num_key_value_heads, self.head_dim)
        bias = getattr(config, "attention_bias", False)
        head_norm = None
        if self.has_head_norms:
            queries, keys = (self._norm(f"{name}.{x}_norm", self.head_dim).weight for x in "qk")
            head_norm = HeadNorm.of(queries, self.heads, keys, self.kv_heads, config.rms_norm_eps)
        return SelfAttention(
            build.kernels,
            self._qkv(name, heads, kv_heads, bias or self.always_biases_qkv),
            build.row_parallel(
                f"{name}.o_proj",
                heads,
                config.hidden_size,
                bias=bias and not self.always_biases_qkv,
            ),
            self._spec(window=(config.sliding_window or 0) if kind == _SLIDING else 0),
            Rotary(self._angles[kind], head_norm),
        )

    def _qkv(self, name: str, heads: Axis, kv_heads: Axis, bias: bool) -> Projection:
        outputs = {f"{name}.q_proj": heads, f"{name}.k_proj": kv_heads, f"{name}.v_proj": kv_heads}
        return self._build.column_parallel(outputs, self._config.hidden_size, bias=bias)

    def _spec(self, window: int) -> AttentionSpec:
        return AttentionSpec(scale=self.head_dim**-0.5, window=window)

    def _feed_forward(self, name: str) -> FeedForward:
        config, build = self._config, self._build
        inner, bias = Axis(config.intermediate_size), getattr(config, "mlp_bias", False)
        return FeedForward(
            build.kernels,
            self._gate_up(name, inner, bias),
            build.row_parallel(f"{name}.down_proj", inner, config.hidden_size, bias=bias),
            activation(getattr(config, "hidden_activation", None) or config.hidden_act),
            gated=True,
        )

    def _gate_up(self, name: str, inner: Axis, bias: bool) -> Projection:
        outputs = {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}
        return self._build.column_parallel(outputs, self._config.hidden_size, bias=bias)


class Mistral(Llama):
    has_windows = True


class Qwen2(Llama):
    has_windows = always_biases_qkv = True


class Qwen3(Llama):
    has_windows = has_head_norms = True


class Phi3(Llama):
    """It stores its projections fused."""

    has_windows = may_rotate_in_part = True

    def _qkv(self, name: str, heads: Axis, kv_heads: Axis, bias: bool) -> Projection:
        outputs = {f"{name}.qkv_proj": Fused([heads, kv_heads, kv_heads])}
        return self._build.column_parallel(outputs, self._config.hidden_size)

    def _gate_up(self, name: str, inner: Axis, bias: bool) -> Projection:
        outputs = {f"{name}.gate_up_proj": Fused([inner, inner])}
        return self._build.column_parallel(outputs, self._config.hidden_size)
