"""The state of one call: what its requests have produced, and what they still owe.

It does no I/O. `blocking_loop` runs it on an engine, and `async_loop` on an engine process or on
a pool of replicas.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from octavo.calls.sizes import output_bytes
from octavo.engine.errors import InvalidRequestError, WeightsChangedError
from octavo.engine.request import Delta, Request
from octavo.text.streams import coalesce, joined

_DELTAS_PER_PART = 64
_QUICK_JOIN_TOKENS = 1024  # about a millisecond


class Usage(NamedTuple):
    prompt_tokens: int = 0
    cached_tokens: int = 0  # of the prompts
    generated_tokens: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0  # of the drafts


class Update(NamedTuple):
    """All that is new since the last update."""

    deltas: list[tuple[int, Delta]]  # (request's index, delta), at most one per sample
    usage: Usage  # of the whole call, up to and including these deltas

    def check_one_version(self, activity: str) -> None:
        """For results that are summed or compared, which across versions would mean nothing."""
        if len({delta.weight_serial for _, delta in self.deltas}) > 1:
            raise WeightsChangedError(f"the weights changed while {activity}")


class OutputCap:
    """All output counts, read or not: Serve's proxy may buffer it, however slow the client is."""

    def __init__(self, max_bytes: int, prompt_output: Mapping[str, int]) -> None:
        """`prompt_output` is the bytes of output that are known already, by the field that asks."""
        self._max_bytes = max_bytes
        self._num_bytes = sum(prompt_output.values())
        if self._num_bytes > max_bytes:
            largest_field = max(prompt_output, key=prompt_output.__getitem__)
            raise self._exceeded(largest_field)

    def charge(self, deltas: list[Delta]) -> None:
        self._num_bytes += output_bytes(deltas)
        if self._num_bytes > self._max_bytes:
            raise self._exceeded("max_tokens")

    def _exceeded(self, param: str) -> InvalidRequestError:
        problem = f"lets the output pass {self._max_bytes:,} bytes (max_output_bytes)"
        return InvalidRequestError(param, problem)


@dataclass(slots=True)
class _Unread:
    """One sample's deltas that have not been taken."""

    parts: list[Delta] = field(default_factory=list)  # each was joined from several
    recent: list[Delta] = field(default_factory=list)  # as they were fed

    def add(self, delta: Delta) -> None:
        self.recent.append(delta)
        # Join early, or the garbage collector would stall the process on millions of deltas.
        is_due = len(self.recent) == _DELTAS_PER_PART or delta.finish_reason is not None
        if is_due and self.recent[0].logits is None:  # logits are too large to copy twice
            self.parts.append(joined(self.recent))
            self.recent = []

    def deltas(self) -> list[Delta]:
        return self.parts + self.recent


class Backlog:
    """An update whose deltas are not joined yet. Any thread may join them."""

    def __init__(self, unread: Mapping[tuple[int, int], _Unread], usage: Usage) -> None:
        self._samples = [(index, each.deltas()) for (index, _), each in unread.items()]
        self._usage = usage

    @property
    def is_quick_to_join(self) -> bool:
        num_tokens = 0
        for _, parts in self._samples:
            if len(parts) == 1:
                continue
            num_tokens += sum(len(part.token_ids) for part in parts)
            if num_tokens > _QUICK_JOIN_TOKENS or parts[0].logits is not None:
                return False
        return True

    def join(self) -> Update:
        return Update([(index, joined(parts)) for index, parts in self._samples], self._usage)


@dataclass(slots=True)
class _Sample:
    """What a retry must know about an unfinished sample."""

    token_ids: list[int]
    num_cached_tokens: int | None = None


class Call:
    """Requests that one caller sent together, each known by its index in `requests`.

    A request that fails makes `feed` raise. With `keep_going`, it is listed in `failures` instead.
    """

    def __init__(
        self, requests: list[Request], cap: OutputCap | None = None, *, keep_going: bool = False
    ) -> None:
        self.requests = requests
        self.failures: dict[int, Exception] = {}
        self._cap = cap
        self._keep_going = keep_going
        # By request, then by sample. A request is listed from its first delta on.
        self._unfinished: dict[int, dict[int, _Sample]] = {}
        self._weight_serials: dict[int, int] = {}  # by request: the newest that it has seen
        self._read: set[int] = set()  # the requests of which something was taken
        self._unread: defaultdict[tuple[int, int], _Unread] = defaultdict(_Unread)
        self._num_prompt = sum(len(request.input_token_ids) for request in requests)
        self._num_cached = 0
        self._num_generated = 0
        self._num_drafted = 0
        self._num_accepted = 0

    @property
    def has_unread(self) -> bool:
        return bool(self._unread)

    def feed(self, index: int, deltas: Iterable[Delta]) -> None:
        """Add a request's next deltas. If this raises, none of them is kept."""
        by_sample = coalesce(deltas)
        failure = _first_failure(by_sample)
        if failure is not None and not self._keep_going:
            raise failure
        if self._cap is not None:
            self._cap.charge(by_sample)

        unfinished = self._unfinished_samples(index)
        for delta in by_sample:
            self._count(unfinished[delta.index], delta)
            self._unread[index, delta.index].add(delta)
            if delta.weight_serial >= self._weight_serials.get(index, 0):
                self._weight_serials[index] = delta.weight_serial
            if delta.finish_reason is not None:
                del unfinished[delta.index]
        if failure is not None:
            self.failures[index] = failure
            unfinished.clear()

    def take(self) -> Update:
        return self.take_backlog().join()

    def take_backlog(self) -> Backlog:
        """`take` in two steps, so that an event loop can leave a long join to a thread."""
        usage = Usage(
            self._num_prompt,
            self._num_cached,
            self._num_generated,
            self._num_drafted,
            self._num_accepted,
        )
        backlog = Backlog(self._unread, usage)
        self._read.update(index for index, _ in self._unread)
        self._unread = defaultdict(_Unread)
        return backlog

    def remaining(self, index: int) -> Request | None:
        """What a retry sends: the unfinished samples, each with the tokens that it has delivered.

        Sampling noise depends only on the seed and the position, and the next engine rebuilds the
        text from the same tokens, so the output goes on as if nothing had happened. For that, it
        must have the same weights.
        """
        request = self.requests[index]
        unfinished = self._unfinished.get(index)
        if unfinished is None:
            return request
        if not unfinished:
            return None
        resumed = {number: list(sample.token_ids) for number, sample in unfinished.items()}
        return replace(request, resumed=resumed, weight_serial=self._weight_serials.get(index))

    def restart(self, index: int) -> bool:
        """Forget a request's output, so that all of it remains. False if some has been taken."""
        if index in self._read:
            return False
        for number in self.requests[index].samples:
            unread = self._unread.pop((index, number), None)
            if unread is not None:
                self._uncount(unread.deltas())
        self._unfinished.pop(index, None)
        self._weight_serials.pop(index, None)
        return True

    def _unfinished_samples(self, index: int) -> dict[int, _Sample]:
        if index not in self._unfinished:
            samples = self.requests[index].samples.items()
            self._unfinished[index] = {number: _Sample(list(ids)) for number, ids in samples}
        return self._unfinished[index]

    def _count(self, sample: _Sample, delta: Delta) -> None:
        if sample.num_cached_tokens is None:
            sample.num_cached_tokens = delta.num_cached_tokens
            if delta.index == 0:  # the samples share a prompt
                self._num_cached += delta.num_cached_tokens
        # The first report stands: after a retry, an engine may find the output in its cache too.
        delta.num_cached_tokens = sample.num_cached_tokens
        sample.token_ids += delta.token_ids
        self._num_generated += len(delta.token_ids)
        self._num_drafted += delta.num_drafted
        self._num_accepted += delta.num_accepted

    def _uncount(self, deltas: list[Delta]) -> None:
        """All of one sample's."""
        if deltas[0].index == 0:
            self._num_cached -= deltas[0].num_cached_tokens
        for delta in deltas:
            self._num_generated -= len(delta.token_ids)
            self._num_drafted -= delta.num_drafted
            self._num_accepted -= delta.num_accepted


def _first_failure(deltas: list[Delta]) -> Exception | None:
    for delta in deltas:
        if delta.error is not None:
            return delta.failure()
    return None
