"""What makes two runs the same job: the input, the model and the settings."""

import json
from typing import Any

from octavo.batch.config import BatchConfig
from octavo.engine.config import EngineConfig
from octavo.engine.loading.files import ModelFiles, sampled_digest
from octavo.records.files import File

Identity = dict[str, Any]

_MODEL_SUFFIXES = (".json", ".jinja", ".model", ".safetensors", ".bin")


def identify(config: BatchConfig, inputs: dict[str, File], output_format: str) -> Identity:
    identity: Identity = {
        "input": [{"name": name, "sha256": file.digest()} for name, file in inputs.items()],
        "model": _model_identity(config.engine_config()),
        "settings": config.decisive_settings() | {"format": output_format},
    }
    as_stored: Identity = json.loads(json.dumps(identity))
    return as_stored


def difference(saved: Identity, now: Identity) -> str | None:
    before, after = ({f["name"]: f["sha256"] for f in each["input"]} for each in (saved, now))
    if list(before.values()) != list(after.values()):
        for name in sorted(before.keys() | after.keys()):
            if before.get(name) != after.get(name):
                change = (
                    "is gone" if name not in after else "changed" if name in before else "is new"
                )
                return f"the input is not the same: {name} {change}"
    if saved["model"] != now["model"]:
        return f"the model is not the same: it was {saved['model']}, and is {now['model']}"
    for name in sorted(saved["settings"].keys() | now["settings"].keys()):
        old, new = (each["settings"].get(name, "not set") for each in (saved, now))
        if old != new:
            return f"the settings are not the same: {name} was {old}, and is {new}"
    return None


def _model_identity(engine: EngineConfig) -> str:
    files = ModelFiles(engine.model, engine.revision)
    folder = files.folder()
    if not files.is_folder:
        return f"{engine.model} at revision {folder.name}"
    paths = (path for path in sorted(folder.iterdir()) if path.suffix in _MODEL_SUFFIXES)
    return f"a folder with digest {sampled_digest(paths)}"
