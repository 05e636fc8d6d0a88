"""Converts a checkpoint to a peer's own format, once."""

import subprocess
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from huggingface_hub import cached_assets_path

from octavo.engine.errors import EngineError
from octavo.engine.loading.files import ModelFiles
from octavo.engine.loading.source import fingerprint

Command = Callable[[Path, Path], list[str | Path]]  # from a checkpoint's folder and a target's


def converted(
    model: str, form: str, command: Command, environment: Mapping[str, str] | None = None
) -> Path:
    """The folder that `command` filled. It is kept among the Hugging Face cache's assets."""
    files = ModelFiles(model)
    target = cached_assets_path("octavo", form, fingerprint(model) or files.folder().name) / "model"
    if target.exists():
        return target

    from transformers import AutoTokenizer  # a peer's peak memory is at least its parent's

    files.weights()  # both download what the converter will read
    AutoTokenizer.from_pretrained(model)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        unfinished = Path(scratch, "model")
        unfinished.mkdir()
        run_peer(command(files.folder(), unfinished), environment=environment)
        unfinished.rename(target)
    return target


def run_peer(
    command: list[str | Path], stdin: str = "", environment: Mapping[str, str] | None = None
) -> str:
    """What it printed."""
    result = subprocess.run(command, input=stdin, capture_output=True, text=True, env=environment)
    if result.returncode != 0:
        raise failure(command[0], result.returncode, result.stderr)
    return result.stdout


def failure(program: str | Path, status: int, log: str) -> EngineError:
    last_line = log.strip().rpartition("\n")[2]
    return EngineError(f"{program} failed with status {status}: {last_line}")
