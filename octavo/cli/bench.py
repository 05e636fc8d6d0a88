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


def _trace(help: str, **options: Any) -> Any:
    return Option(help=help, rich_help_panel="Traces", **options)


def _suite(help: str, **options: Any) -> Any:
    return Option(help=help, rich_help_panel="Suites", **options)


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
    trace: Annotated[
        Path | None, _trace("Replay this file in Mooncake's format, or simulate a fleet on it.")
    ] = None,
    speed: Annotated[float, _trace("How many times as fast as it was recorded.", min=1e-3)] = 1,
    shrink: Annotated[int, _trace("With --url: divide its lengths by this.", min=1, max=512)] = 1,
    suite: Annotated[
        str | None,
        _suite(f"Measure one part of Octavo instead, with its own defaults: {', '.join(SUITES)}."),
    ] = None,
    only: Annotated[str | None, _suite("For stalls: the calls whose name contains this.")] = None,
    replicas: Annotated[int | None, _suite("For routing-simulation. Default: 256.", min=1)] = None,
    cache_tokens: Annotated[int | None, _suite("For the same: of each replica.", min=1)] = None,
    routing: Annotated[
        Literal["prefix", "least_loaded", "round_robin"], _suite("For the same.")
    ] = "prefix",
) -> None:
    """Time Octavo beside other engines on this CPU, put load on a server, or run a suite."""
    for name in workload or ():
        if name not in WORKLOADS:
            known = ", ".join(WORKLOADS)
            raise typer.BadParameter(f"no workload is called {name!r}; there are {known}")
    if suite is not None:
        _run_suite(suite, context)
        return
    _refuse(context, ["only", "replicas", "cache_tokens", "routing"], "needs --suite")
    if trace is None:
        _refuse(context, ["speed", "shrink"], "needs --trace")
    elif url is None:
        raise typer.BadParameter("--trace needs --url, or --suite routing-simulation")
    else:
        _refuse(context, ["workload", "rate", "seed"], "cannot be combined with --trace")

    if url is not None:
        from octavo.bench.load import Target, poisson_arrivals
        from octavo.bench.trace import read_trace, traced_arrivals
        from octavo.cli.bench_server import bench_server

        name, *others = workload or ["mixed"]
        if others or repeats > 1:
            raise typer.BadParameter("--url runs one workload, once")
        if dtype != "float32" or quantization:
            raise typer.BadParameter("with --url, the server chooses --dtype and --quantization")
        if trace is None:
            chosen = WORKLOADS[name]
            jobs = chosen.jobs(Random(seed)) if requests is None else chosen.take(requests, seed)
            arrivals = poisson_arrivals(jobs, rate)
        else:
            arrivals = traced_arrivals(read_trace(trace, requests), speed, shrink)
        bench_server(Target(url, model, api_key, chat), arrivals, concurrency, plot, as_json)
        return

    from octavo.cli.bench_engines import bench_engines, choose_baselines

    if requests or rate or concurrency or chat:
        raise typer.BadParameter("--requests, --rate, --concurrency and --chat need --url")
    setting = Setting(model, dtype, quantization, openvino, llama_cpp)
    baselines = choose_baselines(peer, setting) if peers else []
    bench_engines(workload or list(WORKLOADS), baselines, setting, seed, repeats, plot, as_json)


def _refuse(context: typer.Context, names: list[str], reason: str) -> None:
    for name in names:
        if name in given_flags(context):
            raise typer.BadParameter(f"{_flag(name)} {reason}")


def _flag(parameter: str) -> str:
    return "--" + parameter.replace("_", "-")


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
            takes = ", ".join(map(_flag, accepted))
            raise typer.BadParameter(f"--suite {name} takes {takes}, but not {option.opts[0]}")
    for line in suite(**flags):
        print(line, flush=True)
