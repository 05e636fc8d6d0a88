"""`scripts/gpu_check.py`, as far as it runs without a GPU."""

import gc
import json
import os
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

from tests.support.devices import CPU

pytest.importorskip("triton")

from octavo.bench.gpu import correctness, session, tuning
from octavo.bench.gpu.models import start_engine
from octavo.kernels.reference.backend import ReferenceKernels
from octavo.kernels.triton.tiles import DEFAULT_TILES, load_tiles

ROOT = Path(__file__).parents[2]

# Every process of the check runs this first.
SITE = f"""
import gc, sys
gc.set_threshold({gc.get_threshold()[0]})
sys.modules.update(dict.fromkeys(["ray", "pydantic", "numba"]))
if "multiprocessing.forkserver" in " ".join(sys.orig_argv):
    sys.path.append({str(ROOT)!r})
    from tests.support.interpreter import speed_up_triton_interpreter
    speed_up_triton_interpreter()
"""


def run_check(folder, *flags):
    """Its report."""
    (folder / "sitecustomize.py").write_text(SITE)
    env = {"PYTHONPATH": str(folder), "HF_HUB_OFFLINE": "1", "OCTAVO_TILES": str(folder)}
    command = [sys.executable, ROOT / "scripts/gpu_check.py", "--cpu", *flags]
    subprocess.run(command, cwd=folder, env=os.environ | env, check=True)
    return json.loads((folder / "gpu-report.json").read_text())


@pytest.mark.slow
def test_it_passes_without_ray_pydantic_numba_or_the_hub(tmp_path):
    report = run_check(tmp_path)
    assert report["version"] == 1
    assert report["machine"]["torch"] == torch.__version__
    statuses = {part["name"]: part["status"] for part in report["parts"]}
    assert statuses.pop("memory") == "n/a"
    assert set(statuses.values()) == {"ok"}
    wanted = {"graphs t5 float32", "batch invariance float32", "ranks: one is frozen"}
    wanted |= {"graphs int8 experts float32", "speed: experts", "speed: packed products"}
    assert wanted | {"kernels float16", "sleep and update", "speed: throughput"} <= statuses.keys()


@pytest.mark.slow
def test_a_crash_or_a_hang_costs_one_part():
    run = partial(session.run_apart, device=CPU)
    assert run(partial(os._exit, 3), seconds=99) == ("FAIL", "its process ended with status 3")
    assert run(partial(time.sleep, 999), seconds=1) == ("FAIL", "it had not finished after 1 s")
    assert run(os.getpid, seconds=99)[1] != run(os.getpid, seconds=99)[1]
    assert run(os.getpid, seconds=0) == ("SKIP", "out of time")


def test_tuning_writes_the_fastest_tile_that_fits_and_is_correct(tmp_path, monkeypatch):
    from triton.runtime.errors import OutOfResources

    def seconds(device, name, tile):
        if tile.num_stages == 4:
            raise OutOfResources(300_000, 200_000, "shared memory")
        return 1 / tile.depth / tile.num_warps + abs(tile.programs - 1024)

    monkeypatch.setenv("OCTAVO_TILES", str(tmp_path))
    monkeypatch.setattr(tuning, "_time", seconds)
    monkeypatch.setattr(tuning, "_is_correct", lambda device, name, tile: name != "decode 128")
    for name in ("decode 64", "decode 128", "prefill 128"):  # faster, wrong, and faster by noise
        tuning.tune(CPU, name)

    tiles = load_tiles(CPU)
    fastest = replace(DEFAULT_TILES["decode 64"], depth=128, num_warps=8, programs=1024)
    assert tiles == DEFAULT_TILES | {"decode 64": fastest}


@pytest.mark.slow
def test_tuning_times_real_kernels_and_reports_its_table(tmp_path):
    report = run_check(tmp_path, "--tune", "--only", "tune packed decode")
    table = json.loads((tmp_path / "interpreter.json").read_text())
    assert list(table["tiles"]) == ["packed decode"]
    assert report["tiles"] == {"interpreter.json": table}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["matmul", "experts prefill", "long prefill 64"])
def test_each_kind_of_tile_can_be_timed(name):
    assert tuning._AXES.keys() == tuning._SIZES.keys() == {*map(tuning.role_of, tuning.TUNED)}
    assert tuning._time(CPU, name, DEFAULT_TILES[name]) > 0


def test_a_sampler_that_always_draws_token_0_is_no_near_tie(monkeypatch):
    options = correctness.SMALL_ENGINE | {"kernel_backend": "reference", "dtype": "bfloat16"}
    engine = start_engine("llama", CPU, **options)
    expected = correctness.serve(engine)
    assert correctness.compare(expected, expected, "bfloat16")

    engine.reset()
    with monkeypatch.context() as patch:
        patch.setattr(ReferenceKernels, "gumbel_argmax", lambda self, x, *_: x[:, 0].long() * 0)
        actual = correctness.serve(engine)
    with pytest.raises(AssertionError, match=r"it drew \[0, 0, 0\]"):
        correctness.compare(actual, expected, "bfloat16")
