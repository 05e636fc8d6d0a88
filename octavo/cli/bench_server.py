"""`octavo bench --url`."""

import asyncio
import json
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from octavo.bench import plots
from octavo.bench.load import PERCENTILES, Arrival, Target, replay
from octavo.cli.progress import stage
from octavo.engine.errors import EngineError


def bench_server(
    target: Target,
    arrivals: list[Arrival],
    concurrency: int | None,
    plot: Path | None,
    as_json: bool,
) -> None:
    figure = plots.new_figure(12, 3) if plot else None  # first, since matplotlib may be missing
    with stage(f"Sending {len(arrivals)} requests to {target.url}"):
        result = asyncio.run(replay(target, arrivals, concurrency))
    summary = result.summary()
    if as_json:
        print(json.dumps(summary))
    else:
        _show(summary)
    if plot:
        plots.plot_latencies(figure, result.latencies_ms())
        plots.save(figure, plot)
    errors = summary["errors"]
    if errors:
        commonest = max(errors, key=errors.get)
        raise EngineError(f"{sum(errors.values())} requests failed, most with {commonest}")


def _show(summary: dict[str, Any]) -> None:
    print(
        "{requests} requests in {seconds:.2f} s: {requests_per_second:.2f} requests and"
        " {output_tokens_per_second:.1f} output tokens a second".format(**summary)
    )
    if summary["hit_rate"] is not None:
        print(f"{summary['hit_rate']:.1%} of the prompt tokens were cached")
    table = Table("Milliseconds", *(f"p{p}" for p in PERCENTILES))
    for name, values in summary["latency_ms"].items():
        table.add_row(name.replace("_", " "), *(f"{value:.1f}" for value in values.values()))
    Console().print(table)
