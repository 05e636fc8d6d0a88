"""Gemma 4: heads that differ by layer, KV that layers share, per-layer inputs and experts."""

import math
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from octavo.engine.errors import ConfigError
from octavo.engine.layers.attention import BorrowingAttention, Rotary, SelfAttention
from octavo.engine.layers.batch import Batch, LayerCache, Sublayer
from octavo.engine.layers.blocks import Block, Mixer
from octavo.engine.layers.experts import Experts, SideExperts
from octavo.engine.layers.layer_inputs import InputGate, LayerInputs
from octavo.engine.layers.norms import AddNorm
from octavo.engine.layers.rotary import rotary_table
from octavo.engine.loading.builder import LayerBuilder
from octavo.engine.loading.sharding import Axis
from octavo.engine.models.gemma import Gemma2, SandwichBlock, times_root
from octavo.engine.models.hf_config import activation, kv_shapes
from octavo.engine.models.llama import SLIDING
from octavo.engine.models.moe import gated_experts, routing
from octavo.kernels.interface import AttentionSpec

# The config of Gemma 4's unified variant lacks these.
_DEFAULTS = {"hidden_size_per_layer_input": 0, "enable_moe_block": False}


@dataclass(frozen=True, slots=True, kw_only=True)
class Gemma4Block(SandwichBlock):
    side: SideExperts | None
    input_gate: InputGate | None
    scalar: Tensor  # [1]

    @property
    def experts(self) -> Experts | None:
        return None if self.side is None else self.side.experts

    def __call__(
        self,
        x: Tensor,
        residual: Tensor,
        batch: Batch,
        cache: LayerCache,
        layer_input: Tensor | None = None,
    ) -> Tensor:
        x = self.attention_norm(x, residual)
        x = self.attention(x, batch, cache)
        x = self.post_attention_norm.alone(x)

        x = self.feed_forward_norm(x, residual)
        x = self.feed_forward(x, batch)
        if self.side is not None:
            x = self.side(x, residual, batch)
        x = self.post_feed_forward_norm.alone(x)

        if self.input_gate is not None and layer_input is not None:
            residual += x
            x = self.input_gate(residual, layer_input, batch)
        residual *= self.scalar
        return x.mul_(self.scalar)


class Gemma4(Gemma2):
    naming = replace(
        Gemma2.naming, renames=((r"\.router\.proj\.", ".gate."),), buffers=(".layer_scalar",)
    )
    has_zero_centered_norms = False

    def __init__(self, config: Any, build: LayerBuilder, max_length: int | None) -> None:
        config = SimpleNamespace(**_DEFAULTS | vars(config))
        self._num_lenders = config.num_hidden_layers - config.num_kv_shared_layers
        self._shapes = dict(zip(config.layer_types, kv_shapes(config), strict=True))
        if [self._shapes[kind] for kind in config.layer_types] != kv_shapes(config):
            raise ConfigError("per_layer_config is supported only if layers of a type are alike")
        super().__init__(config, build, max_length)
        self._layer_inputs = self._inputs() if config.hidden_size_per_layer_input else None

    def forward(self, batch: Batch, caches: list[LayerCache]) -> Tensor:
        x = self.embed(batch)
        if self._layer_inputs is None:
            return self.decoder(x, batch, caches)
        return self.decoder(x, batch, caches, self._layer_inputs(x, batch))

    def _rotary_table(self, layer_type: str) -> Tensor:
        _, head_dim = self._shapes[layer_type]
        cos_sin = rotary_table(self._config, head_dim, self.max_length, layer_type)
        if cos_sin.shape[1] < head_dim:
            raise ConfigError("partial_rotary_factor needs the rope_type 'proportional' here")
        return cos_sin.to(self._build.device)

    def _block(self, name: str, layer: int, layer_type: str) -> Block:
        config = self._config
        width = config.intermediate_size
        if config.use_double_wide_mlp and layer >= self._num_lenders:
            width *= 2
        return Gemma4Block(
            attention_norm=self._norm(f"{name}.input_layernorm"),
            attention=self._mixer(name, layer, layer_type),
            post_attention_norm=self._norm(f"{name}.post_attention_layernorm"),
            feed_forward_norm=self._norm(f"{name}.pre_feedforward_layernorm"),
            feed_forward=self._gated(f"{name}.mlp", width),
            side=self._experts(name) if config.enable_moe_block else None,
            post_feed_forward_norm=self._norm(f"{name}.post_feedforward_layernorm"),
            input_gate=self._input_gate(name) if config.hidden_size_per_layer_input else None,
            scalar=self._build.on_every_rank().floats(f"{name}.layer_scalar", (1,), Axis(1)),
        )

    def _mixer(self, block: str, layer: int, layer_type: str) -> Mixer:
        name = f"{block}.self_attn"
        config = self._config
        build = self._build
        num_kv_heads, head_dim = self._shapes[layer_type]
        heads = Axis(config.num_attention_heads, head_dim)
        kv_heads = Axis(num_kv_heads, head_dim)
        bias = config.attention_bias
        project = partial(build.column_parallel, inputs=config.hidden_size, bias=bias)
        norm = partial(build.head_norm, head_dim=head_dim, eps=config.rms_norm_eps)
        output = build.row_parallel(f"{name}.o_proj", heads, config.hidden_size, bias=bias)
        spec = AttentionSpec(1.0, window=config.sliding_window if layer_type == SLIDING else 0)
        outputs = {f"{name}.q_proj": heads}
        norms = {f"{name}.q_norm": heads.units}

        if layer >= self._num_lenders:
            build.table.unread += [f"{name}.k_", f"{name}.v_"]  # some checkpoints have them
            rotary = Rotary(self._cos_sin[layer_type], norm(norms))
            lender = self._lender(layer_type)
            return BorrowingAttention(build.kernels, project(outputs), output, spec, rotary, lender)

        outputs[f"{name}.k_proj"] = kv_heads
        norms[f"{name}.k_norm"] = num_kv_heads
        local_kv_heads = build.local_heads(num_kv_heads)
        qkv: Sublayer
        if config.attention_k_eq_v and layer_type != SLIDING:
            qkv = _with_keys_as_values(project(outputs), local_kv_heads * head_dim)
        else:
            qkv = project(outputs | {f"{name}.v_proj": kv_heads})
        rotary = Rotary(self._cos_sin[layer_type], norm(norms, weightless=num_kv_heads))
        shape = (local_kv_heads, head_dim)
        return SelfAttention(build.kernels, qkv, output, spec, rotary, kv_shape=shape)

    def _lender(self, layer_type: str) -> int:
        """The last layer of the type that has KV of its own."""
        layer_types = self._config.layer_types
        lenders = [layer for layer in range(self._num_lenders) if layer_types[layer] == layer_type]
        if not lenders:
            raise ConfigError(f"num_kv_shared_layers leaves no {layer_type} layer with its own KV")
        return lenders[-1]

    def _experts(self, name: str) -> SideExperts:
        config = self._config
        build = self._build
        hidden = config.hidden_size
        count = config.num_experts
        floats = build.on_every_rank().floats
        spec = replace(
            routing("top_k_experts", config.top_k_experts, count, renormalize=True),
            scales=floats(f"{name}.router.per_expert_scale", (count,), Axis(count)),
        )
        router_scales = floats(f"{name}.router.scale", (hidden,), Axis(hidden), _over_root)
        width = config.moe_intermediate_size
        return SideExperts(
            router_norm=AddNorm(build.kernels, router_scales, None, config.rms_norm_eps),
            input_norm=self._norm(f"{name}.pre_feedforward_layernorm_2"),
            experts=gated_experts(build, name, spec, width, hidden, config.hidden_activation),
            output_norm=self._norm(f"{name}.post_feedforward_layernorm_2"),
            dense_norm=self._norm(f"{name}.post_feedforward_layernorm_1"),
        )

    def _input_gate(self, name: str) -> InputGate:
        hidden = self._config.hidden_size
        width = Axis(self._config.hidden_size_per_layer_input)
        build = self._build.on_every_rank()  # it is too small to be worth a sum over ranks
        return InputGate(
            build.kernels,
            gate=build.column_parallel({f"{name}.per_layer_input_gate": width}, hidden),
            activation=activation(self._config.hidden_activation),
            output=build.row_parallel(f"{name}.per_layer_projection", width, hidden),
            norm=self._norm(f"{name}.post_per_layer_input_norm"),
        )

    def _inputs(self) -> LayerInputs:
        config = self._config
        count = config.vocab_size_per_layer_input
        if count < config.vocab_size:
            raise ConfigError("a vocab_size_per_layer_input below vocab_size is not supported")
        layers = Axis(config.num_hidden_layers, config.hidden_size_per_layer_input)
        table = self._build.wide_embedding("model.embed_tokens_per_layer", count, layers.length)
        build = self._build.on_every_rank()
        outputs = {"model.per_layer_model_projection": layers}
        norms = {"model.per_layer_projection_norm": layers.units}
        return LayerInputs(
            build.kernels,
            table=times_root(table, layers.unit_size, build.dtype),
            projection=build.column_parallel(outputs, config.hidden_size),
            norm=build.head_norm(norms, layers.unit_size, config.rms_norm_eps),
        )


def _with_keys_as_values(queries_and_keys: Sublayer, width: int) -> Sublayer:
    """Both are cached, since they are normalised differently and only keys are rotated."""

    def project(x: Tensor, batch: Batch) -> Tensor:
        projected = queries_and_keys(x, batch)
        return torch.cat([projected, projected[:, -width:]], dim=1)

    return project


def _over_root(scales: Tensor) -> Tensor:
    return scales.float() / math.sqrt(len(scales))
