"""Finds stop strings in text that arrives piece by piece."""

import re
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import cycle

from octavo.text.tokenizer import Tokenizer

_SURROGATES = range(0xD800, 0xE000)


class StopStrings:
    """Runs for every token of every sample, so it never loops over the stops in Python."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = tuple(sorted(stops))
        self._longest = max(map(len, stops), default=0)
        self._held = ""  # text that may be the start of a stop string

    def push(self, piece: str, may_stop: bool) -> tuple[str, str | None]:
        """The text that is safe to show, and the stop string that follows it, if one does."""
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
        return text.removesuffix(stop), stop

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


class HiddenTokens:
    """The special tokens in a request's stops, when `skip_special_tokens` keeps them from the text.

    In the text that is searched, a marker stands for each. It is a lone surrogate, which no token
    decodes to, so it can be taken out again.
    """

    def __init__(self, tokens: Mapping[int, str], stops: Sequence[str]) -> None:
        self.markers = dict(zip(tokens, map(chr, cycle(_SURROGATES)), strict=False))  # by token id
        self.stops = {stop: stop for stop in stops}  # each as it is searched for, and as given
        self._removal = dict.fromkeys(map(ord, self.markers.values()))
        longest_first = sorted(tokens, key=lambda token_id: -len(tokens[token_id]))
        for stop in stops:
            marked = stop
            for token_id in longest_first:
                marked = marked.replace(tokens[token_id], self.markers[token_id])
            self.stops[marked] = stop

    def unmarked(self, text: str) -> str:
        return text.translate(self._removal) if self._removal else text


@lru_cache(maxsize=64)
def hidden_tokens(tokenizer: Tokenizer, stops: tuple[str, ...], skip_special: bool) -> HiddenTokens:
    tokens = tokenizer.special_tokens_in("\0".join(stops)) if skip_special else {}
    return HiddenTokens(tokens, stops)


@lru_cache(maxsize=64)
def stop_pieces(
    tokenizer: Tokenizer, stops: tuple[str, ...], skip_special: bool
) -> dict[int, bytes]:
    """The bytes of each token that can overlap a stop string.

    A beam search must find stops inside the engine, which has no tokenizer. These are all it needs.
    """
    named_in_stops = hidden_tokens(tokenizer, stops, skip_special).markers
    pieces = dict(tokenizer.pieces)
    for token_id in named_in_stops if skip_special else tokenizer.special_ids:
        pieces[token_id] = tokenizer.token_bytes(token_id, first=False)

    encoded = [stop.encode(errors="surrogatepass") for stop in stops]
    longest_piece = max(map(len, pieces.values()))
    sizes = range(1, longest_piece + 1)
    prefixes = {stop[:size] for stop in encoded for size in sizes}
    suffixes = {stop[-size:] for stop in encoded for size in sizes}
    any_stop = re.compile(b"|".join(map(re.escape, encoded)))
    all_stops = b"\xff".join(encoded)  # UTF-8 never has this byte

    def can_overlap(piece: bytes) -> bool:
        if piece in all_stops or any_stop.search(piece):  # it is inside a stop, or holds one
            return True
        return any(piece[-n:] in prefixes or piece[:n] in suffixes for n in range(1, len(piece)))

    return {token_id: piece for token_id, piece in pieces.items() if can_overlap(piece)}
