"""`octavo bench`."""

import json
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.table import Table
from typer import Option

from octavo.bench.workloads import WORKLOADS
from octavo.cli.progress import console, stage
from octavo.engine.errors import ConfigError

if TYPE_CHECKING:
    from octavo.bench.comparison import Measurement


def _server(help: str, **options: Any) -> Any:
    return Option(help=help, rich_help_panel="Server", **options)


def bench(
    workload: Annotated[
        list[str] | None,
        Option(help=f"One of {', '.join(WORKLOADS)}. May be repeated. Default: all."),
    ] = None,
    model: Annotated[str | None, Option(help="Instead of the workload's own model.")] = None,
    peers: Annotated[bool, Option(help="Also run the other engines.")] = True,
    peer: Annotated[
        list[str] | None, Option(help="Only ctranslate2, generate or batching. May be repeated.")
    ] = None,
    repeats: Annotated[int, Option(min=1, help="Runs of each; the median is reported.")] = 1,
    seed: Annotated[int, Option(help="Picks the workloads' prompts and lengths.")] = 0,
    as_json: Annotated[bool, Option("--json", help="Print the results as JSON.")] = False,
    plot: Annotated[Path | None, Option(help="Draw them in this .png or .svg file.")] = None,
    url: Annotated[str | None, _server("Load any server with OpenAI's API instead.")] = None,
    requests: Annotated[int | None, _server("Default: as many as the workload has.", min=1)] = None,
    rate: Annotated[
        float | None, _server("Requests a second. Default: all at once.", min=1e-3)
    ] = None,
    concurrency: Annotated[int | None, _server("Most requests at a time.", min=1)] = None,
    chat: Annotated[bool, _server("Send words to the chat route, not token ids.")] = False,
    api_key: Annotated[str | None, _server("Its bearer token.", envvar="OCTAVO_API_KEY")] = None,
) -> None:
    """Time Octavo beside other engines on this machine's CPU, or put load on a server."""
    if unknown := [name for name in workload or () if name not in WORKLOADS]:
        raise typer.BadParameter(
            f"no workload is called {unknown[0]!r}; there are {', '.join(WORKLOADS)}"
        )
    if url is not None:
        from octavo.bench.load import Target
        from octavo.cli.bench_server import bench_server, jobs_of

        name, *others = workload or ["mixed"]
        if others or repeats > 1:
            raise typer.BadParameter("--url runs one workload, once")
        jobs = jobs_of(WORKLOADS[name], seed, requests)
        bench_server(Target(url, model, api_key, chat), jobs, rate, concurrency, plot, as_json)
        return
    if requests or rate or concurrency or chat:
        raise typer.BadParameter("--requests, --rate, --concurrency and --chat need --url")
    _compare(
        workload or list(WORKLOADS),
        _peers(peer) if peers else [],
        model,
        seed,
        repeats,
        plot,
        as_json,
    )


def _peers(wanted: list[str] | None) -> list[str]:
    from octavo.bench.comparison import PEERS

    by_word = {name.split()[-1]: name for name in PEERS}
    for word in set(wanted or ()) - by_word.keys():
        raise typer.BadParameter(f"no peer is called {word!r}; there are {', '.join(by_word)}")
    if "ctranslate2" in (wanted or by_word) and not find_spec("ctranslate2"):
        if wanted:
            raise ConfigError("ctranslate2 is not installed: pip install 'octavo[bench]'")
        console.print("Leaving out ctranslate2. To include it: pip install 'octavo[bench]'")
        del by_word["ctranslate2"]
    return [by_word[word] for word in wanted or by_word]


def _compare(
    workloads: list[str],
    peers: list[str],
    model: str | None,
    seed: int,
    repeats: int,
    plot: Path | None,
    as_json: bool,
) -> None:
    from octavo.bench import plots
    from octavo.bench.comparison import measure

    figure, results = plot and plots.new_figure(8, 3.6), []
    for name in workloads:
        with stage(f"Running {name}"):
            results += measure(name, peers, model, seed, repeats)
    if as_json:
        print(json.dumps(list(map(asdict, results))))
    else:
        Console().print(_table(results))
    if plot:
        plots.plot_speeds(figure, results)
        plots.save(figure, plot)


def _table(results: list["Measurement"]) -> Table:
    table = Table("Workload", "Engine", "Seconds", "Lead", "Of floor", "Agree", "Peak GB")
    for result in results:
        ours = result.contender == "octavo"
        table.add_row(
            result.workload if ours else "",
            result.contender,
            f"{result.seconds:.2f}",
            "" if ours else f"{result.ratio:.1f}x",
            f"{result.floor_share:.0%}",
            "" if ours else f"{result.num_agreeing}/{result.num_jobs}",
            f"{result.peak_bytes / 1e9:.2f}",
        )
    return table
