"""Progress goes to standard error, so that standard output holds only results."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.text import Text

console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)


@contextmanager
def stage(title: str) -> Iterator[None]:
    """A spinner on a terminal, a plain line in a log."""
    if not console.is_terminal:
        console.print(f"{title} ...")
        yield
        return
    start = time.monotonic()
    with console.status(Text(title)):
        yield
    console.print(f"{title} ({time.monotonic() - start:.0f} s)", style="dim")
