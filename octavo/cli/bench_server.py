"""`octavo bench --url`."""

import asyncio
import json
from itertools import count, islice
from pathlib import Path
from random import Random
from typing import Any

from rich.console import Console
from rich.table import Table

from octavo.bench import plots
from octavo.bench.load import PERCENTILES, Target, run_load
from octavo.bench.workloads import Job, Workload
from octavo.cli.progress import stage
from octavo.engine.errors import EngineError


def jobs_of(workload: Workload, seed: int, num_requests: int | None) -> list[Job]:
    """More than the workload has come from further seeds: a repeat would only hit the cache."""
    if num_requests is None:
        return workload.jobs(Random(seed))
    return list(
        islice((job for s in count(seed) for job in workload.jobs(Random(s))), num_requests)
    )


def bench_server(
    target: Target,
    jobs: list[Job],
    rate: float | None,
    concurrency: int | None,
    plot: Path | None,
    as_json: bool,
) -> None:
    figure = plot and plots.new_figure(12, 3)
    with stage(f"Sending {len(jobs)} requests to {target.url}"):
        result = asyncio.run(run_load(target, jobs, rate, concurrency))
    summary = result.summary()
    if as_json:
        print(json.dumps(summary))
    else:
        _show(summary)
    if plot:
        plots.plot_latencies(figure, result.latencies_ms())
        plots.save(figure, plot)
    if errors := summary["errors"]:
        raise EngineError(
            f"{sum(errors.values())} requests failed, most with {max(errors, key=errors.get)}"
        )


def _show(summary: dict[str, Any]) -> None:
    print(
        "{requests} requests in {seconds:.2f} s: {requests_per_second:.2f} requests and"
        " {output_tokens_per_second:.1f} output tokens a second".format(**summary)
    )
    table = Table("Milliseconds", *(f"p{p}" for p in PERCENTILES))
    for name, values in summary["latency_ms"].items():
        table.add_row(name.replace("_", " "), *(f"{value:.1f}" for value in values.values()))
    Console().print(table)
