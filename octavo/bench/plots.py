"""Charts of benchmark results."""

from pathlib import Path
from typing import Any

from octavo.engine.errors import ConfigError


def new_figure(width: float, height: float) -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ConfigError("a plot needs matplotlib: pip install 'octavo[bench]'") from None
    return Figure(figsize=(width, height), layout="constrained")


def plot_latencies(figure: Any, latencies_ms: dict[str, list[float]]) -> None:
    for axes, (name, values) in zip(
        figure.subplots(1, len(latencies_ms), sharey=True), latencies_ms.items(), strict=True
    ):
        if values:
            axes.ecdf(values)
        axes.set(title=name.replace("_", " ").capitalize(), xlabel="ms", xlim=(0, None))
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("Share at or below")


def save(figure: Any, path: Path) -> None:
    try:
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot write {path}: {error}") from None
