"""What `octavo batch` shows while it runs, and at the end."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING

from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

from octavo.cli.progress import console

if TYPE_CHECKING:
    from octavo.batch.job import Tally

_LOG_PERIOD_S = 10
_TOKEN_COUNTS = ("prompt_tokens", "cached_tokens", "generated_tokens")


@contextmanager
def showing_progress(tally: "Tally") -> Iterator[Callable[[], None]]:
    """Call what this yields when `tally` has changed. A log gets a line now and then."""
    done_before = tally.done
    next_line_at = 0.0
    columns = SpinnerColumn(), BarColumn(), TextColumn("{task.description}")
    with Progress(*columns, console=console, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=tally.rows)

        def show() -> None:
            nonlocal next_line_at
            status = _status(tally, done_before)
            bar.update(task, completed=tally.done, description=status)
            if not console.is_terminal and time.monotonic() >= next_line_at:
                console.print(status)
                if tally.seconds:  # the first results get a line at once
                    next_line_at = time.monotonic() + _LOG_PERIOD_S

        show()
        yield show


def summary(tally: "Tally", output: str) -> str:
    lines = [
        f"{tally.rows:,} rows are in {output}: {tally.rows - tally.errors:,} with results,"
        f" {tally.errors:,} with errors."
    ]
    if tally.seconds:
        prompt, cached, generated = (tally.tokens[name] for name in _TOKEN_COUNTS)
        lines.append(
            f"This run: {prompt:,} prompt tokens ({cached:,} cached) and {generated:,} new ones in"
            f" {_duration(tally.seconds)}, {_speed(tally)}."
        )
        if tally.resumed:
            lines.append(f"{tally.resumed:,} rows came from earlier runs.")
    return "\n".join(lines)


def summary_json(tally: "Tally", output: str) -> str:
    counts = {"rows": tally.rows, "errors": tally.errors, "resumed_rows": tally.resumed}
    tokens = {name: tally.tokens[name] for name in _TOKEN_COUNTS}
    return json.dumps({"output": output, **counts, **tokens, "seconds": round(tally.seconds, 3)})


def _status(tally: "Tally", done_before: int) -> str:
    rows = f"{tally.done:,}/{tally.rows:,} rows, {tally.errors:,} errors"
    if tally.done == done_before:
        return f"{rows}; waiting for the first results"
    left_s = tally.seconds * (tally.rows - tally.done) / (tally.done - done_before)
    return f"{rows}, {_speed(tally)}, {_duration(left_s)} left"


def _speed(tally: "Tally") -> str:
    tokens = tally.tokens["prompt_tokens"] + tally.tokens["generated_tokens"]
    return f"{tokens / tally.seconds:,.0f} tokens/s"


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
