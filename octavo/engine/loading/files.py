"""A model's files, in a folder or on the Hugging Face hub."""

import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from octavo.engine.errors import ConfigError

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")

# A digest samples a large file, because reading all weights would take minutes.
_NUM_SAMPLES = 256
_SAMPLE_BYTES = 2**16


class ModelFiles:
    """Downloads only the files that are asked for, and all of them from one commit."""

    def __init__(self, model: str, revision: str | None = None) -> None:
        self.model = model
        self.revision = revision
        self.location = os.path.expanduser(model)
        self._folder = Path(self.location)
        self.is_folder = self._folder.is_dir()

    def folder(self) -> Path:
        """Where the files are on this machine. In the hub's cache, it is named after the commit."""
        config = self.find("config.json")
        if config is not None:
            return config.parent
        if self.is_folder:
            raise ConfigError(f"the folder {self.model!r} has no config.json")
        raise self._not_found("the hub could not be reached or does not serve it")

    def config(self) -> dict[str, Any]:
        return read_json(self.folder() / "config.json")

    def weights(self) -> list[Path]:
        for name in _WEIGHT_FILES:
            single_file = self.find(name)
            if single_file is not None:
                return [single_file]
            index = self.read_json(f"{name}.index.json")
            if index:
                shards = sorted(set(index["weight_map"].values()))
                return [self._shard(shard) for shard in shards]
        raise ConfigError(f"model {self.model!r} has no weights: no {' or '.join(_WEIGHT_FILES)}")

    def fingerprint(self) -> str | None:
        """A digest of the config and the weights, if they are in a folder on this machine."""
        if not self.is_folder:
            return None
        try:
            return sampled_digest([self.folder() / "config.json", *self.weights()])
        except ConfigError:
            return None

    def has(self, name: str) -> bool:
        return self.find(name) is not None

    def read_json(self, name: str) -> dict[str, Any] | None:
        path = self.find(name)
        return None if path is None else read_json(path)

    def find(self, name: str) -> Path | None:
        if self.is_folder:
            path = self._folder / name
            return path if path.is_file() else None
        try:
            path = Path(hf_hub_download(self.model, name, revision=self.revision))
        except EntryNotFoundError:
            return None
        except GatedRepoError:
            raise ConfigError(
                f"model {self.model!r} is gated: accept its terms on the hub, then set HF_TOKEN"
            ) from None
        except RevisionNotFoundError:
            raise ConfigError(f"model {self.model!r} has no revision {self.revision!r}") from None
        except (RepositoryNotFoundError, HFValidationError):
            raise self._not_found(
                "the hub has no such model (set HF_TOKEN if it is private)"
            ) from None
        except HfHubHTTPError as error:
            raise self._not_found(f"the hub answered {error.response.status_code}") from None
        # A branch may move before the next download. The cache names a folder after its commit.
        self.revision = path.parents[name.count("/")].name
        return path

    def _shard(self, name: str) -> Path:
        shard = self.find(name)
        if shard is None:
            raise ConfigError(f"model {self.model!r} lacks its shard {name}")
        return shard

    def _not_found(self, reason: str) -> ConfigError:
        return ConfigError(f"model {self.model!r} was not found: it is not a folder, and {reason}")


def sampled_digest(paths: Iterable[Path]) -> str:
    """Batch checkpoints store this, so it must not change."""
    hasher = hashlib.sha256()
    for path in paths:
        size = path.stat().st_size
        hasher.update(f"{path.name} {size}".encode())
        stride = max(size // _NUM_SAMPLES, _SAMPLE_BYTES)
        with path.open("rb") as file:
            for start in range(0, size, stride):
                file.seek(start)
                hasher.update(file.read(_SAMPLE_BYTES))
    return hasher.hexdigest()[:16]


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ConfigError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ConfigError(f"{path} must hold a JSON object")
    return content
