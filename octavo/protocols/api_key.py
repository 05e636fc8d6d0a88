"""The one optional key, for HTTP and gRPC."""

from hashlib import sha256
from hmac import compare_digest

REFUSAL = "a valid API key is needed; send it as 'Authorization: Bearer KEY'"


def is_authorized(key: str, header: bytes) -> bool:
    """Digests are compared, so that the time tells neither the key's content nor its length."""
    scheme, _, given = header.strip().partition(b" ")
    matches = compare_digest(sha256(given.strip()).digest(), sha256(key.encode()).digest())
    return matches and scheme.lower() == b"bearer"
