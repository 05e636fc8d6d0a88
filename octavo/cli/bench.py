"""`octavo bench`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.table import Table
from typer import Option

from octavo.bench.workloads import WORKLOADS
from octavo.cli.progress import stage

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
    peers: Annotated[bool, Option(help="Also run transformers, both ways.")] = True,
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
    from octavo.bench.comparison import contenders_for, measure

    results: list[Measurement] = []
    for name in workload or WORKLOADS:
        ours = None
        for contender in contenders_for(name) if peers else ["octavo"]:
            with stage(f"Running {name} on {contender}"):
                results.append(measure(name, contender, model, seed, repeats, ours))
            ours = ours or results[-1]
    if as_json:
        print(json.dumps([{k: v for k, v in asdict(r).items() if k != "outputs"} for r in results]))
    else:
        Console().print(_table(results))


def _table(results: list["Measurement"]) -> Table:
    table = Table("Workload", "Engine", "Seconds", "Lead", "Agree", "Peak GB")
    for result in results:
        ours = result.contender == "octavo"
        table.add_row(
            result.workload if ours else "",
            result.contender,
            f"{result.seconds:.2f}",
            "" if ours else f"{result.ratio:.1f}x",
            "" if ours else f"{result.num_agreeing}/{len(result.outputs)}",
            f"{result.peak_bytes / 1e9:.2f}",
        )
    return table
