import pytest

from octavo.engine.errors import InvalidRequestError
from octavo.engine.limits import Limits
from octavo.engine.request import Request
from octavo.engine.sampling_params import SamplingParams
from octavo.engine.scheduling.scheduler import Scheduler
from tests.support.fake_runner import FakeRunner


class Bench:
    def __init__(self, num_blocks=64, budget=512):
        limits = Limits(1000, 512, 4, 16, num_blocks, [])
        self.scheduler = Scheduler(limits, max_num_seqs=8, token_budget=budget, prefix_caching=True)
        self.runner = FakeRunner(16)
        self.plans = []

    def add(self, name, prompt, salt=None, **params):
        params = SamplingParams(**{"max_tokens": 1} | params)
        self.scheduler.add(Request(name, list(prompt), params, 0, cache_salt=salt))

    def step(self):
        self.plans.append(self.scheduler.plan())
        return self.scheduler.retire(self.runner.run(self.plans[-1]))

    def drain(self):
        """The cached tokens of each request."""
        cached = {}
        while self.scheduler.has_work:
            cached |= {delta.request_id: delta.num_cached_tokens for delta in self.step()}
        return cached

    def cached(self, prompt, **options):
        self.add("probe", prompt, **options)
        return self.drain()["probe"]


def test_requests_that_arrive_together_compute_a_shared_prefix_once():
    bench = Bench()
    for i in range(4):
        bench.add(str(i), [*range(64), 100 + i], prompt_logprobs=1)
    assert bench.drain() == {"0": 0, "1": 64, "2": 64, "3": 64}
    assert len(bench.plans) == 1
    assert bench.runner.num_tokens_run == 65 + 3 * 2


def test_decoding_goes_on_while_a_long_prompt_is_chunked():
    bench = Bench(budget=10)
    bench.add("short", [1], max_tokens=20)
    bench.add("long", range(100, 145))
    for _ in range(4):
        assert [delta.request_id for delta in bench.step()] == ["short"]
    assert [delta.request_id for delta in bench.step()] == ["short", "long"]


def test_the_least_recently_used_prefix_is_evicted_tail_first():
    bench = Bench(num_blocks=5)
    old, recent = [*range(32), 0], [*range(100, 132), 0]
    for prompt in (recent, old, recent, [*range(200, 216), 0]):
        bench.cached(prompt)
    assert bench.cached(recent) == 32
    assert bench.cached(old) == 16


def test_a_scorer_reruns_one_cached_position_with_its_write_off():
    bench = Bench()
    bench.cached(range(33), prompt_logprobs=2)
    assert bench.cached(range(40), prompt_logprobs=2) == 32
    spans = bench.plans[-1].spans
    assert (spans.starts[0], spans.write_from[0], spans.ends[0]) == (31, 32, 40)


@pytest.mark.parametrize(
    ("stored", "wanted", "reused"), [(None, 0, 0), (1, 2, 0), (2, 1, 32), (2, None, 32)]
)
def test_scores_are_reused_only_if_wide_enough(stored, wanted, reused):
    bench = Bench()
    bench.cached(range(40), prompt_logprobs=stored)
    assert bench.cached(range(40), prompt_logprobs=wanted) == reused
    assert bench.cached(range(40), prompt_logprobs=wanted) == 32


def test_a_salt_keeps_caches_apart():
    bench = Bench()
    assert [bench.cached(range(40), salt=salt) for salt in ("a", "b", None, "a")] == [0, 0, 0, 32]


def test_generated_tokens_are_cached_for_the_next_turn():
    bench = Bench()
    bench.add("first", range(10), max_tokens=30)
    reply = [token for _ in range(30) for token in bench.step()[0].token_ids]
    assert bench.cached([*range(10), *reply, 7]) == 32


def test_a_running_id_cannot_be_reused():
    bench = Bench()
    bench.add("a", [1])
    with pytest.raises(InvalidRequestError, match="already running"):
        bench.add("a", [2])
