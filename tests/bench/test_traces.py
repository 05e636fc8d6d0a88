import json
from random import Random

import pytest
from typer.testing import CliRunner

from octavo.bench.simulation import traffic
from octavo.bench.simulation.fleet import Fleet
from octavo.bench.trace import TracedRequest, read_trace
from octavo.cli.main import app
from octavo.engine.errors import ConfigError
from tests.support.local_server import local_server


def line(timestamp, input_length, hash_ids, output_length=32):
    fields = {"timestamp": timestamp, "input_length": input_length, "hash_ids": hash_ids}
    return fields | {"output_length": output_length}


@pytest.fixture
def trace(tmp_path):
    """Of its 4,096 prompt tokens, 1,536 repeat."""
    lines = [line(0, 1024, [0, 1]), line(900, 1024, [0, 2]), line(1800, 2048, [0, 1, 3, 4])]
    path = tmp_path / "trace.jsonl"
    path.write_text("".join(json.dumps(each) + "\n" for each in lines))
    return path


def bench(*arguments):
    result = CliRunner().invoke(app, ["bench", *map(str, arguments)])
    assert result.exit_code == 0, result.output
    return result.stdout


def test_a_replay_hits_the_servers_cache_where_the_ids_repeat(tiny, trace):
    with (
        local_server(tiny("llama"), block_size=16) as client,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr("octavo.bench.trace.ORDINARY_IDS", (0, 250))
        flags = ["--shrink", 32, "--speed", 3, "--concurrency", 1, "--json"]
        summary = json.loads(bench("--url", client.base_url, "--trace", trace, *flags))
    assert (summary["requests"], summary["output_tokens"]) == (3, 3)
    assert summary["hit_rate"] == 1536 / 4096
    assert summary["seconds"] >= 0.6


def test_the_simulation_of_a_trace_counts_its_repeats(trace):
    flags = ["--suite", "routing-simulation", "--trace", trace, "--replicas", 3]
    assert "hit_rate: 0.375\npooled_hit_rate: 0.375\n" in bench(*flags)
    assert "hit_rate: 0\npooled_hit_rate: 0.375\n" in bench(*flags, "--routing", "round_robin")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "has no requests"),
        (json.dumps(line(0, 513, [0])), "line 1: 513 tokens need 2 hash_ids"),
        (json.dumps(line(0, 5, [0])) + '\n{"timestamp": 1}', "line 2: input_length: Field req"),
        (json.dumps(line("noon", 5, [0])), "line 1: timestamp: Input should be a valid number"),
    ],
)
def test_a_bad_trace_is_refused_by_line(tmp_path, text, cause):
    path = tmp_path / "trace.jsonl"
    path.write_text(text)
    with pytest.raises(ConfigError, match=cause):
        read_trace(path)


def conversations(seconds):
    """Long prompts in bursts, which all begin alike. Every third continues a recent one."""
    rng = Random(0)
    prompts, requests = [[0]], []
    for index in range(3 * seconds):
        start = rng.choice(prompts[-100:]) if index % 3 == 0 else [0]
        prompts.append([*start, *range(100 * index + 1, 100 * index + rng.randint(2, 40))])
        fields = line(index // 10 * 3333, 512 * len(prompts[-1]), prompts[-1], 300)
        requests.append(TracedRequest(**fields))
    return requests


@pytest.mark.slow
@pytest.mark.parametrize("num_replicas", [8, 32])
def test_long_conversations_use_every_cache_and_wait_beside_no_idle_replica(num_replicas):
    results = Fleet(traffic.traced(conversations(300), 1), num_replicas, 2**19).run()
    assert results["share_of_pooled_hit_rate"] >= 0.85
    assert results["most_tokens_over_mean"] <= 1.3
    assert results["longest_needless_wait_s"] <= 0.3


@pytest.mark.slow
def test_chats_are_balanced_and_hit_like_one_cache():
    results = Fleet(traffic.chats(24, seconds=90, seed=0), 24, 2**16).run()
    assert results["share_of_pooled_hit_rate"] >= 0.95
    assert max(results["most_requests_over_mean"], results["most_tokens_over_mean"]) <= 1.3
