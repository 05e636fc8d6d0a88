"""`Call` and its async loop, against outputs that are written down before they are cut up."""

import asyncio
import gc
import threading
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import dataclass
from random import Random

import numpy as np
import pytest

from octavo import EngineError, InvalidRequestError, SamplingParams
from octavo.calls import call as call_module
from octavo.calls.async_loop import RunningCall
from octavo.calls.call import Call, OutputCap, Update, Usage
from octavo.calls.progress import Progress
from octavo.calls.sizes import TOKEN_BYTES
from octavo.engine.errors import WeightsChangedError
from octavo.engine.request import Delta, Request
from octavo.engine.scores import TokenScores
from octavo.engine.versions import VersionHistory, newest_version
from octavo.text.streams import joined
from tests.support.waiting import eventually


def new_request(n=1, prompt_length=3):
    return Request("r", [1] * prompt_length, SamplingParams(n=n), seed=0)


@dataclass
class Script:
    """What one request will produce. A token's text, score and logits follow from its id."""

    request: Request
    outputs: list[list[int]]  # by sample
    num_cached: int
    has_logits: bool

    @classmethod
    def draw(cls, rng):
        request = new_request(n=rng.randint(1, 3), prompt_length=rng.randint(1, 9))
        lengths = rng.choices([1, 2, 63, 64, 65, 700], k=request.params.n)
        outputs = [rng.choices(range(1, 99), k=length) for length in lengths]
        return cls(request, outputs, rng.randint(0, 9), has_logits=rng.random() < 0.3)

    def batches(self, request, rng):
        """An engine's run of `request`: its samples interleaved, and cut at random."""
        positions = {}
        for index, delivered in request.samples.items():
            assert delivered == self.outputs[index][: len(delivered)]
            positions[index] = len(delivered)
        most_tokens = rng.choice([1, 5, 200])
        while positions:
            batch = []
            for index in rng.choices(list(positions), k=rng.randint(1, 4)):
                if index not in positions:
                    continue
                start = positions[index]
                positions[index] += rng.randint(1, most_tokens)
                batch.append(self._delta(index, start, positions[index]))
                if batch[-1].finish_reason:
                    del positions[index]
            yield batch

    def _delta(self, index, start, end):
        token_ids = self.outputs[index][start:end]
        column = np.array(token_ids)[:, None]
        return Delta(
            "r",
            index,
            token_ids,
            scores=TokenScores(column, -column, column[:, 0]),
            logits=column * [1, 2] if self.has_logits else None,
            prompt_scores=TokenScores.zeros(7, 0) if index == start == 0 else None,
            num_cached_tokens=self.num_cached + start,  # as after a retry
            num_drafted=2 * len(token_ids),
            num_accepted=len(token_ids),
            finish_reason="length" if end >= len(self.outputs[index]) else None,
            text="".join(map(chr, token_ids)),
        )


def check_updates(updates, scripts):
    received = defaultdict(list)
    num_generated = 0
    for update in updates:
        samples = [(index, delta.index) for index, delta in update.deltas]
        assert len(set(samples)) == len(samples)
        for index, delta in update.deltas:
            received[index, delta.index].append(delta)
            num_generated += len(delta.token_ids)
        assert update.usage.generated_tokens == num_generated

    for index, script in enumerate(scripts):
        assert len(received[index, 0][0].prompt_scores) == 7
        for number, output in enumerate(script.outputs):
            parts = received.pop((index, number))
            assert [token_id for part in parts for token_id in part.token_ids] == output
            assert "".join(part.text for part in parts) == "".join(map(chr, output))
            assert [-row[0] for part in parts for row in part.scores.logprobs] == output
            if script.has_logits:
                assert [row[1] // 2 for part in parts for row in part.logits] == output
            assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]
            assert {part.num_cached_tokens for part in parts} == {script.num_cached}
    assert not received

    assert updates[-1].usage == Usage(
        prompt_tokens=sum(len(script.request.prompt_token_ids) for script in scripts),
        cached_tokens=sum(script.num_cached for script in scripts),
        generated_tokens=num_generated,
        draft_tokens=2 * num_generated,
        accepted_tokens=num_generated,
    )


@pytest.mark.parametrize("seed", range(40))
def test_any_split_and_any_retries_give_the_same_result(seed):
    rng = Random(seed)
    scripts = [Script.draw(rng) for _ in range(rng.randint(1, 4))]
    retry_chance = rng.choice([0, 0.02, 0.5])
    take_chance = rng.choice([0, 0.01, 0.5])
    call = Call([script.request for script in scripts])
    attempts = {index: script.batches(script.request, rng) for index, script in enumerate(scripts)}
    updates = []
    while attempts:
        index = rng.choice(list(attempts))
        if rng.random() < retry_chance:
            attempts[index] = scripts[index].batches(call.remaining(index), rng)
        call.feed(index, next(attempts[index]))
        if call.remaining(index) is None:
            assert next(attempts.pop(index), None) is None
        if rng.random() < take_chance:
            updates.append(call.take())
    check_updates([*updates, call.take()], scripts)


class FlakySender:
    def __init__(self, script, rng):
        self._script = script
        self._rng = rng

    async def send(self, request):
        for batch in self._script.batches(request, self._rng):
            if self._rng.random() < 0.1:
                raise EngineError("lost")
            await asyncio.sleep(0)
            yield Progress.local(batch)
        if self._rng.random() < 0.5:
            raise EngineError("lost after the last token")

    async def recover(self, error):
        assert str(error) == "lost"


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("streams", [True, False])
async def test_the_async_loop_resumes_every_lost_attempt(seed, streams):
    rng = Random(seed)
    scripts = [Script.draw(rng) for _ in range(4)]
    senders = {id(script.request): FlakySender(script, rng) for script in scripts}
    call = Call([script.request for script in scripts])
    with RunningCall(call, lambda request: nullcontext(senders[id(request)])) as running:
        updates = [each async for each in running] if streams else [await running.whole()]
    check_updates(updates, scripts)


FAILED = Delta("r", 1, finish_reason="error", error="is stuck", error_param="structured_outputs")


def test_a_failure_raises_and_is_never_output():
    call = Call([new_request(n=2)])
    call.feed(0, [Delta("r", 0, [5])])
    with pytest.raises(InvalidRequestError, match="structured_outputs is stuck"):
        call.feed(0, [Delta("r", 0, [6]), FAILED])
    assert call.take().deltas == [(0, Delta("r", 0, [5]))]


def test_a_call_that_keeps_going_ends_only_the_failed_request():
    call = Call([new_request(n=2), new_request()], keep_going=True)
    call.feed(0, [Delta("r", 0, [5]), FAILED])
    call.feed(1, [Delta("r", 0, [6])])
    assert {index: str(error) for index, error in call.failures.items()} == {
        0: "structured_outputs is stuck"
    }
    assert call.remaining(0) is None
    assert call.remaining(1).resumed == {0: [6]}


def test_the_cap_counts_prompts_and_output_that_was_taken():
    with pytest.raises(InvalidRequestError, match="echo lets the output pass 10 bytes"):
        OutputCap(10, {"prompt_logprobs": 5, "echo": 6})

    call = Call([new_request()], OutputCap(3 * TOKEN_BYTES, {"echo": TOKEN_BYTES}))
    call.feed(0, [Delta("r", 0, [5, 6])])
    call.take()
    with pytest.raises(InvalidRequestError, match="max_tokens lets the output pass"):
        call.feed(0, [Delta("r", 0, [7])])


def test_unread_output_is_held_in_few_objects():
    def count_deltas():
        return sum(type(each) is Delta for each in gc.get_objects())

    call = Call([new_request()])
    before = count_deltas()
    for _ in range(10_000):
        call.feed(0, [Delta("r", 0, [5])])
    assert count_deltas() - before < 250


class StubSender:
    """Gives each request these batches, and then waits for ever unless they finish it."""

    def __init__(self, *batches):
        self._batches = batches
        self.num_open = 0

    def __call__(self, request):
        return nullcontext(self)

    async def send(self, request):
        self.num_open += 1
        try:
            for batch in self._batches:
                yield Progress.local(batch)
            if not self._batches or self._batches[-1][-1].finish_reason is None:
                await asyncio.Event().wait()
        finally:
            self.num_open -= 1

    async def recover(self, error):
        raise AssertionError("nothing here may be retried")


async def turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


async def test_a_failed_request_is_not_retried_and_earlier_output_comes_first():
    failed = Delta("r", 0, finish_reason="error", error="not finite")
    sender = StubSender([Delta("r", 0, [5])], [failed])
    with RunningCall(Call([new_request()]), sender) as running:
        assert (await anext(running)).deltas == [(0, Delta("r", 0, [5]))]
        with pytest.raises(EngineError, match="not finite"):
            await anext(running)


@pytest.mark.parametrize("num_turns", [0, 1, 5, 100])
async def test_each_request_ends_exactly_once_whenever_its_call_is_cancelled(num_turns):
    sender = StubSender()
    ends = []
    call = Call([new_request()] * 30)
    with RunningCall(
        call, sender, max_running=lambda: 20, on_request_end=lambda: ends.append(None)
    ) as running:
        await turns(num_turns)
        assert sender.num_open <= min(num_turns, 20)
        running.cancel()
    await eventually(lambda: len(ends), lambda count: count >= 30)
    await turns(10)
    assert (len(ends), sender.num_open) == (30, 0)


async def test_a_task_that_somebody_else_cancels_fails_the_call():
    others = asyncio.all_tasks()
    with RunningCall(Call([new_request()]), StubSender()) as running:
        [task] = asyncio.all_tasks() - others
        task.cancel()
        with pytest.raises(EngineError, match="cancelled"):
            await asyncio.wait_for(running.whole(), 30)


async def test_requests_are_cancelled_in_bursts(monkeypatch):
    monkeypatch.setattr("octavo.calls.async_loop._CANCEL_PAUSE_S", 3600)
    sender = StubSender()
    running = RunningCall(Call([new_request()] * 20), sender)
    await turns(50)
    for still_open in (12, 4, 0):
        running.cancel()
        await turns(10)
        assert sender.num_open == still_open


@pytest.mark.parametrize(
    ("num_tokens", "logits", "on_the_loop"),
    [(100, None, True), (5000, None, False), (2, np.zeros((1, 9)), False)],
)
async def test_long_joins_leave_the_loop(monkeypatch, num_tokens, logits, on_the_loop):
    def noting(parts):
        threads.append(threading.current_thread())
        return joined(parts)

    threads = []
    monkeypatch.setattr(call_module, "joined", noting)
    deltas = [Delta("r", 0, [5], logits=logits) for _ in range(num_tokens)]
    deltas[-1].finish_reason = "length"
    sender = StubSender(*([delta] for delta in deltas))
    with RunningCall(Call([new_request()]), sender) as running:
        [(_, whole)] = (await running.whole()).deltas
    assert whole.token_ids == [5] * num_tokens
    assert (threads[-1] is threading.current_thread()) == on_the_loop


def stamped(index, token_ids, serial, **fields):
    return Delta("r", index, token_ids, weight_version=f"v{serial}", weight_serial=serial, **fields)


def test_a_restart_forgets_all_of_one_request_unless_some_was_read():
    call = Call([new_request(n=2), new_request()])
    call.feed(0, [stamped(0, [5, 6], 1, num_cached_tokens=2, finish_reason="stop")])
    call.feed(0, [stamped(1, [7], 1, num_drafted=3, num_accepted=1)])
    call.feed(1, [stamped(0, [8], 2, num_cached_tokens=1)])
    assert [call.remaining(index).weight_serial for index in (0, 1)] == [1, 2]

    assert call.restart(0)
    assert call.remaining(0) == call.requests[0]
    assert call.take() == ([(1, stamped(0, [8], 2, num_cached_tokens=1))], Usage(6, 1, 1, 0, 0))
    assert not call.restart(1)
    assert call.remaining(1).resumed == {0: [8]}


@pytest.mark.parametrize("seed", range(20))
def test_spans_do_not_depend_on_how_deltas_were_joined(seed):
    rng = Random(seed)
    parts = [stamped(0, [1], serial) for serial in (1, 1, 2, 4, 4, 4)]
    parts.append(rng.choice([stamped(0, [], 5), Delta("r", 0)]))  # an abort, by either side
    while len(parts) > 1:
        start = rng.randrange(len(parts) - 1)
        parts[start : start + 2] = [joined(parts[start : start + 2])]
    spans = [tuple(span.values()) for span in VersionHistory(parts).spans()]
    assert (spans, newest_version(parts)) == ([("v1", 0, 2), ("v2", 2, 3), ("v4", 3, 6)], "v4")


def test_results_of_two_versions_are_not_combined():
    def update(*serials):
        deltas = [Delta("r", 0, weight_serial=serial) for serial in serials]
        return Update(list(enumerate(deltas)), Usage())

    update(2, 2).check_one_version("they ran")
    with pytest.raises(WeightsChangedError, match="the weights changed while they ran"):
        update(1, 2).check_one_version("they ran")
