"""The optional API key, for HTTP and gRPC."""

from hashlib import sha256
from hmac import compare_digest

REFUSAL = "a valid API key is needed; send it as 'Authorization: Bearer KEY'"


def is_authorized(key: str, header: bytes) -> bool:
    """Compares digests, so that timing reveals neither the key's content nor its length."""
    scheme, _, given = header.strip().partition(b" ")
    given_digest = sha256(given.strip()).digest()
    key_digest = sha256(key.encode()).digest()
    return compare_digest(given_digest, key_digest) and scheme.lower() == b"bearer"
