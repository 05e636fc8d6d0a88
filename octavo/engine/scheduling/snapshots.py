"""Where recurrent states are worth keeping: wherever another prompt is likely to part."""

from collections.abc import Iterable, Iterator
from itertools import islice

from octavo.engine.cache.states import States
from octavo.engine.scheduling.sequence import Sequence

_LOOK_AHEAD = 256  # waiting sequences


def take_snapshots(
    states: States, sequence: Sequence, span: range, waiting: Iterable[Sequence], block_size: int
) -> None:
    """Of the known tokens that a span has just been planned to run."""
    allocation = sequence.allocation
    assert allocation is not None
    prompt_length = sequence.tokens.prompt_length
    # A repeated prompt must run its last token. A chat's next turn often parts a little earlier.
    last_boundary = (prompt_length - 1) // block_size * block_size
    wanted = {last_boundary, allocation.branch_point}
    if span.start < prompt_length:
        wanted.update(_branch_points(sequence, span.start, waiting))

    for position in sorted(wanted):
        is_far = position - allocation.last_snapshot >= block_size // 2  # or rerunning is cheap
        if span.start < position <= span.stop and (is_far or position == last_boundary):
            states.snapshot(allocation, position)


def _branch_points(sequence: Sequence, start: int, waiting: Iterable[Sequence]) -> Iterator[int]:
    """Where waiting sequences could begin, of those that share the token at `start`."""
    tokens = sequence.tokens
    next_token = tokens.ids[start : start + 1]
    for other in islice(waiting, _LOOK_AHEAD):
        if other.tokens.ids[start : start + 1] == next_token:
            num_shared = tokens.shared_with(other.tokens)
            if other.request.readout is not None:
                num_shared = min(num_shared, other.request.readout.start)
            elif other.scoring is not None:  # the position before a token scores it
                num_shared -= 1
            yield min(num_shared, other.length - 1)
