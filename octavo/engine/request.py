"""The one request type and the one result type, to which every protocol translates."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from octavo.engine.adapters import Adapter
from octavo.engine.errors import (
    EngineError,
    InvalidRequestError,
    UnavailableError,
    WeightsChangedError,
)
from octavo.engine.pooling import Readout
from octavo.engine.sampling_params import SamplingParams
from octavo.engine.scores import TokenScores
from octavo.engine.structured import ReasoningBlock

FinishReason = Literal["stop", "length", "abort", "error"]
ErrorKind = Literal["failed", "unavailable", "weights_changed"]
VersionRun = tuple[str, int, int]  # a version's label and serial, and how many tokens it made

_ERRORS: dict[ErrorKind, type[EngineError]] = {
    "failed": EngineError,
    "unavailable": UnavailableError,
    "weights_changed": WeightsChangedError,
}


@dataclass(slots=True)
class Request:
    request_id: str
    prompt_token_ids: list[int]  # what the decoder starts from
    params: SamplingParams
    seed: int  # `params.seed`, or one drawn for this request. Sample i uses seed + i.
    encoder_token_ids: list[int] = field(default_factory=list)
    bad_word_ids: list[list[int]] = field(default_factory=list)
    cache_salt: str | None = None
    first_scored: int = 0  # the scores of prompt tokens before this one will not be read
    # After a failover: the samples that are unfinished, each with the tokens it has delivered.
    resumed: dict[int, list[int]] | None = None
    weight_serial: int | None = None  # after a failover: of the only weights that may go on
    adapter: Adapter | None = None
    prompt_table: np.ndarray | None = None  # [rows, hidden] float32; id vocab_size + i is row i
    draft_token_ids: list[int] = field(default_factory=list)  # the caller's draft of the output
    stop_word_ids: list[list[int]] = field(default_factory=list)
    # For beams: the text of each token that can be part of a stop string.
    stop_pieces: dict[int, bytes] = field(default_factory=dict)
    reasoning: ReasoningBlock | None = None  # if it has a budget, or if a grammar waits for it
    marker_ids: list[int] = field(default_factory=list)  # special tokens that its text must show
    readout: Readout | None = None  # if it pools; it then generates nothing
    priority: int = 0  # lower runs first
    caller: str = ""  # callers of one priority get equal shares of an engine
    session: str | None = None  # routers keep its requests on one replica, if that costs little

    @property
    def is_guided(self) -> bool:
        return self.params.structured_outputs is not None or self.reasoning is not None

    @property
    def samples(self) -> dict[int, list[int]]:
        """The samples to run, by index, each with its output so far."""
        return self.resumed or {index: [] for index in range(self.params.n)}

    @property
    def input_token_ids(self) -> list[int]:
        """What users call the prompt: for an encoder-decoder model, the encoder's input."""
        return self.encoder_token_ids or self.prompt_token_ids

    def failed(self, error: str, kind: ErrorKind = "failed") -> "Delta":
        """Its last delta."""
        index = min(self.samples)
        return Delta(self.request_id, index, finish_reason="error", error=error, error_kind=kind)


@dataclass(slots=True)
class Delta:
    """What one sample of a request has gained since its last delta."""

    request_id: str
    index: int
    token_ids: list[int] = field(default_factory=list)
    scores: TokenScores | None = None
    logits: np.ndarray | None = None  # [tokens, vocab] float32
    # These two are on the first delta of sample 0.
    prompt_scores: TokenScores | None = None  # row 0 means nothing: no position predicts token 0
    prompt_logits: np.ndarray | None = None  # row i predicts token i + 1
    num_cached_tokens: int = 0
    num_drafted: int = 0  # draft tokens that were verified
    num_accepted: int = 0  # of those
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None
    error: str | None = None  # ends the whole request
    error_param: str | None = None  # the field at fault, if the request was invalid
    text: str = ""  # added outside the engine, which knows only tokens
    # Of the weights that made its last token. Plain values, since every step sends hundreds.
    weight_version: str | None = None
    weight_serial: int = 0
    earlier_versions: list[VersionRun] | None = None  # if it was joined across an update
    error_kind: ErrorKind = "failed"
    pooled: np.ndarray | None = None  # [width] or [tokens, width] float32, before any activation

    def failure(self) -> Exception | None:
        if self.error is None:
            return None
        if self.error_param:
            return InvalidRequestError(self.error_param, self.error)
        return _ERRORS[self.error_kind](self.error)
