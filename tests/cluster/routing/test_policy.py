from collections import Counter
from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from octavo.bench.suites.simulation import Simulation
from octavo.cluster.routing.policy import RoutingInfo, RoutingPolicy
from octavo.cluster.routing.replica_set import replica_set_of
from octavo.cluster.routing.router import PrefixRouter
from octavo.engine.request import Request
from octavo.engine.sampling_params import SamplingParams
from tests.engine.scheduling.test_scheduler import Bench


def policy_for(*names, strategy="prefix"):
    policy = RoutingPolicy(strategy)
    policy.set_replicas(names)
    return policy


def routing_for(prompt, **fields):
    return RoutingInfo(Request("", list(prompt), SamplingParams(), 0, **fields), block_size=16)


def send(policy, prompt, finish=True, **fields):
    routing = routing_for(prompt, **fields)
    policy.dispatch(routing, policy.rank(routing)[0])
    if finish:
        policy.end(routing)
    return routing.replica


def uncached(policy, prompt):
    return policy._uncached_tokens(routing_for(prompt), slice(None)).tolist()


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
        policy.set_bloom_filter(
            "a", engine.scheduler.bloom_filter(), engine.scheduler.stats().num_steps
        )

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
    policy.set_foreign_loads({"a": 5000})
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
    for name, expected in [("a", [132, 0]), ("a", [132, 0]), ("b", [0, 132])]:
        policy.dispatch(routing, name)
        assert list(policy.own_loads().values()) == expected
    policy.prompt_done(routing, 1)
    assert policy.own_loads() == {"a": 0, "b": 32}
    policy.end(routing)
    policy.dispatch(routing, "a")  # the router's thread may be late
    assert policy.own_loads() == {"a": 0, "b": 0}


async def test_a_routing_error_falls_back_to_every_replica(monkeypatch):
    monkeypatch.setattr(replica_set_of("broken").policy, "rank", lambda routing: 1 / 0)
    router = SimpleNamespace(_deployment_id=SimpleNamespace(name="broken"))
    replicas = [SimpleNamespace(replica_id=SimpleNamespace(unique_id=name)) for name in "ab"]
    pending = SimpleNamespace(
        kwargs={"routing": routing_for([1])}, routing_context=SimpleNamespace(), future=Future()
    )
    assert await PrefixRouter.choose_replicas(router, replicas, pending) == [replicas]


@pytest.mark.slow
def test_a_simulated_replica_set_is_balanced_and_hits_like_one_cache():
    results = Simulation(24, "prefix", seed=0).run(90)
    assert results["share_of_pooled_hit_rate"] >= 0.9
    assert max(results["most_requests_over_mean"], results["most_tokens_over_mean"]) <= 1.5
