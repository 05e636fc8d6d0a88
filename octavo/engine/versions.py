"""Which weights made which tokens."""

import reprlib
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import TypedDict
from uuid import uuid4

from octavo.engine.errors import InvalidRequestError
from octavo.engine.request import Delta, VersionRun

_MAX_LABEL_LENGTH = 256


@dataclass(frozen=True, slots=True)
class WeightVersion:
    label: str  # the user's, which may repeat
    serial: int  # grows with every update


FIRST_VERSION = WeightVersion("default", 0)


class VersionSpan(TypedDict):
    """Output tokens `start` to `end`, without the last."""

    version: str
    start: int
    end: int


def as_label(param: str, given: object) -> str:
    """A step's number becomes text, and None a label that was never used."""
    if given is None:
        return uuid4().hex[:16]
    if isinstance(given, Integral) and not isinstance(given, bool):
        given = str(given)
    if not isinstance(given, str) or not given.isprintable():
        raise InvalidRequestError(param, f"must be printable text, got {reprlib.repr(given)}")
    if not 0 < len(given) <= _MAX_LABEL_LENGTH:
        raise InvalidRequestError(param, f"must have 1 to {_MAX_LABEL_LENGTH} characters")
    return given


def newest_version(deltas: Iterable[Delta]) -> str | None:
    """None if no engine has seen any of them."""
    stamped = [delta for delta in deltas if delta.weight_version is not None]
    if not stamped:
        return None
    return max(stamped, key=lambda delta: delta.weight_serial).weight_version


class VersionHistory:
    """Of one sample. It has several runs only if its weights changed while it was paused."""

    def __init__(self, deltas: Iterable[Delta] = ()) -> None:
        self.runs: list[VersionRun] = []
        for delta in deltas:
            self.add(delta)

    def add(self, delta: Delta) -> None:
        num_left = len(delta.token_ids)
        for label, serial, count in delta.earlier_versions or ():
            self._extend(label, serial, count)
            num_left -= count
        if delta.weight_version is not None:
            self._extend(delta.weight_version, delta.weight_serial, num_left)

    def stamp(self, joined: Delta) -> None:
        """`joined` has the tokens of all the deltas."""
        if self.runs:
            joined.weight_version, joined.weight_serial, _ = self.runs[-1]
            joined.earlier_versions = self.runs[:-1] or None

    def spans(self) -> list[VersionSpan]:
        spans = []
        start = 0
        for label, _, count in self.runs:
            spans.append(VersionSpan(version=label, start=start, end=start + count))
            start += count
        return spans

    def _extend(self, label: str, serial: int, count: int) -> None:
        if not self.runs:
            self.runs.append((label, serial, count))
            return
        _, last_serial, last_count = self.runs[-1]
        if serial == last_serial:
            self.runs[-1] = (label, serial, last_count + count)
        elif count:
            self.runs.append((label, serial, count))
