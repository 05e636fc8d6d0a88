"""A model's files, in a folder or on the Hugging Face hub."""

import hashlib
import json
import os
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import (
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    is_offline_mode,
    try_to_load_from_cache,
)
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from octavo.engine.errors import ConfigError
from octavo.engine.loading import adapter_format

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_WEIGHT_INDEXES = tuple(f"{name}.index.json" for name in _WEIGHT_FILES)
_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")

# A digest samples a large file, because reading all weights would take minutes.
_NUM_SAMPLES = 256
_SAMPLE_BYTES = 2**16


class ModelFiles:
    """Downloads only the files that are asked for, and all of them from one commit."""

    def __init__(
        self,
        model: str,
        revision: str | None = None,
        last_files: Iterable[str] = _WEIGHT_FILES + _WEIGHT_INDEXES,
    ) -> None:
        """The caller asks for one of `last_files` only once it has everything else."""
        self._last_files = last_files
        self._downloads: dict[str, Path | None] = {}  # or each absent file would be asked for again
        self.model = model
        self.revision = revision
        self.location = os.path.expanduser(model)
        self._folder = Path(self.location)
        self.is_folder = self._folder.is_dir()

    def folder(self) -> Path:
        """Where the files are on this machine. In the hub's cache, it is named after the commit."""
        config = self.find("config.json") or self.find(adapter_format.CONFIG_FILE)
        if config is not None:
            return config.parent
        if self.is_folder:
            raise ConfigError(f"the folder {self.model!r} has no config.json")
        raise self._not_found("the hub could not be reached or does not serve it")

    def config(self) -> dict[str, Any]:
        path = self.folder() / "config.json"
        if not path.is_file():
            raise ConfigError(f"{self.model!r} has no config.json")
        return read_json(path)

    def module_weights(self, folder: str) -> Path:
        """Of a layer that sentence-transformers keeps apart."""
        for name in _WEIGHT_FILES:
            path = self.find(f"{folder}/{name}")
            if path is not None:
                return path
        raise ConfigError(f"model {self.model!r} has no weights in {folder}")

    def weights(self) -> list[Path]:
        for name, index_name in zip(_WEIGHT_FILES, _WEIGHT_INDEXES, strict=True):
            single_file = self.find(name)
            if single_file is not None:
                return [single_file]
            index = self.read_json(index_name)
            if index:
                return [self._shard(shard) for shard in self._shards_in(index, index_name)]
        raise ConfigError(f"model {self.model!r} has no weights: no {' or '.join(_WEIGHT_FILES)}")

    def adapter_weights(self) -> Path:
        for name in _ADAPTER_FILES:
            path = self.find(name)
            if path is not None:
                return path
        raise ConfigError(f"{self.model!r} has no {' or '.join(_ADAPTER_FILES)}")

    def has_weights(self) -> bool:
        return any(map(self.has, _WEIGHT_FILES + _WEIGHT_INDEXES))

    def has_adapter_weights(self) -> bool:
        return any(map(self.has, _ADAPTER_FILES))

    def has(self, name: str) -> bool:
        return self.find(name) is not None

    def read_json(self, name: str) -> dict[str, Any] | None:
        path = self.find(name)
        return None if path is None else read_json(path)

    def find(self, name: str) -> Path | None:
        """None only if there is no such file. One that cannot be downloaded is an error."""
        if self.is_folder:
            path = self._folder / name
            return path if path.is_file() else None
        try:
            if name not in self._downloads:
                self._downloads[name] = self._download(name)
            return self._downloads[name]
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
        except Exception as error:  # the hub's HTTP library has classes of its own
            raise ConfigError(
                f"{name} of {self.model!r} could not be downloaded: {_reason(error)}. If this is a"
                " folder, it does not exist. To use only the hub's cache, set HF_HUB_OFFLINE=1"
            ) from None

    def _download(self, name: str) -> Path | None:
        cached = self._cached(name)
        if not isinstance(cached, str) and self.is_offline:
            return None
        try:
            path = Path(hf_hub_download(self.model, name, revision=self.revision))
        except RemoteEntryNotFoundError:
            return None
        except LocalEntryNotFoundError as error:
            if cached is None and _status(error) != 404:  # a mirror's 404 lacks the hub's headers
                raise
            return None
        # A branch may move before the next download. The cache names a folder after its commit.
        self.revision = path.parents[name.count("/")].name
        return path

    @cached_property
    def is_offline(self) -> bool:
        """Whether the cache stands in for the hub: if asked to, or if the whole hub is gone.

        In the second case the cache must hold what is downloaded last, and so all before it.
        """
        if self.is_folder or is_offline_mode():
            return True
        last = next(
            (name for name in self._last_files if isinstance(self._cached(name), str)), None
        )
        if last is None:
            return False
        try:
            get_hf_file_metadata(hf_hub_url(self.model, last, revision=self.revision))
        except HfHubHTTPError as error:
            # A hub that is only overloaded may also have kept the defaults out of the cache.
            has_defaults = self._cached("generation_config.json") is not None
            return has_defaults and error.response.status_code != 404
        except Exception:  # the hub's HTTP library has classes of its own
            return True
        return False

    def _cached(self, name: str) -> object:
        """A path, None if the cache knows nothing, or else a mark that there is no such file."""
        return try_to_load_from_cache(self.model, name, revision=self.revision)

    def _shards_in(self, index: dict[str, Any], index_name: str) -> list[str]:
        by_weight = index.get("weight_map")
        if not isinstance(by_weight, dict) or set(map(type, by_weight.values())) != {str}:
            raise ConfigError(f"the {index_name} of {self.model!r} has no valid weight_map")
        return sorted(set(by_weight.values()))

    def _shard(self, name: str) -> Path:
        shard = self.find(name)
        if shard is None:
            raise ConfigError(f"model {self.model!r} lacks its shard {name}")
        return shard

    def _not_found(self, reason: str) -> ConfigError:
        return ConfigError(f"model {self.model!r} was not found: it is not a folder, and {reason}")


def _status(error: BaseException) -> int | None:
    """Of the hub's answer, if it gave one."""
    for each in (error, error.__cause__):
        if isinstance(each, HfHubHTTPError):
            return each.response.status_code
    return None


def _reason(error: Exception) -> str:
    status = _status(error)
    return str(error.__cause__ or error) if status is None else f"the hub answered {status}"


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
