"""Charts of benchmark results."""

from pathlib import Path
from typing import Any

from octavo.bench.comparison import Measurement
from octavo.engine.errors import ConfigError


def new_figure(width: float, height: float) -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ConfigError("a plot needs matplotlib: pip install 'octavo[bench]'") from None
    return Figure(figsize=(width, height), layout="constrained")


def plot_latencies(figure: Any, latencies_ms: dict[str, list[float]]) -> None:
    panels = figure.subplots(1, len(latencies_ms), sharey=True)
    for axes, (name, values) in zip(panels, latencies_ms.items(), strict=True):
        if values:
            axes.ecdf(values)
        axes.set(title=name.replace("_", " ").capitalize(), xlabel="ms", xlim=(0, None))
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("Share at or below")


def plot_speeds(figure: Any, results: list[Measurement]) -> None:
    axes = figure.subplots()
    workloads = list(dict.fromkeys(result.workload for result in results))
    engines = list(dict.fromkeys(result.engine for result in results))
    width = 0.84 / len(engines)
    for place, engine in enumerate(engines):
        own = [result for result in results if result.engine == engine]
        offset = (place - (len(engines) - 1) / 2) * width
        places = [workloads.index(result.workload) + offset for result in own]
        bars = axes.bar(places, [100 / result.ratio for result in own], width, label=engine)
        axes.bar_label(bars, [f"{result.seconds:.3g}" for result in own], fontsize=7)
    axes.set_xticks(range(len(workloads)), workloads)
    axes.set_ylabel("Speed, % of Octavo's (labels: seconds)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(engines), frameon=False)


def save(figure: Any, path: Path) -> None:
    try:
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot write {path}: {error}") from None
