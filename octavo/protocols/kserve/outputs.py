"""From deltas to output tensors."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from octavo.engine.limits import Limits
from octavo.engine.request import Delta
from octavo.engine.versions import StreamVersions
from octavo.protocols.kserve.contract import CACHE_STATS
from octavo.protocols.kserve.inputs import Inference

OutputTensors = dict[str, Any]  # of one reply, without their batch axis


@dataclass
class _Sample:
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    logits: list[np.ndarray] = field(default_factory=list)  # of the tokens that were not sent yet
    num_sent: int = 0
    finished: bool = False


class Replies:
    """Of one inference: one for all beams, one per sample, or when streaming one per delta."""

    def __init__(self, inference: Inference, limits: Limits) -> None:
        self.weight_version: str | None = None  # of the latest tokens
        self._versions = StreamVersions()
        self._inference = inference
        request = inference.request
        self._request = request
        self._limits = limits
        self._samples = [_Sample() for _ in range(request.params.n)]
        self._context_logits = np.zeros((0, limits.vocab_size), np.float32)
        self._num_cached = 0
        self._num_unfinished = len(self._samples)
        # NVIDIA's client stacks the last reply of each sample, so they must have one shape.
        self._is_stacked = request.params.n > 1 and not request.params.beam_width

    @property
    def finished(self) -> bool:
        return not self._num_unfinished

    def add(self, delta: Delta) -> Iterator[OutputTensors]:
        sample = self._samples[delta.index]
        self.weight_version = self._versions.label([delta])
        if delta.index == 0:
            self._num_cached = delta.num_cached_tokens
        if delta.prompt_logits is not None:
            self._context_logits = delta.prompt_logits
        count = len(delta.token_ids)
        if delta.stop_reason is not None:  # `end_id` is left out
            count -= 1
        # Stacked replies must have one shape, so in a stream each has the logits of one token.
        one_by_one = self._inference.streams and self._is_stacked and delta.logits is not None
        for position in range(count):
            if one_by_one and position > 0:
                yield self._reply([delta.index])
            sample.token_ids.append(delta.token_ids[position])
            if delta.scores is not None:
                sample.logprobs.append(float(delta.scores.logprobs[position, 0]))
            if delta.logits is not None:
                sample.logits.append(delta.logits[position])
        sample.finished = delta.finish_reason is not None
        if sample.finished:
            self._num_unfinished -= 1
        if self._request.params.beam_width:
            if self.finished:
                yield self._reply(list(range(len(self._samples))))
        elif sample.finished or self._inference.streams:
            yield self._reply([delta.index])

    def cut_short(self) -> Iterator[OutputTensors]:
        """After a stop, each unfinished sample ends with what it has."""
        for index, sample in enumerate(self._samples):
            if not sample.finished:
                last = Delta("", index, num_cached_tokens=self._num_cached, finish_reason="abort")
                yield from self.add(last)

    def _reply(self, indices: list[int]) -> OutputTensors:
        beams = [self._samples[index] for index in indices]
        reply = {name: self._tensor(name, beams, indices[0]) for name in self._inference.outputs}
        for beam in beams:
            beam.num_sent = len(beam.token_ids)
            beam.logits = []
        return reply

    def _tensor(self, name: str, beams: list[_Sample], index: int) -> Any:
        prompt = self._request.prompt_token_ids if self._inference.echoes_prompt else []
        stacked_length = self._limits.max_new_tokens(self._request) if self._is_stacked else 0
        match name:
            case "output_ids":
                return _padded([prompt + beam.token_ids[beam.num_sent :] for beam in beams], -1)
            case "sequence_length":
                return [len(prompt) + len(beam.token_ids) - beam.num_sent for beam in beams]
            case "cum_log_probs":
                return [sum(beam.logprobs) for beam in beams]
            case "output_log_probs":
                filler = 0 if self._is_stacked else -1
                return _padded([beam.logprobs for beam in beams], filler, stacked_length)
            case "generation_logits":
                length = min(stacked_length, 1) if self._inference.streams else stacked_length
                return _padded([beam.logits for beam in beams], 0, length, self._limits.vocab_size)
            case "context_logits":
                return self._context_logits
            case "sequence_index":
                return [index]
            case "batch_index":
                return [self._inference.batch_index]
        return [self._block_counts()[CACHE_STATS.index(name)]]

    def _block_counts(self) -> tuple[int, int, int]:
        """New, reused and all; samples share the prompt's full blocks."""
        limits = self._limits
        request = self._request
        shared, rest = divmod(len(request.prompt_token_ids), limits.block_size)
        total = shared + limits.blocks_for(len(request.encoder_token_ids))
        total += sum(limits.blocks_for(rest + len(each.token_ids)) for each in self._samples)
        reused = self._num_cached // limits.block_size  # a block that is reused in part is a copy
        if request.encoder_token_ids:
            reused = limits.blocks_for(self._num_cached)
        elif self._num_cached == len(request.prompt_token_ids) - 1:  # the last token always runs
            reused = shared
        return total - reused, reused, total


def _padded(rows: list[Any], filler: int, min_length: int = 0, *inner: int) -> np.ndarray:
    """[rows, length, *inner], with `filler` after the end of each row."""
    length = max(min_length, *map(len, rows))
    shape = (len(rows), length, *inner)
    array = np.full(shape, filler, np.float32 if inner else np.float64)  # exact for token ids
    for target, row in zip(array, rows, strict=True):
        if len(row):
            target[: len(row)] = row
    return array
