"""Adds text to a request's deltas, and ends its samples at stop strings."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from octavo.engine.request import Delta, Request
from octavo.engine.scores import TokenScores
from octavo.engine.versions import VersionHistory
from octavo.text.detokenizer import Detokenizer
from octavo.text.stop_strings import StopStrings, hidden_tokens
from octavo.text.tokenizer import Tokenizer


class TextStream:
    """`abort(request_id, index)` tells the engine about a stop that it cannot see itself."""

    def __init__(
        self, request: Request, tokenizer: Tokenizer | None, abort: Callable[[str, int], None]
    ) -> None:
        params = request.params
        self._abort = abort
        samples = request.samples
        self.unfinished = set(samples)
        self._texts: dict[int, _SampleText] = {}
        if tokenizer is not None and (params.detokenize or params.stop):
            self._texts = {index: _SampleText(request, tokenizer) for index in samples}
            # Replaying what was delivered before a failover leaves the same text held back.
            for index, token_ids in samples.items():
                for token_id in token_ids:
                    self._texts[index].annotate(Delta(request.request_id, index, [token_id]))

    def push(self, delta: Delta) -> bool:
        """Complete a delta in place. False if it is stale: the engine may run ahead of an abort."""
        if delta.index not in self.unfinished:
            if delta.error is None or not self.unfinished:
                return False
            delta.index = min(self.unfinished)  # a failure ends the other samples too
        ended_in_engine = delta.finish_reason is not None
        if self._texts:
            self._texts[delta.index].annotate(delta)
        if delta.error is not None:
            self.unfinished.clear()
        elif delta.finish_reason is not None:
            self.unfinished.remove(delta.index)
            if not ended_in_engine:
                self._abort(delta.request_id, delta.index)
        return True


class _SampleText:
    def __init__(self, request: Request, tokenizer: Tokenizer) -> None:
        params = request.params
        self._params = params
        self._detokenizer = Detokenizer(
            tokenizer, request.prompt_token_ids, params.skip_special_tokens, request.marker_ids
        )
        stops = tuple(params.stop or ())
        self._hidden = hidden_tokens(tokenizer, stops, params.skip_special_tokens)
        self._stops = StopStrings(list(self._hidden.stops))
        self._num_tokens = 0

    def annotate(self, delta: Delta) -> None:
        """Add the delta's text, and end it at a stop string. It has at most one token."""
        self._num_tokens += len(delta.token_ids)
        if delta.finish_reason != "stop":
            piece = "".join(map(self._piece, delta.token_ids))
        elif self._params.include_stop_str_in_output:
            piece = "".join(map(self._detokenizer.push, delta.token_ids))
        else:
            piece = ""
        if delta.finish_reason is not None:
            piece += self._detokenizer.flush()
        text, stop = self._stops.push(piece, may_stop=self._num_tokens > self._params.min_tokens)
        if stop is not None:
            delta.finish_reason = "stop"
            delta.stop_reason = self._hidden.stops[stop]
            if self._params.include_stop_str_in_output:
                text += delta.stop_reason
        elif delta.finish_reason is not None:
            text += self._stops.flush()
        if self._params.detokenize:
            delta.text = self._hidden.unmarked(text)

    def _piece(self, token_id: int) -> str:
        return self._hidden.markers.get(token_id) or self._detokenizer.push(token_id)


def coalesce(deltas: Iterable[Delta]) -> list[Delta]:
    """One delta per sample, from any number of one request's."""
    by_index: dict[int, list[Delta]] = {}
    for delta in deltas:
        by_index.setdefault(delta.index, []).append(delta)
    return list(map(joined, by_index.values()))


def joined(parts: list[Delta]) -> Delta:
    """One sample's deltas as one."""
    if len(parts) == 1:
        return parts[0]
    first = parts[0]
    scores = [part.scores for part in parts if part.scores is not None]
    logits = [part.logits for part in parts if part.logits is not None]
    whole = replace(
        parts[-1],
        token_ids=[token_id for part in parts for token_id in part.token_ids],
        scores=TokenScores.join(scores) if scores else None,
        logits=np.concatenate(logits) if logits else None,
        prompt_scores=first.prompt_scores,
        prompt_logits=first.prompt_logits,
        pooled=first.pooled,
        num_cached_tokens=first.num_cached_tokens,
        num_drafted=sum(part.num_drafted for part in parts),
        num_accepted=sum(part.num_accepted for part in parts),
        text="".join(part.text for part in parts),
    )
    has_one_version = first.weight_serial == whole.weight_serial and not first.earlier_versions
    if not has_one_version or whole.weight_version is None:  # a caller's abort has none
        VersionHistory(parts).stamp(whole)
    return whole
