"""Block keys: a 128-bit hash of the parent's key and the block's tokens.

Equal keys mean equal KV. The router computes the same keys, to know what each replica holds.
"""

from array import array
from collections.abc import Sequence
from hashlib import blake2b
from typing import NamedTuple, Self

import numpy as np

from octavo.engine.request import Request

_BLOCK_HASHER = blake2b(digest_size=16, person=b"block")
TOKEN_BYTES = array("i").itemsize


class Content(NamedTuple):
    """What a block holds, which need not be full."""

    parent: bytes  # the key of the block before it, or the root
    tokens: bytes

    @classmethod
    def of(cls, parent: bytes, token_ids: Sequence[int]) -> Self:
        return cls(parent, _pack(token_ids))

    def key(self) -> bytes:
        return _hash(b"block", self.parent + self.tokens)


def root_key(request: Request) -> bytes:
    """Everything besides the decoder's tokens on which its KV depends."""
    salt = (request.cache_salt or "").encode(errors="surrogatepass")
    adapter = request.adapter
    table = request.prompt_table
    parts = [
        _hash(b"salt", salt),
        _hash(b"adapter", b"" if adapter is None else adapter.digest.encode()),
        _hash(b"table", b"" if table is None else np.ascontiguousarray(table).data),
        _pack(request.encoder_token_ids),
    ]
    return _hash(b"root", b"".join(parts))


def extend_keys(keys: list[bytes], root: bytes, token_ids: Sequence[int], block_size: int) -> None:
    """Add the keys of the full blocks of `token_ids` that `keys` does not cover yet."""
    first = len(keys) * block_size
    last = len(token_ids) // block_size * block_size
    packed = _pack(token_ids[first:last])
    size = block_size * TOKEN_BYTES
    key = keys[-1] if keys else root
    for start in range(0, len(packed), size):
        hasher = _BLOCK_HASHER.copy()  # cheaper than a new one
        hasher.update(key + packed[start : start + size])
        key = hasher.digest()
        keys.append(key)


def encoder_keys(root: bytes, num_blocks: int) -> list[bytes]:
    """An encoder is bidirectional, so each of its blocks depends on the whole input."""
    return [_hash(b"encoder", root + _pack([index])) for index in range(num_blocks)]


def _hash(kind: bytes, data: bytes | memoryview) -> bytes:
    return blake2b(data, digest_size=16, person=kind).digest()


def _pack(values: Sequence[int]) -> bytes:
    return array("i", values).tobytes()
