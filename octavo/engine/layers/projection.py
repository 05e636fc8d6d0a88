"""A matrix product inside a block, with the LoRA updates that each token asks for."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from octavo.engine.layers.batch import Batch
from octavo.kernels.collectives import Group
from octavo.kernels.interface import RANK_TILE, Kernels, Linear, LoraBank


@dataclass
class LoraSite:
    """Where LoRA applies to one stored projection. It takes no memory until it is targeted."""

    inputs: int  # of the whole weight
    outputs: int  # of the whole weight
    input_shard: slice  # this rank's inputs
    output_shards: list[slice]  # this rank's outputs
    columns: slice  # where those outputs lie in the product, which may fuse several sites
    dtype: torch.dtype
    device: torch.device
    bank: LoraBank | None = None

    def load(self, slot: int, num_slots: int, pair: list[np.ndarray] | None) -> None:
        """`pair` is an adapter's whole a [rank, in] and b [out, rank], if it targets this site."""
        if pair is None:
            if self.bank is not None:
                self.bank.ranks[slot].fill_(0)
            return
        whole_a, whole_b = pair
        a = torch.tensor(whole_a[:, self.input_shard].T)  # [in, rank]
        b = torch.tensor(np.concatenate([whole_b[rows] for rows in self.output_shards]).T)
        rank, outputs = b.shape
        if self.bank is None or self.bank.b.shape[1] < rank:
            self.bank = self._larger_bank(num_slots, len(a), rank, outputs)
        self.bank.a[slot] = 0
        self.bank.b[slot] = 0
        self.bank.a[slot, :, :rank] = a
        self.bank.b[slot, :rank] = b
        self.bank.ranks[slot].fill_(rank)

    def _larger_bank(self, num_slots: int, inputs: int, rank: int, outputs: int) -> LoraBank:
        """One with room for `rank`, which keeps the adapters that are loaded."""
        padded_rank = math.ceil(rank / RANK_TILE) * RANK_TILE
        a = torch.zeros(num_slots, inputs, padded_rank, dtype=self.dtype, device=self.device)
        b = a.new_zeros(num_slots, padded_rank, outputs)
        if self.bank is None:
            return LoraBank(a, b, ranks=a.new_zeros(num_slots, dtype=torch.int32))
        old_rank = self.bank.b.shape[1]
        a[:, :, :old_rank] = self.bank.a
        b[:, :old_rank] = self.bank.b
        return LoraBank(a, b, self.bank.ranks)


@dataclass(frozen=True, slots=True)
class Projection:
    kernels: Kernels
    linear: Linear
    sites: list[LoraSite]
    summed_over: Group | None = None  # if row-parallel, each rank computes only a partial sum

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        out = self.linear(x)
        if batch.adapter_slots is not None:
            for site in self.sites:
                if site.bank is not None:
                    self.kernels.add_lora(out[:, site.columns], x, site.bank, batch.adapter_slots)
        return out if self.summed_over is None else self.summed_over.sum(out)
