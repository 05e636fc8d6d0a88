"""A cache's keys in 32 KiB or more, for routers: one bit per key, which keys may share.

A bit may be set for a key that is not cached, never the reverse. A prefix counts only up to its
first clear bit, so with two bits per key a hit is overstated by less than a block on average.
"""

import zlib
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

MIN_BITS = 2**18
_MAX_BITS = 2**22  # it is sent twice a second
_BITS_PER_KEY = 2


def key_hashes(keys: Sequence[bytes]) -> np.ndarray:
    """The first four of each key's 16 bytes. A key's bit is this, modulo the filter's size."""
    return np.frombuffer(b"".join(keys), "<u4")[::4].astype(np.intp)


def unpack_bloom_filter(packed: bytes) -> np.ndarray:
    """[bits / 8] uint8, with bit i at `1 << i % 8` of byte `i // 8`."""
    return np.frombuffer(zlib.decompress(packed), np.uint8)


class BloomFilter:
    """It doubles its size whenever it has too many keys."""

    def __init__(self) -> None:
        self._counts = np.zeros(MIN_BITS, np.uint16).data  # a memoryview indexes faster
        self._references: dict[bytes, int] = {}  # from the key's own block, and from its children
        self._parents: dict[bytes, bytes] = {}

    def add(self, key: bytes, ancestors: Iterable[bytes] = ()) -> None:
        """`ancestors`, nearest first, stay in the filter for as long as `key` does.

        A model with only sliding windows can resume a prompt whose first blocks were evicted, but
        a router would stop counting at their bits.
        """
        if not self._retain(key):
            return
        for parent in ancestors:
            self._parents[key] = parent
            if not self._retain(parent):
                return
            key = parent

    def remove(self, key: bytes) -> None:
        while self._release(key) and key in self._parents:
            key = self._parents.pop(key)

    def ancestors_of(self, key: bytes) -> Iterator[bytes]:
        while key in self._parents:
            key = self._parents[key]
            yield key

    def packed(self) -> bytes:
        while len(self._counts) < min(_BITS_PER_KEY * len(self._references), _MAX_BITS):
            self._double()
        bits = np.packbits(np.asarray(self._counts) > 0, bitorder="little")
        return zlib.compress(bits.tobytes(), 1)

    def _double(self) -> None:
        size = 2 * len(self._counts)
        hashes = np.frombuffer(b"".join(key[:4] for key in self._references), "<u4")
        self._counts = np.bincount(hashes % size, minlength=size).astype(np.uint16).data

    def _bit_index(self, key: bytes) -> int:
        return int.from_bytes(key[:4], "little") % len(self._counts)

    def _retain(self, key: bytes) -> bool:
        """Returns whether the key is new."""
        if key in self._references:
            self._references[key] += 1
            return False
        self._references[key] = 1
        self._counts[self._bit_index(key)] += 1
        return True

    def _release(self, key: bytes) -> bool:
        """Returns whether the key is gone."""
        remaining = self._references.pop(key) - 1
        if remaining:
            self._references[key] = remaining
            return False
        self._counts[self._bit_index(key)] -= 1
        return True
