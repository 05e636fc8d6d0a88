"""The plain-torch backend: slow, obvious, and the measure of the other two."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo.kernels.interface import (
    Activation,
    AttentionSpec,
    CacheShape,
    HeadNorm,
    KVCache,
    Linear,
    LoraBank,
    PagedLayout,
    Survey,
)
from octavo.kernels.noise import gumbel_noise

_SCORES_PER_SLICE = 2**24  # a long prompt's scores would not fit in memory at once

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}


@dataclass(frozen=True, slots=True)
class TorchLinear:
    weight: Tensor
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)

    def unrounded(self, x: Tensor) -> Tensor:
        if x.is_cuda and x.dtype != torch.float32:
            product = torch.mm(x, self.weight.T, out_dtype=torch.float32)
        else:
            product = F.linear(x.float(), self.weight.float())
        return product if self.bias is None else product.add_(self.bias)

    def rows(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.weight)


class ReferenceKernels:
    """Implements `Kernels`. The tuned backends inherit whatever torch already does well."""

    capturable = False

    def linear(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Linear:
        return TorchLinear(weight.to(dtype).contiguous(), None if bias is None else bias.to(dtype))

    def add_lora(self, out: Tensor, x: Tensor, bank: LoraBank, slots: Tensor) -> None:
        for slot in slots.unique().tolist():
            if slot >= 0 and bank.ranks[slot]:
                shrunk = (x[slots == slot].float() @ bank.a[slot].float()).to(x.dtype)
                out[slots == slot] += (shrunk.float() @ bank.b[slot].float()).to(out.dtype)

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
        cache.keys[blocks, :, offsets] = keys.where(values.isfinite(), torch.nan)[stored]
        cache.values[blocks, :, offsets] = values.where(values.isfinite(), 0)[stored]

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
            keys = cache.keys[blocks, :, offsets].repeat_interleave(group, dim=1).float()
            values = cache.values[blocks, :, offsets].repeat_interleave(group, dim=1).float()
            end = starts[span + 1]
            step = max(1, _SCORES_PER_SLICE // (queries.shape[1] * kv_length))
            for first in range(starts[span], end, step):
                tokens = slice(first, min(first + step, end))
                out[tokens] = _attend(
                    queries[tokens].float(), kv_length - end + first, keys, values, spec
                )
        return out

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
        gate, up = x.float().chunk(2, dim=-1)
        return (_ACTIVATIONS[activation](gate) * up).to(x.dtype)

    def survey(self, logits: Tensor, bars: Tensor) -> Survey:
        peaks = logits.amax(dim=1)
        log_sums = (logits - peaks[:, None]).exp().sum(dim=1).log()
        return Survey(peaks, log_sums, (logits > bars[:, None]).sum(dim=1, dtype=torch.int32))

    def top_tokens(self, logits: Tensor, count: int) -> Tensor:
        return logits.topk(count, dim=1).indices

    def cutoffs(self, scores: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
        ranked = scores.sort(dim=-1, descending=True).values
        kth = ranked.gather(1, top_k.long()[:, None] - 1)
        mass = ranked.exp().masked_fill_(ranked < kth, 0).cumsum(dim=-1)
        num_short = (mass < top_p[:, None] * mass[:, -1:]).sum(dim=-1, keepdim=True)
        return torch.where(top_p[:, None] < 1, ranked.gather(1, num_short), kth)[:, 0]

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
    return torch.einsum("hqk,khd->qhd", scores.softmax(dim=-1), values)
