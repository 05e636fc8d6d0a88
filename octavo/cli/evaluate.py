"""`octavo eval`."""

import argparse
import sys
from importlib.util import find_spec
from pathlib import Path

import typer

from octavo.engine.errors import ConfigError

# Every argument, --help included, belongs to the harness.
CONTEXT_SETTINGS = {
    "allow_extra_args": True,
    "ignore_unknown_options": True,
    "help_option_names": [],
}


def evaluate(context: typer.Context) -> None:
    """Run lm-evaluation-harness's command line, with Octavo as its model backend."""
    if find_spec("lm_eval") is None:
        raise ConfigError("lm-evaluation-harness is not installed: pip install 'octavo[eval]'")
    from lm_eval.__main__ import cli_evaluate

    import octavo.harness  # noqa: F401  (registers the backend)

    arguments = list(context.args)
    if _lacks_backend(arguments):
        arguments += ["--model", "octavo"]
    sys.argv = ["octavo eval", *arguments]
    cli_evaluate()


def _lacks_backend(arguments: list[str]) -> bool:
    """Whether this runs a model, and would fall to the harness's default of `hf`."""
    import yaml

    parser = argparse.ArgumentParser(add_help=False)
    for flags in (("--model", "-M"), ("--model_args", "-a"), ("--config", "-C")):
        parser.add_argument(*flags, nargs="?")
    given, _ = parser.parse_known_args(arguments)
    if given.model:
        return False
    if not given.config:
        return bool(given.model_args)
    try:
        return "model" not in yaml.safe_load(Path(given.config).read_bytes())
    except (OSError, TypeError, yaml.YAMLError):
        return False  # the harness will say what is wrong with it
