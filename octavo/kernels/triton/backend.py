"""The Triton backend, and its batch-invariant variant."""

import torch
from torch import Tensor

from octavo.kernels.interface import (
    AttentionSpec,
    GroupedLinear,
    KVCache,
    Linear,
    LinearSpec,
    PagedLayout,
)
from octavo.kernels.recurrence import Decay, RecurrentState, ScanLayout
from octavo.kernels.reference.backend import ReferenceKernels
from octavo.kernels.triton import (
    activations,
    attention,
    convolution,
    cutoffs,
    delta_rule,
    experts,
    kv_cache,
    lora,
    pointwise,
    sampling,
    scoring,
)
from octavo.kernels.triton.interpreter import mend_interpreter
from octavo.kernels.triton.linear import TritonGroupedLinear, TritonLinear
from octavo.kernels.triton.tiles import Tile, Tiles, matmul_tile

mend_interpreter()


class TritonKernels(ReferenceKernels):
    """Plain matrix products stay with cuBLAS, and `top_tokens` with torch's selection."""

    capturable = True
    span_lengths: tuple[int, ...] = (1, attention.SHORT_SPAN + 1, attention.LONG_SPAN)

    store_kv = staticmethod(kv_cache.store_kv)
    add_lora = staticmethod(lora.add_lora)
    route = staticmethod(experts.route)
    combine = staticmethod(experts.combine)
    add_norm = staticmethod(pointwise.add_norm)
    norm_heads = staticmethod(pointwise.norm_heads)
    rotate = staticmethod(pointwise.rotate)
    activate = staticmethod(activations.activate)
    gate = staticmethod(activations.gate)
    clamped_swiglu = staticmethod(activations.clamped_swiglu)
    convolve = staticmethod(convolution.convolve)
    survey = staticmethod(scoring.survey)
    cutoffs = staticmethod(cutoffs.cutoffs)
    gumbel_argmax = staticmethod(sampling.gumbel_argmax)

    def __init__(self, tiles: Tiles) -> None:
        self.tiles = tiles

    def allocate_linear(self, spec: LinearSpec) -> Linear:
        if spec.packing is None:
            return super().allocate_linear(spec)
        return TritonLinear(spec, *self._product_tiles("packed", spec.dtype))

    def allocate_grouped_linear(self, spec: LinearSpec) -> GroupedLinear:
        return TritonGroupedLinear(spec, *self._product_tiles("experts", spec.dtype))

    def attention(
        self, queries: Tensor, cache: KVCache, layout: PagedLayout, spec: AttentionSpec
    ) -> Tensor:
        return attention.attention(queries, cache, layout, spec, self.tiles)

    def delta_rule(
        self, qkv: Tensor, gates: Tensor, decay: Decay, state: RecurrentState, layout: ScanLayout
    ) -> Tensor:
        return delta_rule.delta_rule(qkv, gates, decay, state, layout, self.tiles, in_chunks=True)

    def _product_tiles(self, kind: str, dtype: torch.dtype) -> tuple[Tile, Tile]:
        """For few rows, and for many."""
        decode = matmul_tile(self.tiles, f"{kind} decode", dtype)
        return decode, matmul_tile(self.tiles, f"{kind} prefill", dtype)


class InvariantTritonKernels(TritonKernels):
    """Replaces the kernels whose results depend on the batch. The others work row by row."""

    def allocate_linear(self, spec: LinearSpec) -> Linear:
        return TritonLinear(spec, *self._product_tiles("plain", spec.dtype))

    def attention(
        self, queries: Tensor, cache: KVCache, layout: PagedLayout, spec: AttentionSpec
    ) -> Tensor:
        return attention.invariant_attention(queries, cache, layout, spec, self.tiles)

    def delta_rule(
        self, qkv: Tensor, gates: Tensor, decay: Decay, state: RecurrentState, layout: ScanLayout
    ) -> Tensor:
        return delta_rule.delta_rule(qkv, gates, decay, state, layout, self.tiles, in_chunks=False)

    def top_tokens(self, logits: Tensor, count: int) -> Tensor:
        """torch orders ties by the shape and by `count`. Here the lower id comes first."""
        bits = logits.view(torch.int32)
        ordered = torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits)  # sorts as the floats do
        keys = ordered.long().mul_(2**32).sub_(torch.arange(logits.shape[1], device=logits.device))
        return keys.topk(count, dim=1).indices

    def _product_tiles(self, kind: str, dtype: torch.dtype) -> tuple[Tile, Tile]:
        tile = matmul_tile(self.tiles, "matmul", dtype)
        return tile, tile
