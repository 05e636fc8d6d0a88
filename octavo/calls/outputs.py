"""What the Python API returns."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from octavo.calls.logprobs import Logprobs
from octavo.engine.request import Delta, FinishReason, Request
from octavo.engine.scores import TokenScores
from octavo.engine.versions import VersionHistory, VersionSpan, newest_version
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
    weight_versions: list[VersionSpan] = field(default_factory=list, compare=False)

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
    weight_version: str | None = field(default=None, compare=False)  # the newest of its samples'


def request_output(
    request: Request,
    deltas: Iterable[Delta],
    prompt: str | None = None,
    tokenizer: Tokenizer | None = None,
    failure: Exception | None = None,
) -> RequestOutput:
    """`deltas` has one for each sample that has begun, with all of its output so far."""
    if not request.params.detokenize:
        tokenizer = None
    samples = [Delta(request.request_id, index) for index in range(request.params.n)]
    for delta in deltas:
        samples[delta.index] = delta
    outputs = [_completion(request, sample, tokenizer) for sample in samples]
    if failure is not None:
        for output in outputs:
            output.finish_reason = output.finish_reason or "error"

    first = samples[0]  # the one that reports on the prompt
    prompt_logprobs = None
    if first.prompt_scores is not None:
        prompt_logprobs = Logprobs(first.prompt_scores, request.prompt_token_ids, 0, tokenizer)
    return RequestOutput(
        request_id=request.request_id,
        prompt=prompt,
        prompt_token_ids=request.input_token_ids,
        prompt_logprobs=prompt_logprobs,
        outputs=outputs,
        finished=all(output.finished() for output in outputs),
        num_cached_tokens=first.num_cached_tokens,
        decoder_prompt_token_ids=request.prompt_token_ids if request.encoder_token_ids else None,
        error=None if failure is None else str(failure),
        prompt_logits=first.prompt_logits,
        weight_version=newest_version(samples),
    )


def _completion(request: Request, sample: Delta, tokenizer: Tokenizer | None) -> CompletionOutput:
    logprobs = None
    cumulative_logprob = None
    top_k = request.params.logprobs
    if top_k is not None:
        scores = sample.scores or TokenScores.zeros(0, top_k)
        prompt = request.prompt_token_ids
        logprobs = Logprobs(scores, prompt + sample.token_ids, len(prompt), tokenizer)
        cumulative_logprob = float(scores.logprobs[:, 0].sum(dtype=float))
    return CompletionOutput(
        index=sample.index,
        text=sample.text,
        token_ids=list(sample.token_ids),
        cumulative_logprob=cumulative_logprob,
        logprobs=logprobs,
        finish_reason=sample.finish_reason,
        stop_reason=sample.stop_reason,
        logits=sample.logits,
        num_draft_tokens=sample.num_drafted,
        num_accepted_tokens=sample.num_accepted,
        weight_versions=VersionHistory([sample]).spans(),
    )
