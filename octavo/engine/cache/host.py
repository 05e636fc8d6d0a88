"""The host tier: a second LRU under the same keys, for what the device's pool evicts."""

from collections.abc import Iterable

from octavo.engine.cache.pool import BlockPool
from octavo.engine.step import HostCopies


class HostTier:
    """A block that was loaded stays here too, so evicting it again copies nothing.

    A step makes its stores before it computes. That is never too early: a block that the step
    writes is held by a sequence, and so cannot have been evicted.
    """

    def __init__(self, device: BlockPool, num_blocks: int) -> None:
        self.pool = BlockPool(num_blocks)
        self.num_loaded = 0  # blocks, ever
        self._device = device
        self._copies = HostCopies()
        self._held: list[int] = []  # the sources of this step's loads
        if num_blocks:
            device.on_eviction = self._store

    def hold(self, keys: Iterable[bytes]) -> None:
        """Before the device allocates anything, since its evictions could displace these."""
        self._held += self.pool.acquire_prefix(keys)

    def load(self, key: bytes) -> int:
        """Of a key that is held. Returns a block of the device, which the caller now holds."""
        [block] = self._device.allocate(1)
        self.load_into(block, key)
        self._device.publish_from(self.pool, self.pool.block_of(key), block)
        return block

    def load_into(self, block: int, key: bytes) -> None:
        """The same for a block that stays private, since its sequence writes the rest of it."""
        self._copies.loads[block] = self.pool.block_of(key)
        self.num_loaded += 1

    def is_loading(self, key: bytes) -> bool:
        """Of a key that the device has."""
        return self._device.block_of(key) in self._copies.loads

    def end_step(self) -> HostCopies | None:
        """The step must make them."""
        copies = self._copies
        if not copies.stores and not copies.loads:
            return None
        self.pool.release(self._held)
        self._held = []
        self._copies = HostCopies()
        return copies

    def _store(self, source: int) -> None:
        blocks = self.pool.acquire_prefix(self._device.keys_of(source)[-1:])
        if not blocks:
            if not self.pool.num_free:  # this step loads all that there is
                return
            blocks = self.pool.allocate(1)
            self._copies.stores[blocks[0]] = source
        self.pool.publish_from(self._device, source, blocks[0])
        self.pool.release(blocks)
