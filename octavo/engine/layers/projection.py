"""A matrix product inside a block, with the LoRA updates that each token asks for."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from octavo.engine.layers.batch import Batch
from octavo.kernels.collectives import Group
from octavo.kernels.interface import RANK_TILE, Kernels, Linear, LoraBank


@dataclass
class LoraSite:
    """One stored projection. It takes no memory until an adapter targets it."""

    inputs: int  # of the whole weight, like the next
    outputs: int
    own_inputs: slice  # on this rank, like the next
    own_outputs: list[slice]
    columns: slice  # where those outputs lie in the product, which may fuse several sites
    dtype: torch.dtype
    device: torch.device
    bank: LoraBank | None = None

    def load(self, slot: int, num_slots: int, pair: list[np.ndarray] | None) -> None:
        if pair is None:
            if self.bank is not None:
                self.bank.ranks[slot].fill_(0)
            return
        a = torch.tensor(pair[0][:, self.own_inputs].T)
        b = torch.tensor(np.concatenate([pair[1][rows] for rows in self.own_outputs]).T)
        rank = len(b)
        if self.bank is None or self.bank.b.shape[1] < rank:
            self.bank = self._grown(
                num_slots, len(a), -(-rank // RANK_TILE) * RANK_TILE, b.shape[1]
            )
        self.bank.a[slot], self.bank.b[slot] = 0, 0
        self.bank.a[slot, :, :rank], self.bank.b[slot, :rank] = a, b
        self.bank.ranks[slot].fill_(rank)

    def _grown(self, num_slots: int, inputs: int, rank: int, outputs: int) -> LoraBank:
        a = torch.zeros(num_slots, inputs, rank, dtype=self.dtype, device=self.device)
        b = a.new_zeros(num_slots, rank, outputs)
        if (old := self.bank) is None:
            return LoraBank(a, b, a.new_zeros(num_slots, dtype=torch.int32))
        a[:, :, : old.a.shape[2]], b[:, : old.b.shape[1]] = old.a, old.b
        return LoraBank(a, b, old.ranks)


@dataclass(frozen=True, slots=True)
class Projection:
    kernels: Kernels
    linear: Linear
    sites: list[LoraSite]
    summed_over: Group | None = None  # if ranks divide the inputs, each has a part of every sum

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        out = self.linear(x)
        if batch.adapter_slots is not None:
            for site in self.sites:
                if site.bank is not None:
                    self.kernels.add_lora(out[:, site.columns], x, site.bank, batch.adapter_slots)
        return out if self.summed_over is None else self.summed_over.sum(out)
