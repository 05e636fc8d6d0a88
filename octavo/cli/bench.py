"""`octavo bench`."""

import inspect
from pathlib import Path
from random import Random
from typing import Annotated, Any, Literal

import typer
from typer import Option

from octavo.bench.setting import Setting
from octavo.bench.suites import SUITES, load_suite
from octavo.bench.workloads import WORKLOADS
from octavo.cli.options import given_flags


def _server(help: str, **options: Any) -> Any:
    return Option(help=help, rich_help_panel="Server", **options)


def _suite(help: str) -> Any:
    return Option(help=help, rich_help_panel="Suites")


def bench(
    context: typer.Context,
    workload: Annotated[
        list[str] | None,
        Option(help=f"One of {', '.join(WORKLOADS)}. May be repeated. Default: all."),
    ] = None,
    model: Annotated[str | None, Option(help="Instead of the workload's own model.")] = None,
    peers: Annotated[bool, Option(help="Also run the baselines.")] = True,
    peer: Annotated[
        list[str] | None,
        Option(
            help="Only openvino, llama.cpp, ctranslate2, generate or batching. May be repeated."
        ),
    ] = None,
    openvino: Annotated[
        Path | None, Option(help="OpenVINO GenAI's virtual environment.", envvar="OCTAVO_OPENVINO")
    ] = None,
    llama_cpp: Annotated[
        Path | None, Option(help="llama.cpp's source, once built.", envvar="OCTAVO_LLAMA_CPP")
    ] = None,
    dtype: Annotated[Literal["float32", "bfloat16"], Option(help="For all engines.")] = "float32",
    quantization: Annotated[Literal["int8"] | None, Option(help="For all engines.")] = None,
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
    suite: Annotated[
        str | None,
        _suite(f"Measure one part of Octavo instead, with its own defaults: {', '.join(SUITES)}."),
    ] = None,
    only: Annotated[str | None, _suite("For stalls: the calls whose name contains this.")] = None,
) -> None:
    """Time Octavo beside other engines on this CPU, put load on a server, or run a suite."""
    for name in workload or ():
        if name not in WORKLOADS:
            known = ", ".join(WORKLOADS)
            raise typer.BadParameter(f"no workload is called {name!r}; there are {known}")
    if suite is not None:
        _run_suite(suite, context)
        return
    if only is not None:
        raise typer.BadParameter("--only needs --suite")

    if url is not None:
        from octavo.bench.load import Target
        from octavo.cli.bench_server import bench_server

        name, *others = workload or ["mixed"]
        if others or repeats > 1:
            raise typer.BadParameter("--url runs one workload, once")
        if dtype != "float32" or quantization:
            raise typer.BadParameter("with --url, the server chooses --dtype and --quantization")
        chosen = WORKLOADS[name]
        jobs = chosen.jobs(Random(seed)) if requests is None else chosen.take(requests, seed)
        bench_server(Target(url, model, api_key, chat), jobs, rate, concurrency, plot, as_json)
        return

    from octavo.cli.bench_engines import bench_engines, choose_baselines

    if requests or rate or concurrency or chat:
        raise typer.BadParameter("--requests, --rate, --concurrency and --chat need --url")
    setting = Setting(model, dtype, quantization, openvino, llama_cpp)
    baselines = choose_baselines(peer, setting) if peers else []
    bench_engines(workload or list(WORKLOADS), baselines, setting, seed, repeats, plot, as_json)


def _run_suite(name: str, context: typer.Context) -> None:
    """A suite takes the flags that its function has parameters for."""
    if name not in SUITES:
        raise typer.BadParameter(f"no suite is called {name!r}; there are {', '.join(SUITES)}")
    suite = load_suite(name)
    flags = given_flags(context)
    del flags["suite"]
    for unrelated in ("api_key", "openvino", "llama_cpp"):  # they may come from the environment
        flags.pop(unrelated, None)
    accepted = inspect.signature(suite).parameters
    for option in context.command.params:
        if option.name in flags and option.name not in accepted:
            takes = ", ".join(f"--{parameter}" for parameter in accepted)
            raise typer.BadParameter(f"--suite {name} takes {takes}, but not {option.opts[0]}")
    for line in suite(**flags):
        print(line, flush=True)
