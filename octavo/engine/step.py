"""All that scheduling and the runtime share: the plan of a step, and its result."""

from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

import numpy as np

from octavo.engine.adapters import Adapter
from octavo.engine.request import Request
from octavo.engine.scores import TokenScores

NULL_BLOCK = 0  # never given to a sequence; padding and freed table entries point at it
NULL_STATE = 0  # as a source it means zeros, and as a target nothing
FAILED = -1  # in place of a sampled token
TO_DRAFT = -2  # in place of a draft token that the device is to propose
NO_ADAPTER = -1
MAX_DRAFTED_PER_STEP = 256  # each takes a row of logits, like a sequence

TableUpdate = tuple[int, int, int, int]  # cache group, row, index in the table, block


class SlotCopy(NamedTuple):
    """The KV that a row computes for a position also goes into another sequence's block."""

    group: int
    row: int
    position: int
    block: int


class Snapshot(NamedTuple):
    """A row's recurrent state is also stored in a slot, once it has run up to `position`."""

    row: int
    position: int
    slot: int


class Span(NamedTuple):
    """The positions that one sequence runs in a step, and what is read from them."""

    row: int
    start: int
    end: int
    write_from: int = 0  # positions before this already have their KV
    score_from: int = 0  # each position in this range scores the prompt token that follows it
    score_until: int = 0
    returns_logits: bool = False  # of all its positions
    samples: int = 0  # its last so many positions each choose a token: one, or more with a draft
    num_to_draft: int = 0  # the device first drafts the tokens of its last so many positions
    state_from: int = NULL_STATE  # the slot of the recurrent state at `start`
    state_to: int = NULL_STATE  # gets the state in front of the draft, or else the one at `end`


class Spans(NamedTuple):
    """The fields of a step's spans, each as a [spans] int32 array."""

    rows: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    write_from: np.ndarray
    score_from: np.ndarray
    score_until: np.ndarray
    returns_logits: np.ndarray
    samples: np.ndarray
    num_to_draft: np.ndarray
    state_from: np.ndarray
    state_to: np.ndarray

    @staticmethod
    def of(spans: list[Span]) -> "Spans":
        cells = np.fromiter(chain.from_iterable(spans), np.int32)
        return Spans(*cells.reshape(-1, len(Span._fields)).T)

    def after_decodes(self, rows: list[int], positions: list[int], states: list[int]) -> "Spans":
        """Put spans in front that each run one position and sample."""
        table = np.zeros((len(self), len(rows) + len(self.rows)), np.int32)
        table[:, len(rows) :] = self
        front = Spans(*table[:, : len(rows)])
        front.rows[:] = rows
        front.starts[:] = positions
        front.ends[:] = front.starts + 1
        front.samples[:] = 1
        front.state_from[:] = states
        front.state_to[:] = front.state_from
        return Spans(*table)

    @property
    def lengths(self) -> np.ndarray:
        return self.ends - self.starts

    @property
    def offsets(self) -> np.ndarray:
        """Add a span's offset to one of its positions, to get its index in the step's tokens."""
        return self.lengths.cumsum() - self.ends


@dataclass(frozen=True, slots=True)
class RowSetup:
    """Puts a sequence in a row: when it starts, and again after a preemption."""

    row: int
    request: Request
    seed: int
    token_ids: list[int]
    stop_token_ids: frozenset[int]
    block_tables: list[list[int]]  # one per cache group
    encode: bool = False  # the encoder's blocks are still to be filled
    adapter_slot: int = NO_ADAPTER
    num_candidates: int = 0  # if set, it reports its best tokens instead of sampling one


@dataclass(frozen=True, slots=True)
class HostCopies:
    """Between the device and the host tier. Both map targets to sources."""

    stores: dict[int, int] = field(default_factory=dict)
    loads: dict[int, int] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class StepPlan:
    spans: Spans
    setups: list[RowSetup] = field(default_factory=list)
    table_updates: list[TableUpdate] = field(default_factory=list)  # applied after the setups
    new_tokens: list[tuple[int, int, int]] = field(default_factory=list)  # row, position, token
    masks: list[np.ndarray] = field(default_factory=list)  # see `Guide.masks`; in order of spans
    slot_copies: list[SlotCopy] = field(default_factory=list)
    snapshots: list[Snapshot] = field(default_factory=list)
    # These come before everything else: first the stores, then `block_copies`, then the loads.
    block_copies: dict[int, int] = field(default_factory=dict)  # target to source
    adapters: dict[int, Adapter] = field(default_factory=dict)  # by slot
    host_blocks: HostCopies | None = None
    host_states: HostCopies | None = None


class Candidates(NamedTuple):
    """The best next tokens of beams, best first. Each field is [beams, count], or one row of it."""

    token_ids: np.ndarray
    scores: np.ndarray  # log-probabilities after bias, bans and penalties
    logprobs: np.ndarray  # raw
    ranks: np.ndarray  # among the raw logprobs


@dataclass(frozen=True, slots=True)
class StepResult:
    """Everything is in the order of the spans. Scores are as wide as the widest request."""

    token_ids: list[int]  # one per position that samples; FAILED if its logits were not finite
    scores: TokenScores | None  # one row per sampled token whose request wants logprobs
    prompt_scores: TokenScores | None  # one row per scoring position
    logits: np.ndarray | None = None  # one row per sampled token whose request wants them
    prompt_logits: np.ndarray | None = None  # one row per position of a span that returns them
    candidates: Candidates | None = None
    drafts: np.ndarray | None = None  # the draft tokens that the device proposed
    pooled: np.ndarray | None = None  # one row per span that reaches the end of its readout
    per_token: np.ndarray | None = None  # one row per position of a readout that is per token
