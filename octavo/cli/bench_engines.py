"""`octavo bench` on its own: Octavo beside its baselines."""

import json
from importlib.util import find_spec
from pathlib import Path

import typer
from rich.console import Console
from rich.table import Table

from octavo.bench import plots
from octavo.bench.comparison import BASELINES, Measurement, measure
from octavo.cli.progress import console, stage
from octavo.engine.errors import ConfigError


def choose_baselines(wanted: list[str] | None) -> list[str]:
    """Those that `--peer` names, or else all that are installed."""
    names = list(wanted or BASELINES)
    for name in names:
        if name not in BASELINES:
            known = ", ".join(BASELINES)
            raise typer.BadParameter(f"no peer is called {name!r}; there are {known}")
    if "ctranslate2" in names and not find_spec("ctranslate2"):
        if wanted:
            raise ConfigError("ctranslate2 is not installed: pip install 'octavo[bench]'")
        console.print("Leaving out ctranslate2. To include it: pip install 'octavo[bench]'")
        names.remove("ctranslate2")
    return [BASELINES[name] for name in names]


def bench_engines(
    workloads: list[str],
    baselines: list[str],
    model: str | None,
    seed: int,
    repeats: int,
    plot: Path | None,
    as_json: bool,
) -> None:
    figure = plots.new_figure(8, 3.6) if plot else None  # first, since matplotlib may be missing
    results = []
    for name in workloads:
        with stage(f"Running {name}"):
            results += measure(name, baselines, model, seed, repeats)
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
            "" if is_octavo else f"{result.ratio:.1f}x",
            f"{result.floor_share:.0%}",
            "" if is_octavo else f"{result.num_agreeing}/{result.num_jobs}",
            f"{result.peak_bytes / 1e9:.2f}",
        )
    return table
