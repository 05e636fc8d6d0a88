"""What simulated clients send."""

from collections.abc import Iterator
from hashlib import blake2b
from random import Random
from typing import NamedTuple

import numpy as np

from octavo.bench import trace
from octavo.engine.cache.keys import extend_keys

_CHAT_BLOCK_SIZE = 16
_NUM_SYSTEM_PROMPTS = 200
_CHATS_PER_S = 0.4  # for each replica
_MEAN_TYPING_S = 3  # between a reply and the user's next message


class Turn(NamedTuple):
    """One request."""

    num_prompt_tokens: int
    num_output_tokens: int
    keys: list[bytes]  # of its full blocks: the prompt's, and then any of the reply's


# Yields seconds to wait, or a request, after whose reply it goes on.
Client = Iterator[float | Turn]


class Traffic(NamedTuple):
    clients: list[Client]
    block_size: int
    seconds: float  # after which no request is sent


def traced(requests: list[trace.TracedRequest], speed: float) -> Traffic:
    """A trace does not say which blocks were replies, so only prompts are cached."""

    def client(request: trace.TracedRequest, arrival: float) -> Client:
        yield arrival
        full_blocks = request.hash_ids[: request.input_length // trace.BLOCK_SIZE]
        keys = [blake2b(b"%d" % hash_id, digest_size=16).digest() for hash_id in full_blocks]
        yield Turn(request.input_length, request.output_length, keys)

    arrivals = trace.arrivals_s(requests, speed)
    return Traffic(list(map(client, requests, arrivals)), trace.BLOCK_SIZE, arrivals[-1])


def chats(num_replicas: int, seconds: float, seed: int) -> Traffic:
    """Of one to eight turns, whose system prompts follow a Zipf law."""
    rng = Random(seed)
    token_rng = np.random.default_rng(rng.getrandbits(64))
    systems = [_tokens(token_rng, 500, 2000) for _ in range(_NUM_SYSTEM_PROMPTS)]
    weights = [rank**-1.1 for rank in range(1, len(systems) + 1)]
    chosen = rng.choices(systems, weights, k=int(_CHATS_PER_S * num_replicas * seconds))
    clients = [_chat(system, rng.uniform(0, seconds), rng.getrandbits(64)) for system in chosen]
    return Traffic(clients, _CHAT_BLOCK_SIZE, seconds)


def _chat(system: list[int], start: float, seed: int) -> Client:
    yield start
    rng = np.random.default_rng(seed)
    history = list(system)
    keys: list[bytes] = []
    for _ in range(rng.integers(1, 8, endpoint=True)):
        history += _tokens(rng, 50, 300)
        num_prompt_tokens = len(history)
        history += _tokens(rng, 100, 400)
        extend_keys(keys, b"", history, _CHAT_BLOCK_SIZE)
        yield Turn(num_prompt_tokens, len(history) - num_prompt_tokens, keys)
        yield rng.exponential(_MEAN_TYPING_S)


def _tokens(rng: np.random.Generator, least: int, most: int) -> list[int]:
    length = rng.integers(least, most, endpoint=True)
    return list(rng.integers(50_000, size=length).tolist())
