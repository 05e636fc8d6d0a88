"""`octavo bench` on its own: Octavo beside its baselines."""

import json
from importlib.util import find_spec
from pathlib import Path

import typer
from rich.console import Console
from rich.table import Table

from octavo.bench import plots
from octavo.bench.comparison import BASELINES, Measurement, can_run, measure
from octavo.bench.setting import Setting
from octavo.cli.progress import console, stage
from octavo.engine.errors import ConfigError


def choose_baselines(wanted: list[str] | None, setting: Setting) -> list[str]:
    """Those that `--peer` names, or else all that are installed."""
    for name in wanted or ():
        if name not in BASELINES:
            known = ", ".join(BASELINES)
            raise typer.BadParameter(f"no peer is called {name!r}; there are {known}")
    chosen = []
    for name in wanted or BASELINES:
        remedy = _how_to_install(name, setting)
        if remedy is None:
            chosen.append(BASELINES[name])
        elif wanted:
            raise ConfigError(f"{name} is not installed: {remedy}")
        else:
            console.print(f"Leaving out {name}. To include it: {remedy}", markup=False)
    return chosen


def _how_to_install(name: str, setting: Setting) -> str | None:
    """None if it is there."""
    if name == "ctranslate2" and not find_spec("ctranslate2"):
        return "pip install 'octavo[bench]'"
    if name == "openvino" and not _holds(setting.openvino, "bin/optimum-cli"):
        return "give --openvino an environment with openvino-genai and optimum-intel[openvino]"
    if name == "llama.cpp" and not _holds(setting.llama_cpp, "build/bin/llama-server"):
        return "give --llama-cpp its source, with build/bin/llama-server built"
    return None


def _holds(folder: Path | None, program: str) -> bool:
    return folder is not None and (folder / program).is_file()


def bench_engines(
    workloads: list[str],
    baselines: list[str],
    setting: Setting,
    seed: int,
    repeats: int,
    plot: Path | None,
    as_json: bool,
) -> None:
    figure = plots.new_figure(8, 3.6) if plot else None  # first, since matplotlib may be missing
    results = []
    for name in workloads:
        unable = [baseline for baseline in baselines if not can_run(baseline, name, setting)]
        if unable:
            console.print(f"{', '.join(unable)} cannot run {name} in {setting.precision}.")
        with stage(f"Running {name}"):
            results += measure(name, baselines, setting, seed, repeats)
    if as_json:
        print(json.dumps([result.to_json() for result in results]))
    else:
        Console().print(_table(results))
    if plot:
        plots.plot_speeds(figure, results)
        plots.save(figure, plot)


def _table(results: list[Measurement]) -> Table:
    table = Table("Workload", "Engine", "Seconds", "Lead", "Of floor", "Agree", "Peak GB")
    for result in results:
        is_octavo = result.engine == "octavo"
        table.add_row(
            result.workload if is_octavo else "",
            result.engine,
            f"{result.seconds:.2f}",
            "" if is_octavo else f"{result.ratio:.2f}x",
            f"{result.floor_share:.0%}",
            "" if is_octavo else f"{result.num_agreeing}/{result.num_jobs}",
            f"{result.peak_bytes / 1e9:.2f}",
        )
    return table
