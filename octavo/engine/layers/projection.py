"""A matrix product inside a block, with the LoRA updates that each token asks for."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from octavo.engine.layers.batch import Batch, Layer
from octavo.kernels.collectives import Group
from octavo.kernels.interface import Kernels, LoraBank


@dataclass
class LoraSite:
    """Where LoRA applies to one stored projection. `AdapterSlots` gives it its bank."""

    inputs: int  # of the whole weight
    outputs: int  # of the whole weight
    input_shard: slice  # this rank's inputs
    output_shards: list[slice]  # this rank's outputs
    columns: slice  # where those outputs lie in the product, which may fuse several sites
    dtype: torch.dtype
    device: torch.device
    bank: LoraBank | None = None


@dataclass(frozen=True, slots=True)
class Projection:
    kernels: Kernels
    linear: Layer
    sites: list[LoraSite]
    summed_over: Group | None = None  # if row-parallel, each rank computes only a partial sum

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        out = self.linear(x)
        if batch.adapter_slots is not None:
            for site in self.sites:
                if site.bank is not None:
                    self.kernels.add_lora(out[:, site.columns], x, site.bank, batch.adapter_slots)
        return out if self.summed_over is None else self.summed_over.sum(out)


def side_by_side(products: Sequence[Layer]) -> Layer:
    """Their outputs, as if one fused product had made them."""
    if len(products) == 1:
        return products[0]
    return lambda x: torch.cat([product(x) for product in products], dim=1)
