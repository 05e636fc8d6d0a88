"""Llama's relatives with experts. All are declared by the names that Qwen gives them."""

from dataclasses import replace
from functools import partial
from typing import Any

from octavo.engine.errors import ConfigError
from octavo.engine.layers.attention import SelfAttention, WideNorms
from octavo.engine.layers.batch import Sublayer
from octavo.engine.layers.experts import Experts, SharedExpert
from octavo.engine.loading.builder import LayerBuilder
from octavo.engine.loading.sharding import Axis
from octavo.engine.models.hf_config import activation
from octavo.engine.models.llama import Llama, Mistral, Qwen2, Qwen3
from octavo.kernels.interface import RoutingSpec


def routing(setting: str, top_k: int, count: int, renormalize: bool) -> RoutingSpec:
    if not 1 <= top_k <= count:
        raise ConfigError(f"{setting} is {top_k}, but there are {count} experts")
    return RoutingSpec(top_k, renormalize, range(count))


def gated_experts(
    build: LayerBuilder, name: str, spec: RoutingSpec, width: int, hidden: int, kind: str
) -> Experts:
    inner = {"gate_proj": Axis(width), "up_proj": Axis(width)}
    activate = partial(build.kernels.activate, activation=activation(kind), gated=True)
    return build.experts(name, len(spec.local_experts), inner, hidden, spec, activate)


def build_experts(
    build: LayerBuilder, name: str, config: Any, count: int, width: int, *, renormalize: bool
) -> Experts:
    spec = routing("num_experts_per_tok", config.num_experts_per_tok, count, renormalize)
    return gated_experts(build, name, spec, width, config.hidden_size, config.hidden_act)


class Mixtral(Mistral):
    naming = replace(
        Llama.naming,
        renames=(
            (r"\.block_sparse_moe\.", ".mlp."),
            (r"\.w1\.", ".gate_proj."),
            (r"\.w3\.", ".up_proj."),
            (r"\.w2\.", ".down_proj."),
        ),
    )

    def _feed_forward(self, name: str, layer: int) -> Sublayer:
        config = self._config
        count = config.num_local_experts
        width = config.intermediate_size
        return build_experts(self._build, name, config, count, width, renormalize=True)


class Qwen3Moe(Qwen3):
    def _feed_forward(self, name: str, layer: int) -> Sublayer:
        if _is_dense(self._config, layer):
            return super()._feed_forward(name, layer)
        return _qwen_experts(self._build, name, self._config)


class SharedExpertMixin(Llama):
    """Qwen's routed experts, beside one that every token passes."""

    def _feed_forward(self, name: str, layer: int) -> Sublayer:
        config = self._config
        if _is_dense(config, layer):
            return super()._feed_forward(name, layer)
        dense = self._gated(f"{name}.shared_expert", config.shared_expert_intermediate_size)
        unsummed = replace(dense.down, summed_over=None)  # the ranks add it with the other experts
        shared = SharedExpert(
            replace(dense, down=unsummed),
            self._build.replicated(f"{name}.shared_expert_gate", 1, config.hidden_size),
        )
        return replace(_qwen_experts(self._build, name, config), shared=shared)


class Qwen2Moe(SharedExpertMixin, Qwen2):
    def _biases(self) -> tuple[bool, bool]:
        return self._config.qkv_bias, False


class Olmoe(Llama):
    def _attention(self, name: str, layer_type: str) -> SelfAttention:
        config = self._config
        heads = Axis(config.num_attention_heads, self.head_dim)
        kv_heads = Axis(config.num_key_value_heads, self.head_dim)
        norms = WideNorms(
            self._build.wide_norm(f"{name}.q_norm", heads, config.rms_norm_eps),
            self._build.wide_norm(f"{name}.k_norm", kv_heads, config.rms_norm_eps),
            config.clip_qkv,
        )
        return replace(super()._attention(name, layer_type), wide_norms=norms)

    def _feed_forward(self, name: str, layer: int) -> Sublayer:
        config = self._config
        width = config.intermediate_size
        count = config.num_experts
        renormalize = config.norm_topk_prob
        return build_experts(self._build, name, config, count, width, renormalize=renormalize)


def _is_dense(config: Any, layer: int) -> bool:
    is_skipped = layer in (config.mlp_only_layers or ()) or config.num_experts == 0
    return is_skipped or (layer + 1) % config.decoder_sparse_step != 0


def _qwen_experts(build: LayerBuilder, name: str, config: Any) -> Experts:
    count = config.num_experts
    width = config.moe_intermediate_size
    return build_experts(build, name, config, count, width, renormalize=config.norm_topk_prob)
