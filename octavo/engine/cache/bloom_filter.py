"""A cache's keys in a fixed 32 KiB, for routers: one bit per key, which keys may share.

A bit may be set for a key that is not cached, never the reverse. A prefix counts only up to its
first clear bit, so even a Bloom filter of 100,000 keys overstates a hit by half a block on average.
"""

import zlib
from collections.abc import Sequence

import numpy as np

BLOOM_BITS = 2**18


def bit_indices(keys: Sequence[bytes]) -> np.ndarray:
    return (np.frombuffer(b"".join(keys), "<u4")[::4] % BLOOM_BITS).astype(np.intp)


def unpack_bloom_filter(packed: bytes) -> np.ndarray:
    """[BLOOM_BITS / 8] uint8, with bit i at `1 << i % 8` of byte `i // 8`."""
    return np.frombuffer(zlib.decompress(packed), np.uint8)


class BloomFilter:
    def __init__(self) -> None:
        self._counts = np.zeros(BLOOM_BITS, np.uint16).data  # a memoryview indexes faster

    def add(self, key: bytes, count: int) -> None:
        self._counts[int.from_bytes(key[:4], "little") % BLOOM_BITS] += count

    def packed(self) -> bytes:
        bits = np.packbits(np.asarray(self._counts) > 0, bitorder="little")
        return zlib.compress(bits.tobytes(), 1)
