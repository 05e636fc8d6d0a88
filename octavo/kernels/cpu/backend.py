"""The CPU backend. Its kernels take any float type, and sum in float32."""

from collections.abc import Callable
from dataclasses import replace

import numba
import torch
from torch import Tensor

from octavo.kernels.cpu import (
    activations,
    attention,
    convolution,
    delta_rule,
    experts,
    huge_pages,
    kv_cache,
    lora,
    onednn,
    pointwise,
    sampling,
    scoring,
)
from octavo.kernels.cpu.linear import PanelGroupedLinear, PanelLinear
from octavo.kernels.cpu.recording import Recording
from octavo.kernels.interface import (
    CacheShape,
    GroupedLinear,
    KVCache,
    Linear,
    LinearSpec,
    LoraBank,
    LoraSpec,
    Replay,
)
from octavo.kernels.reference.backend import ReferenceKernels


class CpuKernels(ReferenceKernels):
    """Implements `Recorder` too."""

    store_kv = staticmethod(kv_cache.store_kv)
    attention = staticmethod(attention.attention)
    route = staticmethod(experts.route)
    combine = staticmethod(experts.combine)
    add_lora = staticmethod(lora.add_lora)
    add_norm = staticmethod(pointwise.add_norm)
    norm_heads = staticmethod(pointwise.norm_heads)
    rotate = staticmethod(pointwise.rotate)
    activate = staticmethod(activations.activate)
    gate = staticmethod(activations.gate)
    clamped_swiglu = staticmethod(activations.clamped_swiglu)
    allocate_states = staticmethod(delta_rule.allocate_states)
    convolve = staticmethod(convolution.convolve)
    delta_rule = staticmethod(delta_rule.delta_rule)
    survey = staticmethod(scoring.survey)
    best_tokens = staticmethod(scoring.best_tokens)
    top_tokens = staticmethod(scoring.top_tokens)

    def __init__(self, batch_invariant: bool) -> None:
        self._copies = onednn.CopyBudget() if onednn.IS_FASTER and not batch_invariant else None
        # Numba and torch share one OpenMP pool, and starting Numba resets its size to every core.
        threads = torch.get_num_threads()
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
        torch.set_num_threads(threads)

    def record(self, forward: Callable[[], Tensor], num_tokens: int) -> Replay:
        return Recording(forward, num_tokens)

    def allocate_linear(self, spec: LinearSpec) -> Linear:
        return PanelLinear(spec, self._copies)

    def allocate_grouped_linear(self, spec: LinearSpec) -> GroupedLinear:
        return PanelGroupedLinear(spec)

    def allocate_lora(self, spec: LoraSpec) -> LoraBank:
        return super().allocate_lora(replace(spec, dtype=torch.float32))

    def empty(self, size: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        return huge_pages.empty(size, dtype)

    def allocate_cache(
        self, num_blocks: int, shape: CacheShape, dtype: torch.dtype, device: torch.device
    ) -> KVCache:
        return kv_cache.allocate_cache(num_blocks, shape, dtype)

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
