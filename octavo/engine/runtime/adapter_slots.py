"""The LoRA slots on the device, across all of a model's projections."""

import math
from collections.abc import Mapping

import numpy as np

from octavo.engine.adapters import Adapter, split_layer
from octavo.engine.layers.projection import LoraSite
from octavo.engine.runtime.transfer import upload
from octavo.kernels.interface import RANK_TILE, Kernels, LoraBank, LoraSpec


class AdapterSlots:
    """A bank has room for the largest rank, so it never moves.

    A GPU reserves them all before its graphs are captured. A CPU allocates one when an adapter
    first targets its projection, and touches only the slots that are used.
    """

    def __init__(self, kernels: Kernels, count: int, max_rank: int, enabled: bool) -> None:
        self._sites: Mapping[str, LoraSite] = {}
        self._is_wanted = enabled
        self._kernels = kernels
        self.count = count
        self._max_rank = max_rank

    @property
    def enabled(self) -> bool:
        return bool(self._sites)

    @property
    def num_bytes(self) -> int:
        banks = [site.bank for site in self._sites.values() if site.bank is not None]
        return sum(bank.a.nbytes + bank.b.nbytes for bank in banks)

    def attach(self, sites: Mapping[str, LoraSite]) -> None:
        """To a new model, whose slots are all empty."""
        if self._is_wanted:
            self._sites = sites

    def reserve(self, count: int) -> None:
        """That many empty slots, instead of those that there were."""
        self.release()
        self.count = count
        for site in self._sites.values():
            self._bank_of(site)

    def release(self) -> None:
        for site in self._sites.values():
            site.bank = None

    def needs_new_bank(self, adapter: Adapter) -> bool:
        assert adapter.weights is not None
        sites = self._sites.items()
        return any(site.bank is None and name in adapter.weights for name, site in sites)

    def load(self, slot: int, adapter: Adapter) -> None:
        """In place, and without waiting for the device."""
        assert adapter.weights is not None
        for name, site in self._sites.items():
            if name in adapter.weights:
                self._write(site, slot, *adapter.weights[name])
            elif site.bank is not None:
                site.bank.ranks[slot].zero_()

    def blank(self, rank: int | None = None) -> Adapter:
        """An adapter of zeros for the warm-up. It targets each kind of projection in one layer."""
        rank = rank or self._max_rank
        pairs = {}
        for family, (num_layers, inputs, outputs) in self.shapes().items():
            name = family.format(num_layers - 1)
            pairs[name] = (np.zeros((rank, inputs)), np.zeros((outputs, rank)))
        return Adapter.of(pairs, "adapter")

    def shapes(self) -> dict[str, list[int]]:
        """Like `Adapter.shapes`: each family's number of layers, inputs and outputs."""
        shapes = {}
        for name, site in self._sites.items():  # in layer order, so the last layer's entry stays
            family, layer = split_layer(name)
            shapes[family] = [layer + 1, site.inputs, site.outputs]
        return shapes

    def irregular(self) -> dict[str, list[int]]:
        """The projections that `shapes` gets wrong, with their inputs and outputs if they exist."""
        found = {}
        for family, (num_layers, *usual) in self.shapes().items():
            for name in map(family.format, range(num_layers)):
                site = self._sites.get(name)
                own = [] if site is None else [site.inputs, site.outputs]
                if own != usual:
                    found[name] = own
        return found

    def _bank_of(self, site: LoraSite) -> LoraBank:
        if site.bank is None:
            inputs = len(range(site.inputs)[site.input_shard])
            outputs = sum(len(range(site.outputs)[rows]) for rows in site.output_shards)
            rank = _padded(self._max_rank)
            spec = LoraSpec(self.count, inputs, rank, outputs, site.dtype, site.device)
            site.bank = self._kernels.allocate_lora(spec)
        return site.bank

    def _write(self, site: LoraSite, slot: int, a: np.ndarray, b: np.ndarray) -> None:
        """`a` is the whole [rank, in], and `b` the whole [out, rank]."""
        bank = self._bank_of(site)
        rank = len(a)
        own_a = upload(a[:, site.input_shard], site.device)
        own_b = upload(np.concatenate([b[rows] for rows in site.output_shards]), site.device)
        bank.a[slot, :, :rank] = own_a.to(site.dtype).T  # a CPU's bank may be wider
        bank.b[slot, :rank] = own_b.to(site.dtype).T
        if rank % RANK_TILE:
            bank.a[slot, :, rank : _padded(rank)].zero_()
            bank.b[slot, rank : _padded(rank)].zero_()
        bank.ranks[slot].fill_(rank)


def _padded(rank: int) -> int:
    return math.ceil(rank / RANK_TILE) * RANK_TILE
