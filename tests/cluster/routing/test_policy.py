from collections import Counter
from concurrent.futures import Future
from types import SimpleNamespace
from uuid import uuid4

import numpy as np
import pytest

from octavo.cluster.routing import policy as policy_module
from octavo.cluster.routing.info import RoutingInfo
from octavo.cluster.routing.policy import RoutingPolicy
from octavo.cluster.routing.replica_set import replica_set_of
from octavo.cluster.routing.router import PrefixRouter
from octavo.engine.cache.bloom_filter import MIN_BITS, BloomFilter, unpack_bloom_filter
from octavo.engine.cache.keys import extend_keys, root_key
from octavo.engine.request import Request
from octavo.engine.sampling_params import SamplingParams
from tests.engine.scheduling.test_scheduler import Bench


def policy_for(*names, strategy="prefix"):
    policy = RoutingPolicy(strategy)
    policy.set_replicas(names)
    return policy


def routing_for(prompt, **fields):
    return RoutingInfo(
        Request(uuid4().hex, list(prompt), SamplingParams(), 0, **fields), block_size=16
    )


def send(policy, prompt, finish=True, **fields):
    routing = routing_for(prompt, **fields)
    policy.dispatch(routing, policy.rank(routing)[0])
    if finish:
        policy.end(routing)
    return routing.replica


def uncached(policy, prompt):
    return policy._caches.uncached_tokens(routing_for(prompt), slice(None)).tolist()


def test_new_prefixes_spread_and_repeats_return():
    policy = policy_for("a", "b", "c")
    prefixes = [range(start, start + 300) for start in (0, 1000, 2000)]
    homes = [send(policy, prefix) for prefix in prefixes]
    assert sorted(homes) == ["a", "b", "c"]
    order = (2, 2, 0, 1, 0, *[2] * 100)
    assert [send(policy, [*prefixes[i], 7, 8]) for i in order] == [homes[i] for i in order]


def test_a_repeat_follows_a_prefix_that_is_still_being_computed():
    policy = policy_for("a", "b")
    assert len({send(policy, [*range(300), i], finish=False) for i in range(3)}) == 1


def test_a_popular_prefix_stays_while_its_replica_is_lightly_loaded():
    policy = policy_for("a", "b")
    homes = [send(policy, range(300), finish=i < 100) for i in range(103)]
    assert set(homes) == {"a"}


def test_a_burst_on_one_prefix_is_shared_and_a_new_replica_gets_traffic():
    def burst():
        return Counter(send(policy, [*range(512), *[i] * 10], finish=False) for i in range(64))

    policy = policy_for("a", "b")
    assert min(burst().values()) >= 24
    policy.set_replicas(["a", "b", "c"])
    assert burst()["c"] >= 21


def test_salts_and_encoder_inputs_are_part_of_the_prefix():
    policy = policy_for("a", "b")
    assert send(policy, range(300), cache_salt="x") != send(policy, range(300), cache_salt="y")
    source = list(range(300))
    homes = [
        send(policy, [0], encoder_token_ids=ids)
        for ids in (source, [*source, 1], [*source, 1], source)
    ]
    assert homes[0] == homes[3] != homes[1] == homes[2]


def test_a_bloom_filter_corrects_what_the_router_assumed():
    policy, engine = policy_for("a"), Bench(num_blocks=20)

    def report():
        policy.hear("a", engine.scheduler.stats().num_steps, engine.scheduler.bloom_filter())

    ours, foreign = range(160), range(200, 440)
    policy.dispatch(routing := routing_for(ours), "a")
    report()  # it is still queued
    assert uncached(policy, ours) == [0]
    policy.prompt_done(routing, num_steps=1)
    report()  # older than the step that computed it
    assert uncached(policy, ours) == [0]

    engine.cached(ours)
    engine.cached(foreign)  # from another gateway; it evicts half of ours
    report()
    assert (uncached(policy, ours), uncached(policy, foreign)) == ([80], [0])
    policy.set_replicas(["restarted", "a"])
    assert uncached(policy, foreign) == [240, 0]


def test_other_gateways_load_counts_and_a_suspect_comes_last():
    policy = policy_for("a", "b")
    assert send(policy, range(300)) == "a"
    policy.set_foreign_loads([{"a": [500, 1]}, {"a": [500, 1], "gone": [1, 1]}])
    assert policy.rank(routing_for(range(300))) == ["b", "a"]
    policy.suspect("b")
    assert policy.rank(routing_for(range(300))) == ["a", "b"]


@pytest.mark.parametrize(("strategy", "homes"), [("round_robin", "abab"), ("least_loaded", "abbb")])
def test_the_plain_strategies_ignore_prefixes(strategy, homes):
    policy = policy_for("a", "b", strategy=strategy)
    first = send(policy, range(300), finish=False)
    assert first + "".join(send(policy, range(300)) for _ in range(3)) == homes


def test_load_follows_a_request_and_returns_to_zero():
    policy, routing = policy_for("a", "b"), routing_for(range(100))
    for name, other in ["ab", "ab", "ba"]:
        policy.dispatch(routing, name)
        assert policy.own_loads() == {name: [100, 1], other: [0, 0]}
    policy.prompt_done(routing, 1)
    assert policy.own_loads() == {"a": [0, 0], "b": [0, 1]}
    policy.end(routing)
    policy.dispatch(routing, "a")  # the router's thread may be late
    assert policy.own_loads() == {"a": [0, 0], "b": [0, 0]}


async def test_a_routing_error_falls_back_to_every_replica(monkeypatch):
    monkeypatch.setattr(replica_set_of("broken").policy, "rank", lambda routing: 1 / 0)
    router = SimpleNamespace(_deployment_id=SimpleNamespace(name="broken"))
    replicas = [SimpleNamespace(replica_id=SimpleNamespace(unique_id=name)) for name in "ab"]
    pending = SimpleNamespace(
        kwargs={"routing": routing_for([1])}, routing_context=SimpleNamespace(), future=Future()
    )
    assert await PrefixRouter.choose_replicas(router, replicas, pending) == [replicas]


def filter_of(*prompts, extra_keys=0):
    bloom_filter = BloomFilter()
    for prompt in prompts:
        keys = []
        extend_keys(keys, root_key(Request("", [], SamplingParams(), 0)), list(prompt), 16)
        for key in keys:
            bloom_filter.add(key)
    for index in range(extra_keys):
        bloom_filter.add((index * 2654435761 % 2**32).to_bytes(16, "little"))
    return bloom_filter.packed()


def queue_on(policy, name, prompts, **fields):
    routings = [routing_for(prompt, **fields) for prompt in prompts]
    for routing in routings:
        policy.dispatch(routing, name)
        routing.is_accepted = True
    return routings


def unrelated(count, length):
    return [[100 + index] * length for index in range(count)]


def test_a_beginning_that_all_prompts_share_leaves_no_replica_unused():
    policy = policy_for(*"abcdefgh")
    homes = Counter(send(policy, [*range(512), *tail]) for tail in unrelated(64, 4000))
    assert len(homes) == 8
    assert max(homes.values()) <= 10


def test_a_host_hit_is_worth_less_than_a_device_hit_and_continues_one():
    policy = policy_for("device", "host", "both", "neither")
    policy.hear("device", 0, filter_of(range(640)), filter_of())
    policy.hear("host", 0, filter_of(), filter_of(range(640)))
    policy.hear("both", 0, filter_of(range(320)), filter_of(range(640)))
    assert uncached(policy, range(640)) == [0, 160, 80, 640]


def test_a_filter_grows_with_its_keys_and_is_read_beside_smaller_ones():
    policy = policy_for("small", "large", "later")
    large = filter_of(range(320), extra_keys=MIN_BITS)
    assert np.unpackbits(unpack_bloom_filter(large)).mean() < 0.4
    policy.hear("small", 0, filter_of(range(160)))
    policy.hear("large", 0, large)
    policy.hear("later", 0, filter_of(range(480)))
    assert uncached(policy, range(1600)) == [1440, pytest.approx(1280, abs=48), 1120]


def test_a_session_stays_until_its_replica_is_much_busier_or_gone(monkeypatch):
    monkeypatch.setattr(policy_module, "_MAX_SESSIONS", 2)
    policy = policy_for("a", "b")
    assert [send(policy, [turn], session="s") for turn in range(3)] == ["a"] * 3
    queue_on(policy, "a", unrelated(1, 100))
    assert send(policy, [3], session="s") == "a"
    [long] = queue_on(policy, "a", unrelated(1, 2000))
    assert send(policy, [4], session="s") == "b"
    policy.end(long)
    assert send(policy, [5], session="s") == "b"
    policy.set_replicas(["a", "c"])
    assert send(policy, [6], session="s") == "c"
    for other in "tu":
        send(policy, [7], session=other)
    assert list(policy._sessions) == ["t", "u"]


def test_a_request_does_not_count_the_queue_that_it_would_overtake():
    policy = policy_for("a", "b")
    send(policy, range(1000))
    queue_on(policy, "a", unrelated(1, 5000), priority=1)
    assert policy.rank(routing_for(range(1000), priority=1))[0] == "b"
    assert policy.rank(routing_for(range(1000), priority=0))[0] == "a"


@pytest.mark.parametrize(
    ("queued", "is_decoding", "home"), [(900, 0, "a"), (2000, 0, "b"), (2000, 1, "a")]
)
def test_a_hit_waits_in_no_queue_that_an_idle_replica_would_shorten(queued, is_decoding, home):
    policy = policy_for("a", "b")
    send(policy, range(1000))
    queue_on(policy, "a", unrelated(1, queued))
    for routing in queue_on(policy, "b", unrelated(is_decoding, 1)):
        policy.prompt_done(routing, 1)
    assert policy.rank(routing_for(range(1000)))[0] == home


def test_the_end_of_a_queue_moves_to_a_new_replica_unless_it_would_lose_a_long_prefix():
    policy = policy_for("a")
    send(policy, range(30_000))
    queued = queue_on(policy, "a", [*unrelated(6, 2000), range(30_001)])
    assert policy.moves() == []
    policy.set_replicas(["a", "new"])
    assert policy.moves() == [(routing, "new") for routing in reversed(queued[3:6])]
    policy.suspect("new")
    assert policy.moves() == []


def test_short_requests_move_only_if_they_lack_a_row():
    policy = policy_for("a", "new")
    queued = queue_on(policy, "a", unrelated(8, 4))
    for routing in queued[:2]:
        policy.prompt_done(routing, 1)
    assert policy.moves() == []
    policy.hear("a", 0, filter_of(), blocked=[routing.request_id for routing in queued[2:]])
    assert [routing for routing, _ in policy.moves()] == queued[:3:-1]


def test_a_short_hit_is_not_worth_the_wait_for_a_row():
    policy = policy_for("a", "b")
    for routing in queue_on(policy, "a", [range(64)] * 4) + queue_on(policy, "b", unrelated(3, 4)):
        policy.prompt_done(routing, 1)
    [last] = queue_on(policy, "a", [range(64)])
    policy.hear("a", 0, filter_of(range(64)), blocked=[last.request_id])
    assert policy.moves() == [(last, "b")]


def test_a_prompt_that_has_begun_stays_while_another_gateways_request_is_blocked():
    policy = policy_for("a", "b")
    queue_on(policy, "a", unrelated(1, 9000))
    policy.set_foreign_loads([{"a": [4, 8]}])
    policy.hear("a", 0, filter_of(), blocked=["foreign"])
    assert policy.moves() == []


def test_a_prompt_stays_for_those_behind_it_that_share_its_prefix():
    policy = policy_for("a", "b")
    policy.prompt_done(*queue_on(policy, "b", [[1]]), 1)
    queue_on(policy, "a", [*unrelated(1, 2000), range(9000)])
    assert len(policy.moves()) == 1
    queue_on(policy, "a", [range(9050)])
    assert policy.moves() == []


def test_an_engine_names_the_requests_that_find_no_room():
    engine = Bench(num_blocks=4)
    for name in "abc":
        engine.scheduler.add(Request(name, [ord(name)] * 30, SamplingParams(max_tokens=2), 0))
    assert engine.scheduler.blocked_requests() == []
    engine.scheduler.plan()
    assert engine.scheduler.blocked_requests() == ["c"]


def test_a_moved_request_goes_where_it_was_sent():
    policy = policy_for("a", "b")
    send(policy, range(1000))
    routing = routing_for(range(1000))
    routing.destination = "b"
    assert policy.rank(routing) == ["b", "a"]
