"""One sample or beam of a request, from arrival to its last token."""

from copy import copy
from dataclasses import dataclass, field

from octavo.engine.cache.allocation import Allocation
from octavo.engine.cache.keys import root_key
from octavo.engine.cache.tokens import Tokens
from octavo.engine.limits import Limits
from octavo.engine.request import Delta, Request
from octavo.engine.scheduling.drafts import Drafter
from octavo.engine.scheduling.prompt_scoring import PromptScoring
from octavo.engine.scheduling.results import Choice
from octavo.engine.scheduling.stop_rule import StopRule
from octavo.engine.step import FAILED
from octavo.engine.structured import Guide


@dataclass(slots=True)
class InFlight:
    """Work that is planned and not yet retired. It outlasts a preemption."""

    num_spans: int = 0
    num_tokens: int = 0  # sampled on the device, not yet known here
    # Its next span depends on what the host does with this one, so it cannot run ahead.
    awaits_host: bool = False


@dataclass(slots=True)
class Search:
    """Makes a sequence a beam: it reports its best candidates, and is assigned its tokens."""

    num_candidates: int
    has_unsent_token: bool = False  # the device does not know the last one yet


@dataclass(slots=True)
class Proposal:
    """What a draft model or an MTP layer has drafted for a sequence."""

    token_ids: list[int] = field(default_factory=list)  # for the next span alone
    length: int = 0  # of the sequence, when the last one was made
    is_refused: bool = False  # the draft model cannot take this sequence


@dataclass(slots=True, eq=False)
class Sequence:
    request: Request
    index: int
    tokens: Tokens
    stop_rule: StopRule
    wants_only_ids: bool

    allocation: Allocation | None = None  # while it runs
    in_flight: InFlight = field(default_factory=InFlight)
    scoring: PromptScoring | None = None  # until the end of the prompt is planned
    search: Search | None = None
    drafter: Drafter | None = None
    proposal: Proposal = field(default_factory=Proposal)
    guide: Guide | None = None
    num_cached_tokens: int | None = None  # as found at the first admission
    finished: bool = False

    @property
    def length(self) -> int:
        """The positions to run, as far as their tokens are known here or on the device."""
        num_tokens = len(self.tokens.ids) + self.in_flight.num_tokens
        return min(num_tokens, self.stop_rule.max_positions)

    @property
    def num_uncomputed(self) -> int:
        if self.allocation is None:
            return self.length
        return self.length - self.allocation.num_computed

    @property
    def is_ready(self) -> bool:
        if self.in_flight.awaits_host:
            return False
        if self.drafter is None or not self.in_flight.num_tokens:
            return True
        # A draft needs every token before it, so one that looks likely is worth a step's wait.
        return not self.drafter.propose(self.tokens.ids, 1)

    @property
    def awaits_siblings(self) -> bool:
        return self.search is not None and self.in_flight.awaits_host

    @property
    def num_candidates(self) -> int:
        return 0 if self.search is None else self.search.num_candidates

    @property
    def num_forks_due(self) -> int:
        """A search forks into its full width at its first token."""
        if self.search is None or self.tokens.num_generated:
            return 0
        return (self.request.params.beam_width or 1) - 1

    def propose_draft(self, most: int) -> list[int]:
        if self.in_flight.num_tokens:
            return []
        if self.scoring is not None and self.scoring.logits is not None:
            return []  # the span would return the draft's logits as the prompt's
        most = min(most, self.stop_rule.max_length - len(self.tokens.ids) - 1)
        if most <= 0:
            return []
        if self.proposal.token_ids or self.drafter is None:
            return self.proposal.token_ids[:most]
        return self.drafter.propose(self.tokens.ids, most)

    def verify(self, choices: list[Choice], draft: list[int]) -> list[Delta]:
        """Take sampled tokens for as long as the draft tokens before them were right."""
        deltas = []
        for choice, drafted in zip(choices, [*draft, FAILED], strict=True):
            if choice.token_id == FAILED:  # that position runs again, and fails as a span's first
                break
            delta = self._take(choice)
            deltas.append(delta)
            if choice.token_id != drafted:
                break
            delta.num_accepted = 1
            if delta.finish_reason:
                break
        self.in_flight.awaits_host = False
        if draft:
            deltas[0].num_drafted = len(draft)
            if self.allocation is not None:
                self.allocation.settle_draft()
        return deltas

    def assign(self, token_id: int) -> None:
        """Take the token that a search chose."""
        assert self.search is not None
        self._append(token_id)
        self.search.has_unsent_token = True
        self.in_flight.awaits_host = False

    def clone(self) -> "Sequence":
        """A beam with the same tokens, and no allocation."""
        clone = copy(self)
        clone.tokens = self.tokens.copy()
        clone.allocation = None
        clone.in_flight = InFlight()
        clone.search = Search(self.num_candidates)
        clone.guide = None if self.guide is None else self.guide.copy()
        return clone

    def new_delta(self) -> Delta:
        num_cached_tokens = self.num_cached_tokens or 0
        return Delta(self.request.request_id, self.index, num_cached_tokens=num_cached_tokens)

    def _take(self, choice: Choice) -> Delta:
        delta = self.new_delta()
        delta.scores = choice.scores
        delta.logits = choice.logits
        ending = self.stop_rule.ending(self.tokens, choice.token_id)
        if ending is not None:
            delta.finish_reason, delta.stop_reason = ending
        if choice.token_id is not None:
            delta.token_ids.append(choice.token_id)
            self._append(choice.token_id)
        return delta

    def _append(self, token_id: int) -> None:
        self.tokens.ids.append(token_id)
        if self.guide is not None:
            self.guide.advance(token_id)


def sequences_for(
    request: Request, guide: Guide | None, limits: Limits, lookup_tokens: int
) -> list[Sequence]:
    """One per sample, or the one that a beam search starts from."""
    params = request.params
    root = root_key(request)
    stop_rule = StopRule(request, limits)
    generates = params.max_tokens != 0
    beam_width = params.beam_width if generates else None
    wants_only_ids = params.logprobs is None and not params.return_logits
    encoder_length = len(request.encoder_token_ids)

    sequences = []
    samples = {0: []} if beam_width else request.samples
    for index, output in samples.items():
        tokens = Tokens(request.prompt_token_ids, output, encoder_length, root, limits.block_size)
        sequence = Sequence(request, index, tokens, stop_rule, wants_only_ids)
        # The samples of a request share a prompt, so only the first reports on it.
        if _reports_on_prompt(request) and index == 0 and not output:
            sequence.scoring = PromptScoring(request, limits)
        if beam_width:
            # Enough that `beam_width` go on, even if all the stop tokens are among the best.
            num_stops = max(beam_width, len(stop_rule.token_ids) + len(request.stop_word_ids))
            sequence.search = Search(min(beam_width + num_stops, limits.vocab_size))
        elif request.draft_token_ids or lookup_tokens:
            sequence.drafter = Drafter(request, lookup_tokens, limits.vocab_size)
        if guide is not None and generates:
            sequence.guide = guide.copy()
            for token_id in output:  # delivered before a failover
                sequence.guide.advance(token_id)
        sequences.append(sequence)
    return sequences


def aborted(sequences: list[Sequence]) -> list[Delta]:
    """The last deltas of a request, given its unfinished sequences."""
    request = sequences[0].request
    if sequences[0].search is None:
        deltas = [sequence.new_delta() for sequence in sequences]
        owes_prompt = any(sequence.scoring is not None for sequence in sequences)
    else:  # it reports nothing before its end
        deltas = [Delta(request.request_id, index) for index in range(request.params.n)]
        owes_prompt = _reports_on_prompt(request)
    if owes_prompt:
        return [request.failed("the engine was paused before the prompt was scored", "unavailable")]
    for delta in deltas:
        delta.finish_reason = "abort"
    return deltas


def _reports_on_prompt(request: Request) -> bool:
    params = request.params
    is_scored = params.prompt_logprobs is not None or params.return_prompt_logits
    return is_scored or request.readout is not None
