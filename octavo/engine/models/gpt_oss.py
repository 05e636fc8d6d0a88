"""gpt-oss: attention with sinks, and experts with biases and a clamped SwiGLU."""

from dataclasses import replace
from functools import partial

from octavo.engine.layers.attention import SelfAttention
from octavo.engine.layers.batch import Sublayer
from octavo.engine.loading.sharding import Axis
from octavo.engine.models.llama import Llama
from octavo.engine.models.moe import routing


class GptOss(Llama):
    naming = replace(
        Llama.naming,
        renames=((r"\.router\.", ".gate."), (r"_proj_bias$", "_proj.bias")),
        has_paired_experts=True,
    )
    has_windows = True

    def _attention(self, name: str, layer_type: str) -> SelfAttention:
        attention = super()._attention(name, layer_type)
        heads = self._config.num_attention_heads
        sinks = self._build.floats(f"{name}.sinks", (heads,), Axis(heads))
        return replace(attention, spec=replace(attention.spec, sinks=sinks))

    def _feed_forward(self, name: str, layer: int) -> Sublayer:
        config = self._config
        build = self._build
        count = config.num_local_experts
        spec = routing("num_experts_per_tok", config.num_experts_per_tok, count, renormalize=True)
        slope = getattr(config, "swiglu_alpha", 1.702)
        limit = getattr(config, "swiglu_limit", 7.0)
        activate = partial(build.kernels.clamped_swiglu, slope=slope, limit=limit)
        pairs = {"gate_up_proj": Axis(config.intermediate_size, 2)}
        return build.experts(name, count, pairs, config.hidden_size, spec, activate, bias=True)
