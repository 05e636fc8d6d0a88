"""The adapters that are on the device."""

from collections.abc import Mapping
from operator import is_not

import numpy as np

from octavo.engine.adapters import Adapter, split_layer
from octavo.engine.layers.projection import LoraSite


class AdapterSlots:
    def __init__(self, sites: Mapping[str, LoraSite], count: int) -> None:
        self._sites = sites
        self._count = count

    def load(self, slot: int, adapter: Adapter) -> bool:
        """Returns whether any bank is new, which leaves captured graphs behind."""
        assert adapter.weights is not None
        before = [site.bank for site in self._sites.values()]
        for name, site in self._sites.items():
            site.load(slot, self._count, adapter.weights.get(name))
        return any(map(is_not, before, (site.bank for site in self._sites.values())))

    def blank(self, rank: int) -> Adapter:
        """One that changes nothing, and adapts each kind of projection in one layer."""
        pairs = {
            family.format(layers - 1): (np.zeros((rank, inputs)), np.zeros((outputs, rank)))
            for family, (layers, inputs, outputs) in self.shapes().items()
        }
        return Adapter.of(pairs, "adapter")

    def clear(self) -> None:
        for site in self._sites.values():
            site.bank = None

    def shapes(self) -> dict[str, list[int]]:
        """Like `Adapter.shapes`. Sites are in the order of their layers, so the last one counts."""
        layers = ((*split_layer(name), site) for name, site in self._sites.items())
        return {family: [layer + 1, site.inputs, site.outputs] for family, layer, site in layers}
