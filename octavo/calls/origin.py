"""Whose a call is, and how urgent. Neither changes a token."""

import reprlib
from collections.abc import Iterable
from hashlib import blake2b
from numbers import Integral
from typing import NamedTuple
from uuid import uuid4

from octavo.engine.errors import InvalidRequestError
from octavo.engine.request import Request

PRIORITIES = range(-(2**31), 2**31)

_MAX_NAME_LENGTH = 1024  # the rest tells no two names apart


class Origin(NamedTuple):
    caller: str
    priority: int
    session: str | None

    @staticmethod
    def of(priority: object = 0, user: str | None = None, session: str | None = None) -> "Origin":
        """The caller is the user, or else the session, or else the call itself."""
        session = _digest(b"session", session)
        caller = _digest(b"user", user) or session or uuid4().hex
        return Origin(caller, as_priority(priority), session)

    def mark(self, requests: Iterable[Request]) -> None:
        for request in requests:
            request.caller = self.caller
            request.priority = self.priority
            request.session = self.session


def as_priority(given: object) -> int:
    if given is None:
        return 0
    if isinstance(given, bool) or not isinstance(given, Integral) or int(given) not in PRIORITIES:
        problem = f"must be an integer from {PRIORITIES[0]} to {PRIORITIES[-1]}"
        raise InvalidRequestError("priority", f"{problem}, got {reprlib.repr(given)}")
    return int(given)


def _digest(kind: bytes, name: str | None) -> str | None:
    """A name may be long, or a person's, so it goes no further than this."""
    if not name:
        return None
    data = name[:_MAX_NAME_LENGTH].encode(errors="surrogatepass")
    return blake2b(data, digest_size=16, person=kind).hexdigest()
