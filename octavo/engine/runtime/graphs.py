"""CUDA graphs for steps in which every span is one token."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo.engine.layers.batch import Batch

_LARGEST = 512  # beyond this, launches cost little beside the work


def graph_sizes(max_num_seqs: int) -> list[int]:
    largest = min(max_num_seqs, _LARGEST)
    sizes = [1, 2, 4, 8, *range(16, _LARGEST, 16)]
    return [size for size in sizes if size < largest] + [largest]


class DecodeGraphs:
    """One graph per batch size, each reading the front of the same fixed buffers.

    On a CPU a "graph" just runs the model again, so that tests cover the padding and the buffers.
    """

    def __init__(
        self, forward: Callable[[Batch], Tensor], padding: Batch, table_width: int
    ) -> None:
        """`padding` is a batch of the largest size, made of padding alone."""
        self._forward = forward
        tables = padding.block_tables
        widest_tables = F.pad(tables, (0, table_width - tables.shape[-1]))
        self._inputs = replace(padding, block_tables=widest_tables)
        self._hidden = forward(self._inputs).clone()
        self.sizes = graph_sizes(len(self._hidden))
        self._pool = torch.cuda.graph_pool_handle() if self._hidden.is_cuda else None
        # torch's default capture stream stays on whichever GPU was current at its first use.
        self._stream = torch.cuda.Stream() if self._hidden.is_cuda else None
        # Largest first, so that the smaller ones fit in the memory that it leaves in the pool.
        self._replays = {size: self._capture(size) for size in reversed(self.sizes)}

    def size_for(self, num_spans: int) -> int | None:
        index = bisect_left(self.sizes, num_spans)
        return self.sizes[index] if index < len(self.sizes) else None

    def run(self, batch: Batch) -> Tensor:
        """The result is valid until the next call."""
        for fixed, fresh in zip(_tensors(self._inputs), _tensors(batch), strict=True):
            front = tuple(slice(length) for length in fresh.shape)
            fixed[front] = fresh
        size = len(batch.token_ids)
        self._replays[size]()
        return self._hidden[:size]

    def _capture(self, size: int) -> Callable[[], None]:
        batch = _front(self._inputs, size)

        def run() -> None:
            self._hidden[:size] = self._forward(batch)

        if self._pool is None:
            return run
        run()  # nothing may be compiled or set up during a capture
        graph = torch.cuda.CUDAGraph()
        # "thread_local" lets engines in other threads keep running meanwhile.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            run()
        return graph.replay


def _tensors(batch: Batch) -> list[Tensor]:
    tensors = [
        batch.token_ids,
        batch.positions,
        batch.slots,
        batch.query_starts,
        batch.kv_lengths,
        batch.block_tables,
    ]
    if batch.adapter_slots is not None:
        tensors.append(batch.adapter_slots)
    return tensors


def _front(batch: Batch, size: int) -> Batch:
    """Views of the first `size` one-token spans."""
    return Batch(
        token_ids=batch.token_ids[:size],
        positions=batch.positions[:size],
        slots=batch.slots[:, :size],
        query_starts=batch.query_starts[: size + 1],
        kv_lengths=batch.kv_lengths[:, :size],
        block_tables=batch.block_tables[:, :size],
        max_query_length=1,
        adapter_slots=None if batch.adapter_slots is None else batch.adapter_slots[:size],
    )
