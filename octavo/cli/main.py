"""The commands, and the one place where errors become messages."""

import io
import logging
import sys
from typing import Annotated

import typer

from octavo import __version__
from octavo.cli.batch import batch
from octavo.cli.bench import bench
from octavo.cli.drain import drain
from octavo.cli.evaluate import CONTEXT_SETTINGS, evaluate
from octavo.cli.generate import generate
from octavo.cli.perplexity import perplexity
from octavo.cli.serve import serve
from octavo.engine.errors import ConfigError, EngineError, InvalidRequestError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (serve, drain, batch, generate, perplexity, bench):
    app.command()(command)
app.command("eval", context_settings=CONTEXT_SETTINGS)(evaluate)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"octavo {__version__}")
        raise typer.Exit


@app.callback()
def _octavo(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Serve language models with exact logprobs, on CPUs and GPUs."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model may write what the locale cannot
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.getLogger("huggingface_hub.utils._http").disabled = True  # it narrates its retries
    try:
        app(prog_name="octavo")
    except (ConfigError, EngineError, InvalidRequestError) as error:
        sys.exit(f"error: {error}")
