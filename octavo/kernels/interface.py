"""What a backend provides. Index tensors are int32 unless stated."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from octavo.kernels.packing import Packing
from octavo.kernels.parameter import Parameter
from octavo.kernels.recurrence import Decay, RecurrentState, ScanLayout, StateShape

Activation = Literal["relu", "silu", "gelu", "gelu_tanh", "sigmoid"]

RANK_TILE = 16  # LoRA ranks are padded to a multiple of this


@dataclass(frozen=True, slots=True)
class CacheShape:
    block_size: int
    kv_heads: int
    head_dim: int


@dataclass(frozen=True, slots=True)
class KVCache:
    """One layer's blocks. Axis 0 is the block; each backend lays out the other axes itself.

    A block is contiguous, but others' memory may lie between two blocks.
    """

    keys: Tensor
    values: Tensor
    shape: CacheShape


class SharedPrefixes(NamedTuple):
    """Cohorts of one-token spans whose tables begin with the same blocks, to be read only once.

    It changes no result beyond rounding, so a kernel may ignore it.
    """

    members: Tensor  # [spans], cohort after cohort
    starts: Tensor  # [spans + 1], each cohort's first member; the last cohorts are empty
    lengths: Tensor  # [spans], the keys that each span shares, which are not all of its own; or 0


@dataclass(frozen=True, slots=True)
class PagedLayout:
    """Where the queries and the keys of each span are.

    Under a causal mask or a distance bias, a span's queries are its last positions. A span may be
    empty, and tokens may follow the last one; their results mean nothing.
    """

    query_starts: Tensor  # [spans + 1], offsets into the tokens of the step
    kv_lengths: Tensor  # [spans], at least 1
    block_tables: Tensor  # [spans, blocks]
    max_query_length: int  # on the host; it may be too high, which only costs time
    shared: SharedPrefixes | None = None


@dataclass(frozen=True, slots=True)
class AttentionSpec:
    """A score is `soft_cap(scale * q.k) + distance_bias[key position - query position]`.

    No result depends on a block that lies wholly before the window of a span's first query.
    """

    scale: float
    causal: bool = True
    distance_bias: Tensor | None = None  # [heads, 2 * reach + 1] float32; distances are clamped
    window: int = 0  # if set, a query sees this many positions, its own included
    soft_cap: float = 0.0
    sinks: Tensor | None = None  # [heads] float32: one more score in each softmax, with no value


@dataclass(frozen=True, slots=True)
class LoraBank:
    """One projection's adapters. Zeros pad each to a multiple of `RANK_TILE`; no more is read."""

    a: Tensor  # [slots, in, rank]
    b: Tensor  # [slots, rank, out]
    ranks: Tensor  # [slots]; 0 if the slot's adapter leaves this projection alone


@dataclass(frozen=True, slots=True)
class LoraSpec:
    slots: int
    inputs: int
    rank: int  # the largest, padded
    outputs: int
    dtype: torch.dtype  # of inputs and outputs
    device: torch.device


class HeadNorm(NamedTuple):
    """RMSNorm of each head."""

    weights: Tensor  # [heads, head_dim] float32
    eps: float


class Survey(NamedTuple):
    """The softmax statistics of each row of logits: enough for logprobs and ranks."""

    peaks: Tensor  # the largest logit
    log_sums: Tensor  # of exp(logit - peak); NaN if any logit is NaN or infinitely large
    num_above: Tensor  # how many logits exceed the row's threshold

    def logprobs(self, logits: Tensor) -> Tensor:
        """The log-softmax of [rows, count] logits, picked from the same rows."""
        return logits - self.peaks[:, None] - self.log_sums[:, None]


@dataclass(frozen=True, slots=True)
class LinearSpec:
    outputs: int
    inputs: int
    has_bias: bool
    dtype: torch.dtype  # of inputs and outputs
    stored_dtype: torch.dtype  # of the checkpoint's weight, which a backend may keep if narrower
    device: torch.device
    packing: Packing | None = None  # if set, the weight is written as `Packed` rows
    num_experts: int = 1


class Linear(Protocol):
    """A weight matrix, in the form that its backend multiplies fastest."""

    @property
    def weight(self) -> Parameter[Any]:
        """Written as [out, in]."""

    @property
    def bias(self) -> Parameter[Tensor] | None:
        """Written as [out]."""

    def __call__(self, x: Tensor) -> Tensor:
        """[tokens, in] -> [tokens, out]."""

    def unrounded(self, x: Tensor) -> Tensor:
        """The product in float32: GPT-2's logits lie near -100, where bfloat16 steps by 0.5."""

    def rows(self, ids: Tensor) -> Tensor:
        """[tokens] -> [tokens, in], so that a tied embedding needs no second copy."""


@dataclass(frozen=True, slots=True)
class RoutingSpec:
    top_k: int
    renormalize: bool  # a token's weights sum to 1
    local_experts: range  # those that this rank holds
    scales: Tensor | None = None  # [experts] float32; they multiply the weights last


class Routing(NamedTuple):
    """Each pair of a token and a local expert has a row. Rows are sorted by expert, then by token.

    There is room for all pairs, so that no shape depends on the choices. Spare rows mean nothing.
    """

    weights: Tensor  # [tokens, top_k] float32, best first
    places: Tensor  # [tokens, top_k], each pair's row, or -1 if another rank has its expert
    tokens: Tensor  # [tokens * top_k], each row's token
    starts: Tensor  # [local experts + 1], each one's first row


class GroupedLinear(Protocol):
    """A weight matrix for each expert. Those of experts without rows are never read."""

    @property
    def stride(self) -> int:
        """Expert e's outputs are the weight's rows from `e * stride` on."""

    @property
    def weight(self) -> Parameter[Any]: ...

    @property
    def bias(self) -> Parameter[Tensor] | None: ...

    def __call__(self, x: Tensor, starts: Tensor, tokens: Tensor | None = None) -> Tensor:
        """[rows, in] -> [rows, out], each by its expert. With `tokens`, rows are `x[tokens]`."""


class Kernels(Protocol):
    """The last axis of every tensor is contiguous, and so are heads within a token."""

    capturable: bool  # no kernel reads a tensor's values on the host, so CUDA graphs can record it
    span_lengths: tuple[int, ...]  # steps with spans this long compile every variant of attention

    def allocate_linear(self, spec: LinearSpec) -> Linear:
        """Uninitialised: every row of its weight and bias must be written before it runs."""

    def allocate_grouped_linear(self, spec: LinearSpec) -> GroupedLinear:
        """Uninitialised too."""

    def route(self, logits: Tensor, spec: RoutingSpec, num_unpadded: Tensor) -> Routing:
        """Softmax and top-k of [tokens, experts] float32. Of equal logits, the lower id wins.

        A row with NaN still gets distinct experts, and its weights are NaN. The rows from
        `num_unpadded` on, which is [1] int32, get no places, so that no expert is read for them.
        """

    def combine(self, rows: Tensor, routing: Routing) -> Tensor:
        """[rows, width] -> [tokens, width]: each token's weighted sum, in a fixed order."""

    def allocate_lora(self, spec: LoraSpec) -> LoraBank:
        """Every slot is empty, and its weights are uninitialised."""

    def add_lora(self, out: Tensor, x: Tensor, bank: LoraBank, slots: Tensor) -> None:
        """Add `x @ a @ b` to [tokens, out], with each token's own slot. A slot of -1 is skipped."""

    def empty(self, size: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        """The kind of memory that suits a cache."""

    def allocate_cache(
        self, num_blocks: int, shape: CacheShape, dtype: torch.dtype, device: torch.device
    ) -> KVCache:
        """Uninitialised blocks: no result may depend on a slot that was never stored.

        `dtype` is the model's, or FP8, to which keys and values are rounded by `to_fp8`.
        """

    def store_kv(self, keys: Tensor, values: Tensor, cache: KVCache, slots: Tensor) -> None:
        """Write [tokens, kv_heads, head_dim] keys and values. A slot of -1 is skipped.

        A value that is not finite is stored as 0, and its key as NaN. Times a masked weight of 0 it
        would reach earlier positions, which other requests share; a key reaches only later ones.
        """

    def attention(
        self, queries: Tensor, cache: KVCache, layout: PagedLayout, spec: AttentionSpec
    ) -> Tensor:
        """Ragged paged attention; [tokens, heads, head_dim] in and out."""

    def allocate_states(
        self, num_slots: int, shape: StateShape, device: torch.device
    ) -> RecurrentState:
        """Uninitialised."""

    def convolve(
        self, x: Tensor, weights: Tensor, state: RecurrentState, layout: ScanLayout
    ) -> Tensor:
        """SiLU of each channel's causal convolution with [taps, channels] float32 weights.

        [tokens, channels] in, and the same in float32 out.
        """

    def delta_rule(
        self, qkv: Tensor, gates: Tensor, decay: Decay, state: RecurrentState, layout: ScanLayout
    ) -> Tensor:
        """The gated delta rule: [tokens, value_heads, value_dim], in the type of `gates`.

        `qkv` is [tokens, channels] float32, and `gates` has every value head's b and then every a.
        Consecutive value heads share a key head. Each has a matrix S of [key_dim, value_dim]:

            S *= exp(-rate * softplus(a + bias))
            S += outer(k, sigmoid(b) * (v - k @ S))
            y = q @ S

        A value that is not finite reaches no earlier token.
        """

    def add_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor | None, eps: float
    ) -> Tensor:
        """Add `x` to the float32 `residual` in place, and return its norm in the weight's type.

        This is LayerNorm with a bias and RMSNorm without.
        """

    def norm_heads(self, x: Tensor, norm: HeadNorm) -> None:
        """RMSNorm of each head of [tokens, heads, head_dim], in place."""

    def rotate(self, x: Tensor, positions: Tensor, cos_sin: Tensor) -> None:
        """Rotary embedding of the first `width` values of [tokens, heads, head_dim], in place.

        `cos_sin` is [positions, width] float32: cosines, then sines.
        """

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        """If gated, the first half of the last axis is activated and multiplies the second."""

    def gate(self, x: Tensor, gates: Tensor, activation: Activation) -> Tensor:
        """`activation(gates) * x`. Both are [tokens, width], and of one type."""

    def clamped_swiglu(self, x: Tensor, slope: float, limit: float) -> Tensor:
        """`(u + 1) * g * sigmoid(slope * g)`, where the columns of `x` are g and u in turn.

        g is first clamped from above at `limit`, and u from both sides.
        """

    def survey(self, logits: Tensor, thresholds: Tensor) -> Survey:
        """[rows, vocab] logits and [rows] thresholds, both float32."""

    def best_tokens(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's greatest logit, and its int64 id. NaN counts as the greatest."""

    def top_tokens(self, logits: Tensor, count: int) -> Tensor:
        """[rows, count] int64 ids, best first. They are distinct even if a row is NaN."""

    def cutoffs(self, scores: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
        """The lowest score that survives top-k and then top-p: [rows, vocab] -> [rows].

        Scores are float32 with a maximum of 0 in each row, and 1 <= top_k <= vocab. Any value that
        keeps the same finite scores will do.
        """

    def gumbel_argmax(
        self, scores: Tensor, floors: Tensor, seeds: Tensor, positions: Tensor
    ) -> Tensor:
        """Sample from softmax(scores at or above the floor), with `octavo.kernels.noise`.

        [rows, vocab] float32 scores, [rows] floors and int64 seeds give [rows] int64 token ids,
        which lie in the vocabulary even if a row is NaN.
        """


Replay = Callable[[int], Tensor]  # takes how many of the tokens are not padding


@runtime_checkable
class Recorder(Protocol):
    """What a backend has besides, if it can run a forward pass again without its Python."""

    def record(self, forward: Callable[[], Tensor], num_tokens: int) -> Replay:
        """`forward` must read no value on the host, and its tensors must stay where they are."""
