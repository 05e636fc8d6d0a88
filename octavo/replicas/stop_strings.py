"""Finds stop strings in text that arrives piece by piece."""

import re
from collections.abc import Sequence
from functools import lru_cache

from octavo.replicas.tokenizer import Tokenizer


class StopStrings:
    def __init__(self, stops: Sequence[str], include_stop: bool) -> None:
        self._stops = stops
        self._include_stop = include_stop
        self._held = ""

    def push(self, piece: str, may_stop: bool) -> tuple[str, str | None]:
        """The text that is safe to show, and the stop string that ended it, if one did."""
        text = self._held + piece
        matches = [
            (start + len(stop), start, stop)
            for stop in self._stops
            if may_stop and (start := text.find(stop, max(len(self._held) - len(stop) + 1, 0))) >= 0
        ]
        if matches:
            end, start, stop = min(matches)
            self._held = ""
            return text[: end if self._include_stop else start], stop
        safe = min((_possible_start(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe], None

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _possible_start(text: str, stop: str) -> int:
    """Where the longest ending of `text` starts that more text could turn into `stop`."""
    start = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start


@lru_cache(maxsize=64)
def stop_pieces(tokenizer: Tokenizer, stops: tuple[str, ...]) -> dict[int, bytes]:
    """The tokens that can overlap a stop string: all that a beam search needs to find one."""
    encoded = [stop.encode(errors="surrogatepass") for stop in stops]
    sizes = range(1, max(map(len, tokenizer.pieces.values())) + 1)
    heads = {stop[:size] for stop in encoded for size in sizes}
    tails = {stop[-size:] for stop in encoded for size in sizes}
    any_stop, all_stops = re.compile(b"|".join(map(re.escape, encoded))), b"\xff".join(encoded)
    return {
        token_id: piece
        for token_id, piece in tokenizer.pieces.items()
        if piece in all_stops
        or any_stop.search(piece)
        or any(piece[-n:] in heads or piece[:n] in tails for n in range(1, len(piece)))
    }
