"""Turns what pooling requests return into embeddings, probabilities and scores."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from octavo.calls.call import Update
from octavo.calls.pooling_outputs import PoolingRequestOutput
from octavo.engine.pooling import PoolingActivation
from octavo.engine.request import Delta, Request
from octavo.engine.versions import newest_version

T = TypeVar("T")

_SMALLEST_NORM = 1e-12  # as torch's


@dataclass(frozen=True)
class PoolingJob:
    """One result, from one request; or the cosine of two."""

    requests: list[Request]
    shape: tuple[int, ...]  # of a request's output, once it is cut
    activation: PoolingActivation

    def values(self, deltas: Mapping[str, Delta]) -> np.ndarray:
        """`deltas` are by request id."""
        outputs = [self._activated(deltas[request.request_id]) for request in self.requests]
        if len(outputs) == 1:
            return outputs[0].astype(np.float32)
        query, document = outputs  # normalized, so their dot product is the cosine
        cosine: np.ndarray = (query * document).sum(keepdims=True)
        return cosine.astype(np.float32)

    def output(
        self, deltas: Mapping[str, Delta], wrap: Callable[[np.ndarray], T]
    ) -> PoolingRequestOutput[T]:
        own = [deltas[request.request_id] for request in self.requests]
        return PoolingRequestOutput(
            self.requests[-1].request_id,
            wrap(self.values(deltas)),
            [token_id for request in self.requests for token_id in request.prompt_token_ids],
            sum(delta.num_cached_tokens for delta in own),
            error=next((delta.error for delta in own if delta.error), None),
            weight_version=newest_version(own),
        )

    def _activated(self, delta: Delta) -> np.ndarray:
        if delta.pooled is None:
            return np.full(self.shape, np.nan)
        x = delta.pooled[..., : self.shape[-1]].astype(np.float64)
        match self.activation:
            case "normalize":
                x /= np.linalg.norm(x, axis=-1, keepdims=True).clip(_SMALLEST_NORM)
            case "softmax":
                x = np.exp(x - np.logaddexp.reduce(x, axis=-1, keepdims=True))
            case "sigmoid":
                x = np.exp(-np.logaddexp(0, -x))
        return x


def requests_of(jobs: Sequence[PoolingJob]) -> list[Request]:
    """Each once: the cosines of one query share its request."""
    return list({each.request_id: each for job in jobs for each in job.requests}.values())


def pooled_deltas(requests: list[Request], whole: Update) -> dict[str, Delta]:
    """From the whole output of a call that made these requests."""
    whole.check_one_version("these inputs were being pooled")
    return {requests[index].request_id: delta for index, delta in whole.deltas}
