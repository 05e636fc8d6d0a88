from dataclasses import fields
from random import Random

import pytest

from octavo.bench.floor import count_unshared_tokens
from octavo.bench.workloads import WORKLOADS
from octavo.engine.cache.bloom_filter import MIN_BITS, key_hashes, unpack_bloom_filter
from octavo.engine.cache.keys import extend_keys, root_key
from octavo.engine.cache_groups import CacheGroup
from octavo.engine.errors import InvalidRequestError
from octavo.engine.limits import Limits
from octavo.engine.request import Request
from octavo.engine.sampling_params import SamplingParams
from octavo.engine.scheduling.scheduler import Scheduler
from octavo.engine.scheduling.sequence import Sequence
from tests.support.fake_runner import FakeRunner

FULL = [CacheGroup("full", [0])]
WINDOWED = [CacheGroup("window", [0], 32)]
MIXED = [CacheGroup("full", [0]), CacheGroup("window", [1], 32)]


class Bench:
    def __init__(self, num_blocks=64, budget=512, groups=FULL):
        limits = Limits(30_000, 512, 4, 16, num_blocks, [], cache_groups=groups)
        self.scheduler = Scheduler(limits, max_num_seqs=8, token_budget=budget, prefix_caching=True)
        self.runner = FakeRunner(limits)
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


@pytest.mark.parametrize("groups", [FULL, WINDOWED, MIXED])
@pytest.mark.parametrize("together", [True, False])
def test_no_token_is_computed_twice_wherever_prompts_part(groups, together):
    """The third parts from the second inside the block that the second copied from the first."""
    prompts = [[*range(21), 100], [*range(18), *range(200, 206)], [*range(18), 200, 201, 300]]
    bench = Bench(groups=groups)
    for index, prompt in enumerate(prompts):
        bench.add(str(index), prompt)
        if not together:
            bench.drain()
    bench.drain()
    assert len(bench.plans) == (1 if together else 3)
    assert bench.runner.num_tokens_run == count_unshared_tokens(prompts)


def test_a_partial_hit_that_is_evicted_for_its_own_copy_keeps_its_groups_apart():
    """The fake runner checks whose KV each slot holds."""
    bench = Bench(num_blocks=4, groups=MIXED)
    bench.cached(range(100, 148))
    bench.cached(range(10))
    assert bench.cached(range(20)) == 10


def test_a_step_copies_a_bounded_number_of_slots(monkeypatch):
    monkeypatch.setattr("octavo.engine.cache.copies._MAX_SLOTS", 20)
    bench = Bench()
    bench.add("a", range(15), n=4)
    bench.drain()
    assert len(bench.plans[0].slot_copies) == 20


def test_prompts_that_share_only_a_first_token_copy_nothing():
    bench = Bench()
    bench.cached([1, *range(10, 30)])
    assert bench.cached([1, *range(40, 60)]) == 0


@pytest.mark.parametrize("seed", range(3))
def test_each_choice_reruns_only_the_position_that_scores_its_first_token(seed):
    prompts = [job.prompt for job in WORKLOADS["choices"].jobs(Random(seed))]
    bench = Bench(num_blocks=256)
    for index, prompt in enumerate(prompts):
        bench.add(str(index), prompt, max_tokens=0, prompt_logprobs=0)
    bench.drain()
    assert bench.runner.num_tokens_run == count_unshared_tokens(prompts) + len(prompts) - 1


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
    bench.cached(range(32), prompt_logprobs=2)
    assert bench.cached(range(40), prompt_logprobs=2) == 32
    spans = bench.plans[-1].spans
    assert (spans.starts[0], spans.write_from[0], spans.ends[0]) == (31, 32, 40)


@pytest.mark.parametrize(
    ("stored", "wanted", "reused"), [(None, 0, 0), (1, 2, 0), (2, 1, 39), (2, None, 39)]
)
def test_scores_are_reused_only_if_wide_enough(stored, wanted, reused):
    bench = Bench()
    bench.cached(range(40), prompt_logprobs=stored)
    assert bench.cached(range(40), prompt_logprobs=wanted) == reused
    assert bench.cached(range(40), prompt_logprobs=wanted) == 39


def test_a_salt_keeps_caches_apart():
    bench = Bench()
    assert [bench.cached(range(40), salt=salt) for salt in ("a", "b", None, "a")] == [0, 0, 0, 39]


def test_generated_tokens_are_cached_for_the_next_turn():
    bench = Bench()
    bench.add("first", range(10), max_tokens=30)
    reply = [token for _ in range(30) for token in bench.step()[0].token_ids]
    assert bench.cached([*range(10), *reply, 7]) == 39


def test_a_running_id_cannot_be_reused():
    bench = Bench()
    bench.add("a", [1])
    with pytest.raises(InvalidRequestError, match="already running"):
        bench.add("a", [2])


def test_a_sequence_has_at_most_15_fields():
    assert len(fields(Sequence)) <= 15
    assert "__dict__" not in dir(Sequence)  # so none can be added on the side


@pytest.mark.parametrize("groups", [FULL, WINDOWED, MIXED])
@pytest.mark.parametrize("params", [{"prompt_logprobs": 1}, {"beam_width": 2}])
def test_what_began_before_a_reset_is_never_published(groups, params):
    bench = Bench(budget=20, groups=groups)
    bench.add("old", range(70), max_tokens=30, **params)
    bench.step()
    bench.scheduler.reset_prefix_cache()
    bench.drain()
    assert not unpack_bloom_filter(bench.scheduler.bloom_filter()).any()
    # With its first block back, any stale ones after it would be found.
    assert bench.cached(range(17), prompt_logprobs=1) == 0
    assert bench.cached(range(70), prompt_logprobs=1) == 16
    assert bench.cached(range(70), prompt_logprobs=1) == 69


@pytest.mark.parametrize("groups", [WINDOWED, MIXED])
def test_a_prompt_far_beyond_the_window_still_hits(groups):
    bench = Bench(budget=24, groups=groups)
    assert bench.cached(range(260), max_tokens=50, prompt_logprobs=1) == 0
    assert bench.cached(range(260)) == 259
    assert bench.cached(range(260), prompt_logprobs=1) == 259
    assert bench.cached(range(300)) == 260
    assert bench.cached([*range(100), 0]) == 100


def test_a_hit_ends_where_every_group_can_resume():
    bench = Bench(num_blocks=10, budget=16, groups=MIXED)
    bench.cached(range(145))  # 9 full blocks in each group leave 2 of the 20 blank
    bench.cached(range(500, 533))  # takes 6, and so evicts the window's first 4
    # The full group has all of these, but the window group lacks block 3.
    assert bench.cached([*range(96), 0]) == 96
    assert bench.cached([*range(80), 0]) == 0


def test_routers_see_a_prompt_whose_first_blocks_were_evicted():
    def is_advertised(prompt):
        keys = []
        extend_keys(keys, root_key(Request("", [], SamplingParams(), 0)), prompt, 16)
        bloom_filter = unpack_bloom_filter(bench.scheduler.bloom_filter())
        return [bool(bloom_filter[bit // 8] >> bit % 8 & 1) for bit in key_hashes(keys) % MIN_BITS]

    bench = Bench(num_blocks=10, budget=16, groups=WINDOWED)
    bench.cached(range(145))
    bench.cached(range(500, 565))
    assert is_advertised(range(145)) == [True] * 9
    assert bench.cached(range(145)) == 144
    assert bench.cached(range(33)) == 0  # its first blocks are really gone
    bench.cached(range(700, 859))
    assert is_advertised(range(145)) == [False] * 9


def test_windows_let_more_sequences_run_at_once():
    def most_running(groups):
        bench = Bench(num_blocks=24, budget=32, groups=groups)
        for index in range(4):
            bench.add(str(index), range(index, index + 200), max_tokens=100)
        bench.drain()
        assert bench.scheduler.stats().num_used_blocks == 0
        return max(len(plan.spans.rows) for plan in bench.plans)

    assert (most_running(FULL), most_running(WINDOWED)) == (1, 4)


def test_usage_counts_blocks_of_all_layers():
    bench = Bench(budget=16, groups=MIXED)
    bench.add("a", range(160), max_tokens=9)
    for _ in range(11):
        bench.step()
    # At position 160, one layer holds 11 blocks and the other 3.
    assert bench.scheduler.stats().num_used_blocks == 7
