"""What the Python API returns, gathered from deltas."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from octavo.calls.logprobs import Logprobs
from octavo.engine.request import Delta, FinishReason, Request
from octavo.engine.scores import TokenScores
from octavo.text.streams import coalesce
from octavo.text.tokenizer import Tokenizer


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: Logprobs | None
    finish_reason: FinishReason | None
    stop_reason: int | str | None
    logits: np.ndarray | None = field(default=None, compare=False)  # [tokens, vocab] float32
    num_draft_tokens: int = field(default=0, compare=False)
    num_accepted_tokens: int = field(default=0, compare=False)

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: Logprobs | None
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int
    decoder_prompt_token_ids: list[int] | None = None
    error: str | None = None
    prompt_logits: np.ndarray | None = field(default=None, compare=False)  # row i predicts i + 1


class OutputBuilder:
    def __init__(self, request: Request, prompt: str | None, tokenizer: Tokenizer | None) -> None:
        self._request = request
        self._prompt = prompt
        self._tokenizer = tokenizer if request.params.detokenize else None
        self._deltas: list[Delta] = []

    def add(self, deltas: Iterable[Delta]) -> None:
        self._deltas += deltas

    def build(self) -> RequestOutput:
        """Everything so far. Later deltas do not change the result."""
        request = self._request
        self._deltas = coalesce(self._deltas)
        by_index = {delta.index: delta for delta in self._deltas}
        samples = [by_index.get(i) or Delta(request.request_id, i) for i in range(request.params.n)]
        error = next((str(sample.failure()) for sample in samples if sample.error), None)
        outputs = [self._completion(sample, failed=error is not None) for sample in samples]
        scores = samples[0].prompt_scores
        return RequestOutput(
            request_id=request.request_id,
            prompt=self._prompt,
            prompt_token_ids=request.input_token_ids,
            prompt_logprobs=None
            if scores is None
            else Logprobs(scores, request.prompt_token_ids, 0, self._tokenizer),
            outputs=outputs,
            finished=all(output.finished() for output in outputs),
            num_cached_tokens=samples[0].num_cached_tokens,
            decoder_prompt_token_ids=request.prompt_token_ids
            if request.encoder_token_ids
            else None,
            error=error,
            prompt_logits=samples[0].prompt_logits,
        )

    def _completion(self, sample: Delta, failed: bool) -> CompletionOutput:
        logprobs, total = None, None
        if (top_k := self._request.params.logprobs) is not None:
            scores = sample.scores or TokenScores.zeros(0, top_k)
            prompt = self._request.prompt_token_ids
            logprobs = Logprobs(scores, prompt + sample.token_ids, len(prompt), self._tokenizer)
            total = float(scores.logprobs[:, 0].sum(dtype=float))
        return CompletionOutput(
            index=sample.index,
            text=sample.text,
            token_ids=list(sample.token_ids),
            cumulative_logprob=total,
            logprobs=logprobs,
            finish_reason=sample.finish_reason or ("error" if failed else None),
            stop_reason=sample.stop_reason,
            logits=sample.logits,
            num_draft_tokens=sample.num_drafted,
            num_accepted_tokens=sample.num_accepted,
        )
