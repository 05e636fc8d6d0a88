"""Which weights made which tokens."""

import reprlib
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import NamedTuple, TypedDict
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


class _Stamp(NamedTuple):
    """Ordered so that any delta with output beats those without, and then the newest wins."""

    has_output: bool
    serial: int
    label: str | None


def as_label(param: str, given: object) -> str:
    """An integer, such as a training step, becomes text. None gets a new, random label."""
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
    return StreamVersions().label(deltas)


class StreamVersions:
    """Names each chunk's weights. One that only ends a sample may come after an update."""

    def __init__(self) -> None:
        self._newest = _Stamp(False, -1, None)

    def label(self, deltas: Iterable[Delta] = ()) -> str | None:
        """Of the newest weights that made their output; if they have none, the earlier output."""
        stamps = [_stamp_of(delta) for delta in deltas if delta.weight_version is not None]
        own = max(stamps, default=self._newest)
        self._newest = max(self._newest, own)
        return own.label if own.has_output else self._newest.label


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


def _stamp_of(delta: Delta) -> _Stamp:
    has_output = (
        bool(delta.token_ids) or delta.prompt_scores is not None or delta.pooled is not None
    )
    return _Stamp(has_output, delta.weight_serial, delta.weight_version)
