"""The CPU's graphs: a small step replays a recording of the forward pass, and runs no Python."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from octavo.engine.layers.batch import Batch
from octavo.engine.runtime.fixed_batch import FixedBatch
from octavo.engine.runtime.rows import BatchShape, Rows
from octavo.engine.step import Spans, StepPlan
from octavo.kernels.interface import Recorder, Replay

# In tokens. Kernels skip the padding, so few sizes do. A larger step hides its Python anyway.
_SIZES = (8, 64)


class StepReplays:
    """Each shape is recorded when it is first needed, which takes about as long as a step."""

    def __init__(
        self, forward: Callable[[Batch], Tensor], kernels: Recorder, rows: Rows, has_adapters: bool
    ) -> None:
        self._forward = forward
        self._kernels = kernels
        self._rows = rows
        self._inputs = FixedBatch(rows, self._shape(_SIZES[-1], has_adapters))
        self._replays: dict[BatchShape, Replay] = {}

    def shape_for(self, spans: Spans) -> BatchShape | None:
        """None if the step has to run eagerly."""
        num_tokens = spans.lengths.sum()
        if num_tokens > _SIZES[-1] or self._rows.have_virtual_tokens(spans):
            return None
        size = next(size for size in _SIZES if num_tokens <= size)
        return self._shape(size, self._rows.have_adapters(spans))

    def run(self, plan: StepPlan, shape: BatchShape) -> Tensor:
        """The result is valid until the next call."""
        self._inputs.fill(plan, shape)
        if shape not in self._replays:
            forward = partial(self._forward, self._inputs.front(shape))
            self._replays[shape] = self._kernels.record(forward, shape.tokens)
        return self._replays[shape](int(plan.spans.lengths.sum()))

    def free(self) -> None:
        self._replays.clear()

    def _shape(self, tokens: int, has_adapters: bool) -> BatchShape:
        return BatchShape(tokens, min(tokens, self._rows.count), tokens, has_adapters)
