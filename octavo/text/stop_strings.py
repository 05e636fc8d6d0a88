"""Finds stop strings in text that arrives piece by piece."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from functools import lru_cache

from octavo.text.tokenizer import Tokenizer


class StopStrings:
    """No step loops over the stops in Python: it runs for every token of every sample."""

    def __init__(self, stops: Sequence[str], include_stop: bool) -> None:
        self._stops = tuple(sorted(stops))
        self._longest = max(map(len, stops), default=0)
        self._include_stop = include_stop
        self._held = ""

    def push(self, piece: str, may_stop: bool) -> tuple[str, str | None]:
        """The text that is safe to show, and the stop string that ended it, if one did."""
        text = self._held + piece
        if may_stop and self._stops:
            for end in range(len(self._held) + 1, len(text) + 1):
                if text.endswith(self._stops, 0, end):
                    return self._stop_at(text[:end])
        starts = range(max(len(text) - self._longest + 1, 0), len(text))
        safe = next((start for start in starts if self._begins_a_stop(text[start:])), len(text))
        self._held = text[safe:]
        return text[:safe], None

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _stop_at(self, text: str) -> tuple[str, str]:
        stop = max(filter(text.endswith, self._stops), key=len)
        self._held = ""
        return text if self._include_stop else text.removesuffix(stop), stop

    def _begins_a_stop(self, ending: str) -> bool:
        """If any longer stop starts with it, the next one in sorted order does."""
        place = bisect_right(self._stops, ending)
        return place < len(self._stops) and self._stops[place].startswith(ending)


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
