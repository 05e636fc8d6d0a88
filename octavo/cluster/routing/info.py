"""A request as the router sees it."""

import math
from typing import Any

from octavo.engine.cache.bloom_filter import key_hashes
from octavo.engine.cache.keys import encoder_keys, extend_keys, root_key
from octavo.engine.request import Request


class RoutingInfo:
    def __init__(self, request: Request, block_size: int, keys: list[bytes] | None = None) -> None:
        """`keys` are those of its prompt's blocks, if the caller has them already."""
        self.request_id = request.request_id
        self.block_size = block_size
        self.num_tokens = len(request.input_token_ids)
        self.num_samples = request.params.beam_width or len(request.samples)
        self.hashes = key_hashes(_prompt_keys(request, block_size) if keys is None else keys)
        self.priority = request.priority
        self.session = request.session
        # A search says nothing until it ends, so it would seem to wait all that time.
        self.may_move = not request.params.beam_width
        self.destination: str | None = None  # the replica that a move has chosen
        self.replica: str | None = None  # once it has been dispatched
        self.is_sent = False  # to that replica, which may be dead already
        self.is_accepted = False  # by that replica, which was therefore alive
        self.ended = False

    def relies_on(self, other: "RoutingInfo", num_uncached: int) -> bool:
        """Whether its prompt has the first of the blocks that the other one is to compute."""
        block = (other.num_tokens - num_uncached) // other.block_size
        if block >= min(len(self.hashes), len(other.hashes)):
            return False
        return bool(self.hashes[block] == other.hashes[block])

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()  # it rides with the call only so that the router sees it


def _prompt_keys(request: Request, block_size: int) -> list[bytes]:
    if request.encoder_token_ids:
        num_blocks = math.ceil(len(request.encoder_token_ids) / block_size)
        return encoder_keys(root_key(request), num_blocks)
    keys: list[bytes] = []
    extend_keys(keys, root_key(request), request.prompt_token_ids, block_size)
    return keys
