"""The CPU backend. Its kernels compute in float32; rarer cases are left to torch."""

from dataclasses import replace

import numba
import torch
from torch import Tensor

from octavo.kernels.cpu import attention, experts, kv_cache, lora, pointwise, sampling, scoring
from octavo.kernels.cpu.linear import PanelGroupedLinear, PanelLinear
from octavo.kernels.interface import (
    Activation,
    CacheShape,
    GroupedLinear,
    KVCache,
    Linear,
    LinearSpec,
    LoraBank,
    LoraSpec,
)
from octavo.kernels.reference.backend import ReferenceKernels


class CpuKernels(ReferenceKernels):
    store_kv = staticmethod(kv_cache.store_kv)
    attention = staticmethod(attention.attention)
    route = staticmethod(experts.route)
    combine = staticmethod(experts.combine)
    survey = staticmethod(scoring.survey)
    top_tokens = staticmethod(scoring.top_tokens)

    def __init__(self, batch_invariant: bool) -> None:
        self._batch_invariant = batch_invariant
        # Numba and torch share one OpenMP pool, and starting Numba resets its size to every core.
        threads = torch.get_num_threads()
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
        torch.set_num_threads(threads)

    def allocate_linear(self, spec: LinearSpec) -> Linear:
        return PanelLinear(spec, self._batch_invariant)

    def allocate_grouped_linear(self, spec: LinearSpec) -> GroupedLinear:
        return PanelGroupedLinear(spec)

    def allocate_lora(self, spec: LoraSpec) -> LoraBank:
        return super().allocate_lora(replace(spec, dtype=torch.float32))

    def add_lora(self, out: Tensor, x: Tensor, bank: LoraBank, slots: Tensor) -> None:
        wide = out.float()
        lora.add_lora(wide, x.float(), bank, slots)
        if wide is not out:
            out.copy_(wide)

    def allocate_cache(
        self, num_blocks: int, shape: CacheShape, dtype: torch.dtype, device: torch.device
    ) -> KVCache:
        return kv_cache.allocate_cache(num_blocks, shape, dtype)

    def add_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor | None, eps: float
    ) -> Tensor:
        if x.dtype == weight.dtype == torch.float32:
            return pointwise.add_norm(x, residual, weight, bias, eps)
        return super().add_norm(x, residual, weight, bias, eps)

    def rotate(self, x: Tensor, positions: Tensor, cos_sin: Tensor) -> None:
        if x.dtype == torch.float32:
            pointwise.rotate(x, positions, cos_sin)
        else:
            super().rotate(x, positions, cos_sin)

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        if activation == "relu":
            return super().activate(x, activation, gated)
        # torch rounds the last elements of a tensor differently, so a token's place would matter.
        if x.dtype == torch.float32:
            return pointwise.activate(x, activation, gated)
        return pointwise.activate(x.float(), activation, gated).to(x.dtype)

    def cutoffs(self, scores: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
        out = torch.empty(len(scores), dtype=torch.float32)
        sampling.cutoffs(out.numpy(), scores.contiguous().numpy(), top_k.numpy(), top_p.numpy())
        return out

    def gumbel_argmax(
        self, scores: Tensor, floors: Tensor, seeds: Tensor, positions: Tensor
    ) -> Tensor:
        out = torch.empty(len(scores), dtype=torch.int64)
        sampling.gumbel_argmax(
            out.numpy(),
            scores.contiguous().numpy(),
            floors.numpy(),
            seeds.numpy(),
            positions.numpy(),
        )
        return out
