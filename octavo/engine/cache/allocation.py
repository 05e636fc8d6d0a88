"""What a sequence holds while it runs."""

from dataclasses import dataclass

from octavo.engine.cache.tokens import Tokens
from octavo.engine.step import NULL_STATE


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
    num_drafted: int = 0  # of `num_computed`, by the span in flight
    # If the model has recurrent layers:
    state: int = NULL_STATE  # the slot of their state, which leaves out `num_drafted`
    last_snapshot: int = 0  # the position of the one that it began from, or stored last
    branch_point: int = 0  # where it would have begun, if a snapshot had been there

    def settle_draft(self) -> None:
        """Once the accepted tokens are known. The KV of the others will be overwritten."""
        num_valid = min(self.num_computed, len(self.tokens.ids) - 1)
        if self.state == NULL_STATE:
            self.num_computed = num_valid
        else:  # a state cannot be taken back, so it was stored in front of the draft
            self.write_from = max(self.write_from, num_valid)
            self.num_computed -= self.num_drafted
        self.num_drafted = 0
