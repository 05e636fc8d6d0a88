"""Finds the cached block that begins most like some tokens, among those with the same parent."""

from bisect import bisect_left, insort
from typing import NamedTuple

import numpy as np

from octavo.engine.cache.keys import TOKEN_BYTES, Content


class Match(NamedTuple):
    length: int  # in tokens
    key: bytes


class Branches:
    """Siblings are kept sorted, so the longest common beginning is a neighbour's."""

    def __init__(self) -> None:
        self._children: dict[bytes, list[tuple[bytes, bytes]]] = {}  # tokens and key, by parent
        self._contents: dict[bytes, Content] = {}  # by key

    def add(self, key: bytes, content: Content) -> None:
        if key not in self._contents:
            self._contents[key] = content
            insort(self._children.setdefault(content.parent, []), (content.tokens, key))

    def content_of(self, key: bytes) -> Content | None:
        return self._contents.get(key)

    def discard(self, key: bytes) -> None:
        content = self._contents.pop(key, None)
        if content is None:
            return
        siblings = self._children[content.parent]
        del siblings[bisect_left(siblings, (content.tokens, key))]
        if not siblings:
            del self._children[content.parent]

    def nearest(self, content: Content) -> list[Match]:
        """The neighbours on either side that share a token, the longer match first."""
        siblings = self._children.get(content.parent, [])
        place = bisect_left(siblings, (content.tokens,))
        matches = []
        for tokens, key in siblings[max(place - 1, 0) : place + 1]:
            length = _common_bytes(tokens, content.tokens) // TOKEN_BYTES
            if length:
                matches.append(Match(length, key))
        return sorted(matches, reverse=True)

    def longest_beginning(self, content: Content) -> Match | None:
        """Among those whose tokens are all of `content`'s first ones."""
        siblings = self._children.get(content.parent, [])
        for end in range(len(content.tokens) if siblings else 0, 0, -TOKEN_BYTES):
            place = bisect_left(siblings, (content.tokens[:end],))
            for tokens, key in siblings[place : place + 1]:
                if tokens == content.tokens[:end]:
                    return Match(end // TOKEN_BYTES, key)
        return None


def _common_bytes(a: bytes, b: bytes) -> int:
    length = min(len(a), len(b))
    differs = np.frombuffer(a, np.uint8, length) != np.frombuffer(b, np.uint8, length)
    return int(differs.argmax()) if differs.any() else length
