"""Logprobs as arrays. Objects and strings are made from them only when somebody reads them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, slots=True)
class TokenScores:
    """One row per position. Column 0 is the actual token; the best alternatives follow in order."""

    token_ids: np.ndarray  # [positions, 1 + top_k] int32
    logprobs: np.ndarray  # [positions, 1 + top_k] float32
    ranks: np.ndarray  # [positions] int32, of the actual token, from 1

    @staticmethod
    def zeros(positions: int, top_k: int) -> "TokenScores":
        size = (positions, 1 + top_k)
        return TokenScores(
            np.zeros(size, np.int32), np.zeros(size, np.float32), np.zeros(positions, np.int32)
        )

    @staticmethod
    def join(parts: Sequence["TokenScores"]) -> "TokenScores":
        return TokenScores(
            np.concatenate([part.token_ids for part in parts]),
            np.concatenate([part.logprobs for part in parts]),
            np.concatenate([part.ranks for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.ranks)

    @property
    def top_k(self) -> int:
        return self.token_ids.shape[1] - 1

    def view(self, start: int, end: int, top_k: int) -> "TokenScores":
        cells = np.s_[start:end, : 1 + top_k]
        return TokenScores(self.token_ids[cells], self.logprobs[cells], self.ranks[start:end])

    def write(self, start: int, source: "TokenScores") -> None:
        rows = slice(start, start + len(source))
        self.token_ids[rows] = source.token_ids
        self.logprobs[rows] = source.logprobs
        self.ranks[rows] = source.ranks
