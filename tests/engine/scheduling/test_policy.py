"""Who runs first. That nobody's tokens change is left to test_random_traffic.py."""

from collections import Counter
from itertools import count

import pytest

from octavo.engine.limits import Limits
from octavo.engine.request import Request
from octavo.engine.sampling_params import SamplingParams
from octavo.engine.scheduling.scheduler import Scheduler
from tests.support.fake_runner import FakeRunner


class Traffic:
    """A request's id is its caller, and then a number. No two prompts share a token."""

    def __init__(self, rows=8, budget=32, num_blocks=1000):
        limits = Limits(10**6, 512, 0, 4, num_blocks, [])
        options = {"max_num_seqs": rows, "token_budget": budget, "prefix_caching": True}
        self.scheduler = Scheduler(limits, **options)
        self._runner = FakeRunner(limits)
        self._numbers = count()

    def add(self, caller, prompt, new, times=1, priority=0):
        for _ in range(times):
            number = next(self._numbers)
            params = SamplingParams(max_tokens=new)
            request = Request(f"{caller} {number}", [number] * prompt, params, 0)
            request.caller = caller
            request.priority = priority
            self.scheduler.add(request)

    def step(self):
        """The callers of the tokens that it made."""
        deltas = self.scheduler.retire(self._runner.run(self.scheduler.plan()))
        return [delta.request_id.split()[0] for delta in deltas]

    def run(self, steps):
        return [caller for _ in range(steps) for caller in self.step()]

    def drain(self):
        callers = []
        while self.scheduler.has_work:
            callers += self.step()
        return callers


FULL_OF = {
    "rows": ({}, {"prompt": 2, "new": 100}),
    "blocks": ({"num_blocks": 24}, {"prompt": 15, "new": 60}),
    "long prompts": ({}, {"prompt": 200, "new": 1}),
    "short prompts": ({"rows": 64}, {"prompt": 8, "new": 1}),
}


@pytest.mark.parametrize(("options", "shape"), FULL_OF.values(), ids=FULL_OF)
@pytest.mark.parametrize("steps_before", [1, 2, 9])
def test_a_short_request_is_served_at_once_beside_a_large_call(options, shape, steps_before):
    traffic = Traffic(**options)
    traffic.add("large", times=1000, **shape)
    traffic.run(steps_before)
    traffic.add("short", prompt=8, new=3)
    assert ["short" in traffic.step() for _ in range(3)] == [True] * 3


@pytest.mark.parametrize("head_start", [0, 200])
@pytest.mark.parametrize("other", [(4, 20), (1, 5), (12, 60)])
def test_two_saturating_callers_get_equal_tokens(head_start, other):
    """Whatever the size of their requests, and however long one has had the engine alone."""
    traffic = Traffic()
    traffic.add("a", prompt=4, new=20, times=600)
    traffic.run(head_start)
    traffic.add("b", *other, times=600)
    tokens = Counter(traffic.run(400))
    assert 0.45 < tokens["a"] / tokens.total() < 0.55


def test_prompt_tokens_count_too():
    traffic = Traffic()
    traffic.add("long", prompt=100, new=1, times=100)
    traffic.add("short", prompt=10, new=1, times=1000)
    requests = Counter(traffic.run(150))
    assert 8 < requests["short"] / requests["long"] < 12


def test_a_lone_caller_keeps_its_order_and_is_never_preempted():
    traffic = Traffic()
    traffic.add("a", prompt=4, new=10, times=40)
    assert len(traffic.run(10)) == 80
    traffic.drain()
    assert traffic.scheduler.stats().num_preemptions == 0


def test_one_off_callers_are_served_as_they_came():
    traffic = Traffic(rows=2)
    for number in range(12):
        traffic.add(str(number), prompt=40, new=1)
        traffic.run(number % 3 == 0)
    served = traffic.drain()
    assert served == sorted(served, key=int)
    assert traffic.scheduler.stats().num_preemptions == 0


def test_a_stream_of_one_off_callers_starves_no_large_call():
    traffic = Traffic(rows=1)
    traffic.add("large", prompt=4, new=1, times=100)
    for number in range(3):
        traffic.add(f"early{number}", prompt=4, new=1)
    served = []
    for number in range(100):
        traffic.add(str(number), prompt=4, new=1)
        served += traffic.step()
    assert served[50:].count("large") >= 2


def test_lower_priorities_run_first_whoever_calls():
    traffic = Traffic(rows=1)
    for caller, priority in [("c", 5), ("b", 0), ("a", -(2**31)), ("b", 0)]:
        traffic.add(caller, prompt=4, new=1, priority=priority)
    assert traffic.drain() == ["a", "b", "b", "c"]


def test_an_urgent_request_takes_a_row_and_the_whole_budget():
    traffic = Traffic(rows=2)
    traffic.add("a", prompt=4, new=50)
    traffic.add("b", prompt=400, new=1)
    traffic.run(2)
    traffic.add("urgent", prompt=64, new=1, priority=-1)
    assert traffic.run(2) == ["urgent"]
    assert traffic.scheduler.stats().num_preemptions == 1


def test_lack_of_memory_preempts_the_worst_priority_though_it_is_older():
    traffic = Traffic(num_blocks=8)
    traffic.add("old", prompt=4, new=24, priority=1)
    traffic.step()
    traffic.add("young", prompt=4, new=24)
    assert traffic.run(24).count("young") == 24
    assert traffic.scheduler.stats().num_preemptions > 0
