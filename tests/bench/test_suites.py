"""Suites that start Ray are not run here; their clients are, against a server without it."""

import inspect
import re
from pathlib import Path
from random import Random

import pytest
import typer
from compressed_tensors.compressors import unpack_from_int32
from safetensors.torch import load_file
from typer.testing import CliRunner

from octavo.bench import server
from octavo.bench.suites import SUITES, batch, engine, experts, load_suite, quantization, soak
from octavo.bench.workloads import WORKLOADS, Job
from octavo.cli.main import app
from octavo.engine.errors import EngineError
from tests.support.local_server import local_server


def short_jobs(rng):
    return [Job([5, 6, 7], 3)]


def bench(*arguments):
    environment = {"OCTAVO_API_KEY": "for another server", "COLUMNS": "300"}
    return CliRunner().invoke(app, ["bench", *arguments], env=environment, catch_exceptions=False)


@pytest.mark.parametrize("name", SUITES)
def test_a_suite_needs_no_flag_and_has_one_for_each_parameter(name):
    flags = {option.name for option in typer.main.get_command(app).commands["bench"].params}
    for parameter in inspect.signature(load_suite(name)).parameters.values():
        assert parameter.name in flags
        assert parameter.default is not parameter.empty


@pytest.mark.slow
def test_updates_are_measured_beside_a_restart(tiny):
    result = bench("--suite", "updates", "--model", tiny("llama"), "--repeats", "1")
    assert len(re.findall(r"\d+% of that; peak \+\d", result.stdout)) == 4
    assert "Level 2 sleep" in result.stdout


def test_the_command_prints_a_suites_report(monkeypatch):
    monkeypatch.setattr(engine, "_BACKLOGS", [(3, 64), (1000, 128)])
    result = bench("--suite", "scheduler", "--repeats", "1")
    assert re.sub(r"\d+\.\d\d", "T", result.stdout).splitlines() == [
        "3 waiting, 64 cached blocks: T ms a step",
        "1,000 waiting, 128 cached blocks: T ms a step",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--suite nothing", "no suite is called 'nothing'"),
        ("--suite scheduler --json", "--suite scheduler takes --repeats, but not --json"),
        ("--only text", "--only needs --suite"),
    ],
)
def test_a_flag_without_effect_is_refused(arguments, message):
    result = bench(*arguments.split())
    assert result.exit_code == 2
    assert message in result.stderr


def test_more_jobs_than_a_workload_has_are_new_ones():
    mixed = WORKLOADS["mixed"]
    jobs = mixed.take(100, seed=3)
    assert jobs[:48] == mixed.jobs(Random(3))
    assert len({tuple(job.prompt) for job in jobs}) == len(jobs) == 100


@pytest.mark.slow
def test_the_experts_suite_compares_with_every_baseline(tiny, monkeypatch):
    monkeypatch.setitem(WORKLOADS, "single", WORKLOADS["single"]._replace(jobs=short_jobs))
    lines = list(experts.experts(tiny("mixtral-wide"), workload=["single"]))
    assert [line.endswith("1 of 1 outputs agree") for line in lines] == [0, *[1] * 6, 0]


def test_the_4_bit_copy_is_the_model_rounded_to_16_levels(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(quantization, "_GROUP_SIZE", 32)
    copy = Path(quantization._save_4_bit(tiny("phi3-wide"), tmp_path), "model.safetensors")
    name = "model.layers.0.mlp.down_proj.weight"
    weight = load_file(Path(tiny("phi3-wide"), copy.name))[name]
    stored = load_file(copy)
    codes = unpack_from_int32(stored[f"{name}_packed"], 4, weight.shape)
    steps = stored[f"{name}_scale"].repeat_interleave(32, dim=1)
    assert ((codes * steps - weight).abs() <= 0.501 * steps).all()


@pytest.mark.slow
def test_a_command_that_fails_is_an_error_and_no_figure(tmp_path):
    """Both refuse a folder without a model before they start Ray."""
    with pytest.raises(EngineError, match="serve exited with status 1"):
        server.serving(str(tmp_path)).__enter__()
    with pytest.raises(EngineError, match="batch exited with status 1"):
        next(batch.scale(str(tmp_path), requests=1))


@pytest.mark.slow
async def test_the_soak_tells_right_replies_from_wrong_ones(tiny, monkeypatch):
    with local_server(tiny("llama")) as client:
        url = f"http://127.0.0.1:{client.base_url.port}"
        kinds = await soak.send_requests(url, range(40), concurrency=4)
        assert kinds.total() == 40
        assert kinds.keys() == {"whole", "stream", "choice", "invalid", "abandoned"}

        monkeypatch.setattr(soak, "_INVALID_FIELDS", [{"temperature": 1}])
        with pytest.raises(EngineError, match="wrong reply: 200"):
            await soak.send_requests(url, range(40), concurrency=1)
