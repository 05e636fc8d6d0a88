"""The LoRA slots on the device, across all of a model's projections."""

from collections.abc import Mapping

import numpy as np

from octavo.engine.adapters import Adapter, split_layer
from octavo.engine.layers.projection import LoraSite


class AdapterSlots:
    def __init__(self, sites: Mapping[str, LoraSite], count: int) -> None:
        self._sites = sites
        self._count = count

    def load(self, slot: int, adapter: Adapter) -> bool:
        """Returns whether any bank has moved, which invalidates captured graphs."""
        assert adapter.weights is not None
        moved = False
        for name, site in self._sites.items():
            old_bank = site.bank
            site.load(slot, self._count, adapter.weights.get(name))
            if site.bank is not old_bank:
                moved = True
        return moved

    def blank(self, rank: int) -> Adapter:
        """An adapter of zeros for the warm-up. It targets each kind of projection in one layer."""
        pairs = {}
        for family, (num_layers, inputs, outputs) in self.shapes().items():
            name = family.format(num_layers - 1)
            pairs[name] = (np.zeros((rank, inputs)), np.zeros((outputs, rank)))
        return Adapter.of(pairs, "adapter")

    def clear(self) -> None:
        for site in self._sites.values():
            site.bank = None

    def shapes(self) -> dict[str, list[int]]:
        """Like `Adapter.shapes`: each family's number of layers, inputs and outputs."""
        shapes = {}
        for name, site in self._sites.items():  # in layer order, so the last layer's entry stays
            family, layer = split_layer(name)
            shapes[family] = [layer + 1, site.inputs, site.outputs]
        return shapes
