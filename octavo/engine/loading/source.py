"""What a model's name stands for: a checkpoint, or a PEFT adapter and the base that it names."""

import os
from pathlib import Path
from typing import Any

from octavo.engine.errors import ConfigError
from octavo.engine.loading import adapter_format
from octavo.engine.loading.files import ModelFiles, sampled_digest

_GENERATING_TASKS = (None, "CAUSAL_LM", "SEQ_2_SEQ_LM")


class ModelSource:
    """`files` are the named ones. `base` has the config and the full weights, and may be them."""

    def __init__(
        self, model: str, revision: str | None = None, base_revision: str | None = None
    ) -> None:
        self.files = ModelFiles(model, revision)
        self.files.folder()  # raises if there is no such model
        self.base = self.files
        self.adapter_config: dict[str, Any] | None = None
        self.warning: str | None = None

        config = self.files.read_json(adapter_format.CONFIG_FILE)
        if config is None:
            return
        is_whole = self.files.has("config.json") and self.files.has_weights()
        if is_whole and not self.files.has_adapter_weights():
            return  # only its config was left behind in a merged checkpoint
        both = f"{model!r} holds full weights and an adapter"
        if is_whole and not self.files.is_folder:
            # transformers would apply it to the base that it names, which gives the same weights.
            self.warning = f"{both}. The weights are taken to include it."
            return

        _check_can_merge(config)
        self.adapter_config = config
        if is_whole:  # as in transformers
            self.warning = f"{both}, which is merged into them. If they include it, remove it."
        else:
            self.base = self._named_base(config, base_revision)

    def adapter_weights(self) -> list[Path]:
        return [] if self.adapter_config is None else [self.files.adapter_weights()]

    def all_weights(self) -> list[Path]:
        return self.base.weights() + self.adapter_weights()

    def read_json(self, name: str) -> dict[str, Any] | None:
        """An adapter's own file wins over its base's."""
        content = self.files.read_json(name)
        if content is None and self.base is not self.files:
            return self.base.read_json(name)
        return content

    def _named_base(self, config: dict[str, Any], revision: str | None) -> ModelFiles:
        name = config.get("base_model_name_or_path")
        setting = f"base_model_name_or_path in the {adapter_format.CONFIG_FILE}"
        if not name or not isinstance(name, str):
            raise ConfigError(f"{self.files.model!r} names no base model: set {setting}")
        base = ModelFiles(name, revision or config.get("revision"))
        try:
            base.config()
        except ConfigError as error:
            raise ConfigError(f"{error}. It is the {setting} of {self.files.model!r}") from None
        return base


def _check_can_merge(config: dict[str, Any]) -> None:
    adapter_format.check_config(config)
    task = config.get("task_type")
    if task not in _GENERATING_TASKS:
        raise ConfigError(f"the adapter has task_type {task}, which is not supported")


def files_of_update(location: str) -> list[Path]:
    """A checkpoint's folder or single file. Its config is not read: the model keeps its own."""
    path = os.path.abspath(os.path.expanduser(location))
    if os.path.isfile(path):
        return [Path(path)]
    if not location or not os.path.isdir(path):
        raise ConfigError(f"{location[:1000]!r} is neither a folder nor a file")
    files = ModelFiles(path)
    if files.has_adapter_weights():
        raise ConfigError(
            f"{location!r} holds an adapter, which is not supported as an update. Load it as a"
            " LoRA adapter, or save the merged model in a folder of its own"
        )
    return files.weights()


def fingerprint(model: str) -> str | None:
    """A digest of the config and the weights, if they are in a folder on this machine."""
    if not ModelFiles(model).is_folder:
        return None
    try:
        source = ModelSource(model)
        paths = source.adapter_weights()
        if paths:
            paths.append(source.files.folder() / adapter_format.CONFIG_FILE)
        base_folder = source.base.folder()
        if not source.base.is_folder:
            return sampled_digest(paths) + base_folder.name  # the commit
        return sampled_digest([base_folder / "config.json", *source.base.weights(), *paths])
    except ConfigError:
        return None
