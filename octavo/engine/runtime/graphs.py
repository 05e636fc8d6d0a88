"""CUDA graphs of the model's forward pass, for decoding steps and for mixed ones.

A whole pass can be captured, since no kernel's grid depends on more than the numbers of tokens and
spans. A step is padded to the next shape that has a graph.
"""

from bisect import bisect_left
from collections.abc import Callable

import torch
from torch import Tensor

from octavo.engine.layers.batch import Batch
from octavo.engine.runtime.fixed_batch import FixedBatch
from octavo.engine.runtime.rows import BatchShape, Rows
from octavo.engine.step import Spans, StepPlan

# Python takes about as long to launch a layer as a GPU takes for this many multiply-adds.
_LAUNCH_BOUND_WORK = 2**36
_ALWAYS_CAPTURED = 512


def most_graphed_tokens(weights_per_layer: int, token_budget: int) -> int:
    """Larger steps keep the GPU busy without a graph, and padding them would waste its time."""
    return min(token_budget, max(_LAUNCH_BOUND_WORK // weights_per_layer, _ALWAYS_CAPTURED))


def graph_sizes(largest: int) -> list[int]:
    """1, 2, 4, 8, 16, 32, 48 ... 128, 160, 192 ...: from 64, padding adds at most a quarter."""
    sizes = []
    size = 1
    while size < largest:
        sizes.append(size)
        octave = 1 << (size.bit_length() - 1)
        size += max(min(size, 16), octave // 4)
    return [*sizes, largest]


class StepGraphs:
    """They share one memory pool, and each reads the front of the same fixed buffers.

    On a CPU a "graph" just runs the model again, so that tests cover the padding and the buffers.
    """

    def __init__(
        self, forward: Callable[[Batch], Tensor], rows: Rows, most_tokens: int, has_adapters: bool
    ) -> None:
        self._forward = forward
        self._rows = rows
        self._decode_sizes = graph_sizes(min(rows.count, most_tokens))
        self._mixed_sizes = graph_sizes(most_tokens)[1:]
        self._has_adapters = has_adapters
        self._inputs = FixedBatch(rows, self._shape(most_tokens, False, has_adapters))
        one_token = forward(self._inputs.front(self._shape(1, True, False)))
        self._hidden = one_token.new_empty((most_tokens, one_token.shape[1]))
        self._pool = torch.cuda.graph_pool_handle() if self._hidden.is_cuda else None
        # torch's default capture stream stays on whichever GPU was current at its first use.
        self._stream = torch.cuda.Stream() if self._hidden.is_cuda else None
        self._replays: dict[BatchShape, Callable[[], None]] = {}

    def capture(self) -> None:
        shapes = set()
        for adapters in {False, self._has_adapters}:
            shapes |= {self._shape(size, True, adapters) for size in self._decode_sizes}
            shapes |= {self._shape(size, False, adapters) for size in self._mixed_sizes}
        # Largest first, so that the smaller ones fit in the memory that it leaves in the pool.
        for shape in sorted(shapes, reverse=True):
            self._replays[shape] = self._capture(shape)

    def shape_for(self, spans: Spans) -> BatchShape | None:
        """None if the step has to run eagerly."""
        num_tokens = int(spans.lengths.sum())
        is_decode = num_tokens == len(spans.rows)
        sizes = self._decode_sizes if is_decode else self._mixed_sizes
        index = bisect_left(sizes, num_tokens)
        if index == len(sizes) or self._rows.have_virtual_tokens(spans):
            return None
        return self._shape(sizes[index], is_decode, self._rows.have_adapters(spans))

    def run(self, plan: StepPlan, shape: BatchShape) -> Tensor:
        """The result is valid until the next call."""
        self._inputs.fill(plan, shape)
        self._replays[shape]()
        return self._hidden[: shape.tokens]

    def free(self) -> None:
        """At once, even if a traceback holds on to this object."""
        self._replays.clear()

    def _shape(self, tokens: int, is_decode: bool, has_adapters: bool) -> BatchShape:
        longest = 1 if is_decode else min(tokens, self._rows.max_length)
        return BatchShape(tokens, min(tokens, self._rows.count), longest, has_adapters)

    def _capture(self, shape: BatchShape) -> Callable[[], None]:
        batch = self._inputs.front(shape)
        hidden = self._hidden[: shape.tokens]
        forward = self._forward

        def run() -> None:
            hidden.copy_(forward(batch))

        if self._pool is None:
            return run
        run()  # nothing may be compiled or set up during a capture
        graph = torch.cuda.CUDAGraph()
        # "thread_local" lets engines in other threads keep running meanwhile.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            run()
        return graph.replay
