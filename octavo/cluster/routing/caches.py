"""What a gateway believes that its replicas have cached."""

import numpy as np

from octavo.cluster.routing.info import RoutingInfo
from octavo.engine.cache.bloom_filter import MIN_BITS, unpack_bloom_filter

Columns = slice | list[int]

_HOST_HIT_VALUE = 0.75  # of a hit on the device, since it must be copied


class Caches:
    """Both tiers, with a column for each replica."""

    def __init__(self) -> None:
        self._device = _FilterTable()
        self._host = _FilterTable()
        self._has_host_tier = False

    def rearrange(self, count: int, new: list[int], old: list[int]) -> None:
        """The columns `old` become the columns `new`, and the others are empty."""
        self._device.rearrange(count, new, old)
        self._host.rearrange(count, new, old)

    def replace(self, column: int, device_filter: bytes, host_filter: bytes | None) -> None:
        self._device.replace(column, device_filter)
        if host_filter is not None:
            self._host.replace(column, host_filter)
            self._has_host_tier = True

    def assume(self, column: int, routing: RoutingInfo) -> None:
        """That it has this prompt, until the next `replace`."""
        self._device.add(column, routing.hashes)

    def uncached_tokens(self, routing: RoutingInfo, columns: Columns) -> np.ndarray:
        missing = self._device.lacks(routing.hashes, columns)
        num_hits = _blocks_before_a_miss(missing)
        if self._has_host_tier:
            missing &= self._host.lacks(routing.hashes, columns)
            num_host_hits = _blocks_before_a_miss(missing) - num_hits
            num_hits = num_hits + _HOST_HIT_VALUE * num_host_hits
        num_cached = (num_hits * routing.block_size).astype(int)
        uncached: np.ndarray = np.maximum(routing.num_tokens - num_cached, 0)
        return uncached


def _blocks_before_a_miss(missing: np.ndarray) -> np.ndarray:
    """From [blocks, columns] bool."""
    num_blocks = len(missing)
    blocks_to_end = np.arange(num_blocks, 0, -1, dtype=np.int32)[:, None]
    from_first_miss: np.ndarray = (missing * blocks_to_end).max(axis=0, initial=0)
    return num_blocks - from_first_miss


class _FilterTable:
    """Bloom filters side by side, so that one lookup reads the same bits of them all."""

    def __init__(self) -> None:
        # [the largest filter's bytes, replicas]
        self._bytes = np.zeros((MIN_BITS // 8, 0), np.uint8)

    def rearrange(self, count: int, new: list[int], old: list[int]) -> None:
        rearranged = np.zeros((len(self._bytes), count), np.uint8)
        rearranged[:, new] = self._bytes[:, old]
        self._bytes = rearranged

    def replace(self, column: int, packed: bytes) -> None:
        """Sizes are powers of two, so a repeated filter still has each of its keys' bits."""
        bloom_filter = unpack_bloom_filter(packed)
        if len(bloom_filter) > len(self._bytes):
            self._bytes = np.tile(self._bytes, (len(bloom_filter) // len(self._bytes), 1))
        self._bytes[:, column] = np.tile(bloom_filter, len(self._bytes) // len(bloom_filter))

    def add(self, column: int, hashes: np.ndarray) -> None:
        np.bitwise_or.at(self._bytes[:, column], *self._locate(hashes))

    def lacks(self, hashes: np.ndarray, columns: Columns) -> np.ndarray:
        """[blocks, columns] bool"""
        rows, masks = self._locate(hashes)
        missing: np.ndarray = (self._bytes[rows][:, columns] & masks[:, None]) == 0
        return missing

    def _locate(self, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows = (hashes >> 3) & (len(self._bytes) - 1)
        masks = (1 << (hashes & 7)).astype(np.uint8)
        return rows, masks
