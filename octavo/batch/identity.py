"""What makes two runs the same job: the input, the model and the settings."""

import json
from typing import Any

from octavo.batch.config import BatchConfig
from octavo.engine.config import EngineConfig
from octavo.engine.loading.files import ModelFiles, sampled_digest
from octavo.engine.loading.source import ModelSource
from octavo.records.files import File

Identity = dict[str, Any]
Arithmetic = dict[str, Any]

_MODEL_SUFFIXES = (".json", ".jinja", ".model", ".safetensors", ".bin")
_TUNED_BACKENDS = {"cpu": "cpu", "cuda": "triton"}


def identify(config: BatchConfig, inputs: dict[str, File], output_format: str) -> Identity:
    identity: Identity = {
        "input": [{"name": name, "sha256": file.digest()} for name, file in inputs.items()],
        "model": _model_identity(config.engine_config()),
        "settings": config.identity_settings() | {"format": output_format},
    }
    # It is compared with a stored one, in which tuples are lists and all keys are strings.
    as_stored: Identity = json.loads(json.dumps(identity))
    return as_stored


def difference(saved: Identity, current: Identity) -> str | None:
    """The first thing that differs, in words."""
    change = _input_change(saved["input"], current["input"])
    if change:
        return f"the input is not the same: {change}"
    if saved["model"] != current["model"]:
        return f"the model is not the same: it was {saved['model']}, and is {current['model']}"
    for name in sorted(saved["settings"].keys() | current["settings"].keys()):
        old = saved["settings"].get(name, "not set")
        new = current["settings"].get(name, "not set")
        if old != new:
            return f"the settings are not the same: {name} was {old}, and is {new}"
    return None


def arithmetic_of(engine: EngineConfig) -> Arithmetic:
    """The options that change only how results are rounded. "auto" stays if the device is open."""
    backend = engine.kernel_backend
    if backend == "auto":
        backend = _TUNED_BACKENDS.get(engine.device, "auto")
    return {
        "kernel_backend": backend,
        "tensor_parallel_size": engine.tensor_parallel_size,
        "batch_invariant": engine.batch_invariant,
        "enable_expert_parallel": engine.enable_expert_parallel,
    }


def rounding_difference(saved: Arithmetic, current: Arithmetic) -> str | None:
    """What would give the remaining rows other bits than an undisturbed run, in words."""
    saved = {"batch_invariant": False} | saved
    backends = {saved.get("kernel_backend"), current["kernel_backend"]}
    names = ["batch_invariant", "kernel_backend"]
    if "auto" in backends and "reference" not in backends:
        names.remove("kernel_backend")
    if "triton" not in backends or current["batch_invariant"]:  # or the batch changes bits anyway
        names.append("tensor_parallel_size")
        if current["tensor_parallel_size"] > 1:
            names.append("enable_expert_parallel")
    for name in names:
        if name in saved and saved[name] != current[name]:
            return (
                f"the arithmetic is not the same: {name} was {saved[name]}, and is {current[name]}"
            )
    return None


def _input_change(saved: list[dict[str, str]], current: list[dict[str, str]]) -> str | None:
    before = {file["name"]: file["sha256"] for file in saved}
    after = {file["name"]: file["sha256"] for file in current}
    if list(before.values()) == list(after.values()):  # renaming the files changes nothing
        return None
    for name in sorted(before.keys() | after.keys()):
        if name not in after:
            return f"{name} is gone"
        if name not in before:
            return f"{name} is new"
        if before[name] != after[name]:
            return f"{name} changed"
    return None


def _model_identity(engine: EngineConfig) -> str:
    source = ModelSource(engine.model, engine.revision)
    if source.base is source.files:
        return _files_identity(source.files)
    return f"{_files_identity(source.files)}, merged into {_files_identity(source.base)}"


def _files_identity(files: ModelFiles) -> str:
    folder = files.folder()
    if not files.is_folder:
        return f"{files.model} at revision {folder.name}"
    paths = (path for path in sorted(folder.iterdir()) if path.suffix in _MODEL_SUFFIXES)
    return f"a folder with digest {sampled_digest(paths)}"
