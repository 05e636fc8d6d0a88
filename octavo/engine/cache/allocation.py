"""What a sequence holds while it runs."""

from dataclasses import dataclass

from octavo.engine.cache.tokens import Tokens


@dataclass(slots=True, eq=False)
class Allocation:
    """Made at admission, and dropped when the sequence ends or is preempted."""

    tokens: Tokens
    row: int
    adapter_slot: int
    tables: list[list[int]]  # one per cache group; a freed block leaves NULL_BLOCK in its place
    epoch: int  # of the prefix cache when this KV was begun

    num_computed: int  # counted when planned, not when retired
    write_from: int  # positions before this have their KV from the prefix cache
    num_published: int  # blocks
    num_to_encode: int = 0  # encoder tokens that its first step must run

    is_set_up: bool = False  # a plan has told the device about it
    # Before this position, a step only adds one token: it takes no block and is not the last.
    fast_path_end: int = 0
