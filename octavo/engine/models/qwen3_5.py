"""Qwen3.5 and Qwen3-Next: Gated DeltaNet in most layers, and gated attention in the others."""

from copy import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from octavo.engine.errors import ConfigError
from octavo.engine.layers.attention import SelfAttention
from octavo.engine.layers.blocks import Mixer, Stack
from octavo.engine.layers.delta_net import GatedDeltaNet
from octavo.engine.layers.predictor import Predictor
from octavo.engine.layers.projection import Projection
from octavo.engine.loading.builder import LayerBuilder
from octavo.engine.loading.sharding import Axis, Fused
from octavo.engine.models.hf_config import activation
from octavo.engine.models.llama import FULL, LINEAR, Llama
from octavo.engine.models.moe import SharedExpertMixin
from octavo.kernels.interface import HeadNorm
from octavo.kernels.recurrence import Decay, StateShape

_L2_EPS = 1e-6


class Qwen35(Llama):
    naming = replace(Llama.naming, unneeded=Llama.naming.unneeded + r"|^(model\.)?mtp\.")
    has_head_norms = True
    has_recurrent_layers = True
    has_zero_centered_norms = True
    allows_partial_rotary = True

    def predictor(self, build: LayerBuilder) -> Predictor:
        """Implements `Predicting`."""
        hidden = self._config.hidden_size
        # The model's own methods build its block, but into the predictor's table of weights.
        layers = copy(self)
        layers._build = build
        return Predictor(
            embedding_norm=layers._norm("mtp.pre_fc_norm_embedding"),
            hidden_norm=layers._norm("mtp.pre_fc_norm_hidden"),
            join=build.replicated("mtp.fc", hidden, 2 * hidden),
            decoder=Stack([layers._block("mtp.layers.0", 0, FULL)], layers._norm("mtp.norm")),
        )

    def _mixer(self, block: str, layer: int, layer_type: str) -> Mixer:
        if layer_type == LINEAR:
            return self._delta_net(f"{block}.linear_attn")
        return super()._mixer(block, layer, layer_type)

    def _attention(self, name: str, layer_type: str) -> SelfAttention:
        return replace(super()._attention(name, layer_type), gate_width=self.heads * self.head_dim)

    def _qkv(self, name: str, heads: Axis, kv_heads: Axis, bias: bool) -> Projection:
        outputs: dict[str, Axis | Fused] = {
            f"{name}.q_proj": Fused([heads, heads], interleaved=True, reverse=True),  # and gates
            f"{name}.k_proj": kv_heads,
            f"{name}.v_proj": kv_heads,
        }
        return self._build.column_parallel(outputs, self._config.hidden_size, bias=bias)

    def _delta_net(self, name: str) -> GatedDeltaNet:
        """Ranks divide the key heads, and each takes its value heads along."""
        config = self._config
        build = self._build
        shape = _state_shape(config, build)
        group = shape.value_heads // shape.key_heads
        keys = Axis(config.linear_num_key_heads, shape.key_dim)
        values = Axis(keys.units, group * shape.value_dim)
        heads = Axis(keys.units, group)
        qkv = Fused([keys, keys, values])
        inputs = self._inputs(name, qkv, values, heads)
        return GatedDeltaNet(
            build.kernels,
            shape,
            inputs=build.column_parallel(inputs, config.hidden_size),
            taps=build.floats(f"{name}.conv1d.weight", (qkv.length, 1, shape.taps), qkv),
            unit_norm=_unit_norm(shape, build.device),
            decay=Decay(
                rates=build.floats(f"{name}.A_log", (heads.length,), heads, _exp),
                biases=build.floats(f"{name}.dt_bias", (heads.length,), heads),
            ),
            output_norm=build.head_norm(
                {f"{name}.norm": heads.length}, shape.value_dim, config.rms_norm_eps
            ),
            output=build.row_parallel(f"{name}.out_proj", values, config.hidden_size),
        )

    def _inputs(self, name: str, qkv: Fused, values: Axis, heads: Axis) -> dict[str, Axis | Fused]:
        return {
            f"{name}.in_proj_qkv": qkv,
            f"{name}.in_proj_z": values,
            f"{name}.in_proj_b": heads,
            f"{name}.in_proj_a": heads,
        }


class Qwen35Moe(SharedExpertMixin, Qwen35):
    def __init__(self, config: Any, build: LayerBuilder, max_length: int | None) -> None:
        config = copy(config)  # it lacks these settings of Qwen's other models with experts
        config.mlp_only_layers = None
        config.decoder_sparse_step = 1
        config.norm_topk_prob = True
        super().__init__(config, build, max_length)


class Qwen3Next(SharedExpertMixin, Qwen35):
    def _inputs(self, name: str, qkv: Fused, values: Axis, heads: Axis) -> dict[str, Axis | Fused]:
        """Stored key head by key head."""
        return {
            f"{name}.in_proj_qkvz": Fused([*qkv.parts, values], interleaved=True),
            f"{name}.in_proj_ba": Fused([heads, heads], interleaved=True),
        }


def _state_shape(config: Any, build: LayerBuilder) -> StateShape:
    key_heads = config.linear_num_key_heads
    value_heads = config.linear_num_value_heads
    if activation(config.hidden_act) != "silu":
        raise ConfigError(f"hidden_act {config.hidden_act!r} is not supported in linear attention")
    if value_heads % key_heads:
        raise ConfigError("linear_num_value_heads must be a multiple of linear_num_key_heads")
    if config.linear_conv_kernel_dim < 2:
        raise ConfigError("a linear_conv_kernel_dim below 2 is not supported")
    return StateShape(
        build.local_heads(key_heads),
        config.linear_key_head_dim,
        build.local_heads(value_heads),
        config.linear_value_head_dim,
        config.linear_conv_kernel_dim,
    )


def _unit_norm(shape: StateShape, device: torch.device) -> HeadNorm:
    """As an RMSNorm: keys get a length of 1, and queries of 1 / sqrt(key_dim)."""
    size = shape.key_dim
    weights = torch.full((2 * shape.key_heads, size), size**-0.5, dtype=torch.float32)
    weights[: shape.key_heads] *= size**-0.5
    return HeadNorm(weights.to(device), _L2_EPS / size)


def _exp(logs: Tensor) -> Tensor:
    return logs.float().exp()
