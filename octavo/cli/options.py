"""Engine flags, made from `EngineConfig` so that the two cannot drift apart."""

import inspect
import json
from collections.abc import Callable, Container
from dataclasses import fields
from typing import Annotated, Any

import typer

from octavo.engine import vllm_options
from octavo.engine.config import EngineConfig

Command = Callable[..., None]
MODEL_HELP = "A name on the Hugging Face hub, or a folder."
TEXT_COLUMNS = ("text", "target", "content", "document", "prompt")


def given_flags(context: typer.Context) -> dict[str, Any]:
    """Those on the command line, which override a file; defaults do not."""
    flags = {}
    for name, value in context.params.items():
        source = context.get_parameter_source(name)
        if source is not None and source.name != "DEFAULT":
            flags[name] = value
    return flags


def flags_among(flags: dict[str, Any], names: Container[str]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if name in names}


def with_engine_flags(command: Command) -> Command:
    """Give a command that takes `**engine` one flag per engine option."""
    signature = inspect.signature(command)
    own = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
    flags = [
        inspect.Parameter(
            option.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=option.default,
            annotation=_annotation(option.type, option.metadata["help"]),
        )
        for option in fields(EngineConfig)
        if option.metadata and option.name not in signature.parameters
    ]
    flags += [_vllm_flag(name) for name in vllm_options.NAMES if name not in signature.parameters]
    command.__signature__ = signature.replace(parameters=own + flags)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in own + flags}
    return command


def _vllm_flag(name: str) -> inspect.Parameter:
    """It is checked as it is parsed, and the command gets None."""

    def check(value: Any) -> None:
        vllm_options.check(name, value)

    option = typer.Option(hidden=True, callback=check)
    kind = bool if vllm_options.is_switch(name) else str
    annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _annotation(kind: Any, help: str) -> Any:
    if kind == dict[str, Any] | None:
        option = typer.Option(
            help=help, rich_help_panel="Engine", parser=json.loads, metavar="JSON"
        )
        return Annotated[object, option]
    return Annotated[kind, typer.Option(help=help, rich_help_panel="Engine")]
