"""Finds stop strings in text that arrives piece by piece."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from functools import lru_cache

from octavo.text.tokenizer import Tokenizer


class StopStrings:
    """Runs for every token of every sample, so it never loops over the stops in Python."""

    def __init__(self, stops: Sequence[str], include_stop: bool) -> None:
        self._stops = tuple(sorted(stops))
        self._longest = max(map(len, stops), default=0)
        self._include_stop = include_stop
        self._held = ""  # text that may be the start of a stop string

    def push(self, piece: str, may_stop: bool) -> tuple[str, str | None]:
        """The text that is safe to show, and the stop string that ended it, if one did."""
        text = self._held + piece
        if may_stop and self._stops:
            for end in range(len(self._held) + 1, len(text) + 1):
                if text.endswith(self._stops, 0, end):
                    return self._stop_at(text[:end])
        num_safe = self._start_of_partial_stop(text)
        self._held = text[num_safe:]
        return text[:num_safe], None

    def flush(self) -> str:
        held = self._held
        self._held = ""
        return held

    def _stop_at(self, text: str) -> tuple[str, str]:
        """`text` ends with a stop string. If with several, the longest counts."""
        stop = max(filter(text.endswith, self._stops), key=len)
        self._held = ""
        shown = text if self._include_stop else text.removesuffix(stop)
        return shown, stop

    def _start_of_partial_stop(self, text: str) -> int:
        """Where the longest suffix starts that more text could complete to a stop string."""
        earliest = max(len(text) - self._longest + 1, 0)
        for start in range(earliest, len(text)):
            suffix = text[start:]
            # If any longer stop starts with it, the next one in sorted order does.
            index = bisect_right(self._stops, suffix)
            if index < len(self._stops) and self._stops[index].startswith(suffix):
                return start
        return len(text)


@lru_cache(maxsize=64)
def stop_pieces(tokenizer: Tokenizer, stops: tuple[str, ...]) -> dict[int, bytes]:
    """The bytes of each token that can overlap a stop string.

    A beam search must find stops inside the engine, which has no tokenizer. These are all it needs.
    """
    encoded = [stop.encode(errors="surrogatepass") for stop in stops]
    longest_piece = max(map(len, tokenizer.pieces.values()))
    sizes = range(1, longest_piece + 1)
    prefixes = {stop[:size] for stop in encoded for size in sizes}
    suffixes = {stop[-size:] for stop in encoded for size in sizes}
    any_stop = re.compile(b"|".join(map(re.escape, encoded)))
    all_stops = b"\xff".join(encoded)  # UTF-8 never has this byte

    def can_overlap(piece: bytes) -> bool:
        if piece in all_stops or any_stop.search(piece):  # it is inside a stop, or holds one
            return True
        return any(piece[-n:] in prefixes or piece[:n] in suffixes for n in range(1, len(piece)))

    return {token_id: piece for token_id, piece in tokenizer.pieces.items() if can_overlap(piece)}
