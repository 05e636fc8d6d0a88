"""Every kernel in plain torch."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo.kernels.interface import (
    Activation,
    AttentionSpec,
    CacheShape,
    GroupedLinear,
    HeadNorm,
    KVCache,
    Linear,
    LinearSpec,
    LoraBank,
    LoraSpec,
    PagedLayout,
    Routing,
    RoutingSpec,
    Survey,
)
from octavo.kernels.noise import gumbel_noise
from octavo.kernels.packing import FP8, to_fp8
from octavo.kernels.recurrence import Decay, RecurrentState, ScanLayout
from octavo.kernels.reference import scans
from octavo.kernels.reference.linear import (
    TorchGroupedLinear,
    TorchLinear,
    UnpackingLinear,
    allocate_bias,
    allocate_dense,
)

_SCORES_PER_SLICE = 2**24  # a long prompt's scores would not fit in memory at once

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
}


class ReferenceKernels:
    """Implements `Kernels`. The tuned backends inherit whatever torch already does well."""

    capturable = False
    span_lengths: tuple[int, ...] = (1,)

    allocate_states = staticmethod(scans.allocate_states)
    convolve = staticmethod(scans.convolve)

    def allocate_linear(self, spec: LinearSpec) -> Linear:
        if spec.packing is not None:
            return UnpackingLinear(spec)
        return TorchLinear(allocate_dense(spec), allocate_bias(spec))

    def allocate_grouped_linear(self, spec: LinearSpec) -> GroupedLinear:
        return TorchGroupedLinear(spec)

    def route(self, logits: Tensor, spec: RoutingSpec, num_unpadded: Tensor) -> Routing:
        chosen = logits.argsort(dim=1, descending=True, stable=True)[:, : spec.top_k]
        weights = logits.softmax(dim=1).gather(1, chosen)
        if spec.renormalize:
            weights /= weights.sum(dim=1, keepdim=True)
        if spec.scales is not None:
            weights *= spec.scales[chosen]

        num_local = len(spec.local_experts)
        experts = chosen - spec.local_experts.start
        is_local = (experts >= 0) & (experts < num_local)
        is_local &= torch.arange(len(logits), device=logits.device)[:, None] < num_unpadded
        sorted_experts, pairs = experts.where(is_local, num_local).flatten().sort(stable=True)
        places = pairs.argsort().view_as(chosen).where(is_local, -1)
        bounds = torch.arange(num_local + 1, device=logits.device)
        starts = torch.searchsorted(sorted_experts, bounds)
        return Routing(weights, places.int(), (pairs // spec.top_k).int(), starts.int())

    def combine(self, rows: Tensor, routing: Routing) -> Tensor:
        weighted = rows[routing.places] * routing.weights[..., None]  # [tokens, top_k, width]
        return weighted.where(routing.places[..., None] >= 0, 0).sum(dim=1).to(rows.dtype)

    def allocate_lora(self, spec: LoraSpec) -> LoraBank:
        a = torch.empty(spec.slots, spec.inputs, spec.rank, dtype=spec.dtype, device=spec.device)
        b = a.new_empty((spec.slots, spec.rank, spec.outputs))
        return LoraBank(a, b, ranks=a.new_zeros(spec.slots, dtype=torch.int32))

    def add_lora(self, out: Tensor, x: Tensor, bank: LoraBank, slots: Tensor) -> None:
        ranks = bank.ranks.tolist()
        for slot in slots.unique().tolist():
            if slot < 0 or not ranks[slot]:
                continue
            tokens = slots == slot
            a = bank.a[slot, :, : ranks[slot]]
            b = bank.b[slot, : ranks[slot]]
            shrunk = (x[tokens].float() @ a.float()).to(x.dtype)
            out[tokens] += (shrunk.float() @ b.float()).to(out.dtype)

    def empty(self, size: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def allocate_cache(
        self, num_blocks: int, shape: CacheShape, dtype: torch.dtype, device: torch.device
    ) -> KVCache:
        size = (num_blocks, shape.kv_heads, shape.block_size, shape.head_dim)
        keys = torch.empty(size, dtype=dtype, device=device)
        return KVCache(keys, torch.empty_like(keys), shape)

    def store_kv(self, keys: Tensor, values: Tensor, cache: KVCache, slots: Tensor) -> None:
        stored = slots >= 0
        blocks = slots[stored] // cache.shape.block_size
        offsets = slots[stored] % cache.shape.block_size
        finite = values.isfinite()
        keys = keys.where(finite, torch.nan)[stored]
        values = values.where(finite, 0)[stored]
        if cache.keys.dtype == FP8:
            keys = to_fp8(keys)
            values = to_fp8(values)
        cache.keys[blocks, :, offsets] = keys
        cache.values[blocks, :, offsets] = values

    def attention(
        self, queries: Tensor, cache: KVCache, layout: PagedLayout, spec: AttentionSpec
    ) -> Tensor:
        out = queries.new_empty(queries.shape)
        group = queries.shape[1] // cache.shape.kv_heads
        starts = layout.query_starts.tolist()
        for span, kv_length in enumerate(layout.kv_lengths.tolist()):
            positions = torch.arange(kv_length, device=queries.device)
            blocks = layout.block_tables[span, positions // cache.shape.block_size]
            offsets = positions % cache.shape.block_size
            keys = cache.keys[blocks, :, offsets].float().repeat_interleave(group, dim=1)
            values = cache.values[blocks, :, offsets].float().repeat_interleave(group, dim=1)
            end = starts[span + 1]
            if spec.window:
                # Blocks before the window may hold anything, and a weight of 0 times NaN is NaN.
                num_cached = kv_length - (end - starts[span])
                values[: max(num_cached + 1 - spec.window, 0)] = 0
            step = max(1, _SCORES_PER_SLICE // (queries.shape[1] * kv_length))
            for first in range(starts[span], end, step):
                tokens = slice(first, min(first + step, end))
                first_position = kv_length - (end - first)
                out[tokens] = _attend(queries[tokens].float(), first_position, keys, values, spec)
        return out

    def delta_rule(
        self, qkv: Tensor, gates: Tensor, decay: Decay, state: RecurrentState, layout: ScanLayout
    ) -> Tensor:
        return scans.delta_rule(qkv, gates, decay, state, layout)

    def add_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor | None, eps: float
    ) -> Tensor:
        residual += x
        if bias is None:
            normed = F.rms_norm(residual, weight.shape, weight.float(), eps)
        else:
            normed = F.layer_norm(residual, weight.shape, weight.float(), bias.float(), eps)
        return normed.to(weight.dtype)

    def norm_heads(self, x: Tensor, norm: HeadNorm) -> None:
        x.copy_(F.rms_norm(x.float(), x.shape[-1:], eps=norm.eps) * norm.weights)

    def rotate(self, x: Tensor, positions: Tensor, cos_sin: Tensor) -> None:
        x = x[..., : cos_sin.shape[1]]
        cos, sin = cos_sin[positions, None].chunk(2, dim=-1)  # [tokens, 1, width / 2]
        first, second = x.float().chunk(2, dim=-1)
        x.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1))

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        if not gated:
            return _ACTIVATIONS[activation](x)
        gates, up = x.chunk(2, dim=-1)
        return self.gate(up, gates, activation)

    def gate(self, x: Tensor, gates: Tensor, activation: Activation) -> Tensor:
        return (_ACTIVATIONS[activation](gates.float()) * x).to(x.dtype)

    def clamped_swiglu(self, x: Tensor, slope: float, limit: float) -> Tensor:
        gates = x[:, 0::2].float().clamp(max=limit)
        up = x[:, 1::2].float().clamp(-limit, limit)
        return ((up + 1) * gates * torch.sigmoid(slope * gates)).to(x.dtype)

    def survey(self, logits: Tensor, thresholds: Tensor) -> Survey:
        peaks = logits.amax(dim=1)
        log_sums = (logits - peaks[:, None]).exp().sum(dim=1).log()
        num_above = (logits > thresholds[:, None]).sum(dim=1, dtype=torch.int32)
        return Survey(peaks, log_sums, num_above)

    def best_tokens(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        peaks, token_ids = logits.max(dim=1)
        return peaks, token_ids

    def top_tokens(self, logits: Tensor, count: int) -> Tensor:
        return logits.topk(count, dim=1).indices

    def cutoffs(self, scores: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
        ranked = scores.sort(dim=-1, descending=True).values
        top_k_cutoff = ranked.gather(1, top_k.long()[:, None] - 1)
        cumulative = ranked.exp().masked_fill_(ranked < top_k_cutoff, 0).cumsum(dim=-1)
        target = top_p[:, None] * cumulative[:, -1:]
        last_kept = (cumulative < target).sum(dim=-1, keepdim=True)
        top_p_cutoff = ranked.gather(1, last_kept)
        return torch.where(top_p[:, None] < 1, top_p_cutoff, top_k_cutoff)[:, 0]

    def gumbel_argmax(
        self, scores: Tensor, floors: Tensor, seeds: Tensor, positions: Tensor
    ) -> Tensor:
        scores = scores.masked_fill(scores < floors[:, None], -torch.inf)
        return (scores + gumbel_noise(seeds, positions, scores.shape[1])).argmax(dim=-1)


def _attend(
    queries: Tensor, first_position: int, keys: Tensor, values: Tensor, spec: AttentionSpec
) -> Tensor:
    """Dense attention for one span: [q, heads, dim] queries over [k, heads, dim] keys."""
    scores = torch.einsum("qhd,khd->hqk", queries, keys) * spec.scale
    query_positions = first_position + torch.arange(len(queries), device=keys.device)
    distances = torch.arange(len(keys), device=keys.device) - query_positions[:, None]  # [q, k]
    if spec.soft_cap:
        scores = spec.soft_cap * torch.tanh(scores / spec.soft_cap)
    if spec.distance_bias is not None:
        reach = spec.distance_bias.shape[1] // 2
        scores += spec.distance_bias[:, distances.clamp(-reach, reach) + reach]
    if spec.causal:
        scores.masked_fill_(distances > 0, -torch.inf)
    if spec.window:
        scores.masked_fill_(distances <= -spec.window, -torch.inf)
    if spec.sinks is not None:
        scores = torch.cat([scores, spec.sinks[:, None, None].expand(-1, len(queries), 1)], dim=-1)
    weights = scores.softmax(dim=-1)[..., : len(keys)]
    return torch.einsum("hqk,khd->qhd", weights, values)
