"""What vLLM's example scripts import besides `LLM`."""

import argparse
import json
from collections.abc import Sequence
from dataclasses import fields
from typing import Any, Self, TypeVar, get_args, get_origin

from octavo.engine import vllm_options
from octavo.engine.config import EngineConfig

P = TypeVar("P", bound=argparse.ArgumentParser)


class FlexibleArgumentParser(argparse.ArgumentParser):
    """Plain argparse will do: `EngineArgs` adds each flag with dashes and with underscores."""


class EngineArgs(EngineConfig):
    """`LLM(**vars(args))` takes one of these, or what a parser with its flags returns."""

    @staticmethod
    def add_cli_args(parser: P) -> P:
        group = parser.add_argument_group("Engine")
        group.add_argument("--model", help="A name on the Hugging Face hub, or a folder.")
        for option in fields(EngineConfig):
            if option.metadata:
                settings = {"default": option.default, "help": option.metadata["help"]}
                group.add_argument(*_flags(option.name), **settings, **_parsing(option.type))
        for name in vllm_options.NAMES:
            hidden: dict[str, Any] = {"default": argparse.SUPPRESS, "help": argparse.SUPPRESS}
            kind = bool if vllm_options.is_switch(name) else str
            group.add_argument(*_flags(name), **hidden, **_parsing(kind))
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        """The script's own flags are left out."""
        names = {*vllm_options.NAMES, *(option.name for option in fields(cls))}
        return cls.from_options(**{k: v for k, v in vars(args).items() if k in names})


def print_embeddings(embedding: Sequence[float], prefix: str = "Embeddings") -> None:
    start = ", ".join(f"{value:.4f}" for value in embedding[:4])
    print(f"{prefix}: [{start}, ...] (size={len(embedding)})")


def _flags(name: str) -> list[str]:
    return list(dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"]))


def _parsing(annotation: Any) -> dict[str, Any]:
    kind, *_ = get_args(annotation) or [annotation]  # without `| None`
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    return {"type": json.loads if get_origin(kind) is dict else kind}
