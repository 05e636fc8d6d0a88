"""Whether and how a checkpoint pools, by its architecture, its files and the engine's options."""

import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, get_args

from octavo.engine.config import EngineConfig
from octavo.engine.errors import ConfigError
from octavo.engine.loading.source import ModelSource
from octavo.engine.models.registry import Family, head_of
from octavo.engine.pooling import (
    DenseModule,
    PoolerSpec,
    PoolingActivation,
    PoolingTask,
    PoolingType,
)

logger = logging.getLogger("octavo")

_POOLING_TYPES: dict[str, PoolingType] = {
    "cls": "cls",
    "cls_token": "cls",
    "lasttoken": "last",
    "max": "max",
    "max_tokens": "max",
    "mean": "mean",
    "mean_tokens": "mean",
}
_ACTIVATIONS: dict[str, PoolingActivation] = {"Identity": "none", "Sigmoid": "sigmoid"}
_TYPE_NAMES = {name: name for name in get_args(PoolingType)}
_SETTINGS_FILE = "config_sentence_transformers.json"


class _Module(NamedTuple):
    """An entry of sentence-transformers' modules.json."""

    name: str  # of its class
    folder: str


def read_pooler(
    options: EngineConfig, source: ModelSource, config: Any, family: Family
) -> PoolerSpec | None:
    """`config` is transformers'. None for a model that only generates."""
    must_pool = family.is_encoder or head_of(config.architectures) is not None
    is_asked = options.runner == "pooling" or options.convert in ("embed", "classify")
    if options.runner == "generate" or config.is_encoder_decoder:
        if must_pool or is_asked or options.pooler_config:
            ability = "generate" if options.runner == "generate" and must_pool else "pool"
            raise ConfigError(
                f"{options.model!r} cannot {ability} with runner {options.runner!r}, convert"
                f" {options.convert!r} and pooler_config {options.pooler_config}"
            )
        return None

    may_generate = not (must_pool or is_asked)
    has_modules = source.files.has("modules.json")
    if may_generate and not (has_modules or options.pooler_config):
        return None
    try:
        spec = _from_files(options, source, config, family, may_generate)
    except ConfigError as error:
        if not may_generate or options.pooler_config:
            raise
        logger.warning("warning: %r only generates, since %s", options.model, error)
        return None
    return _overridden(spec, options.pooler_config or {})


def _from_files(
    options: EngineConfig, source: ModelSource, config: Any, family: Family, may_generate: bool
) -> PoolerSpec:
    head = head_of(config.architectures)
    path = source.files.find("modules.json")
    try:
        modules = [] if path is None else _read_modules(path)
        if options.convert == "classify" or (head is not None and options.convert != "embed"):
            _check_modules(modules, ["Transformer"])
            spec = _classifier(source, config, family, per_token=head == "token")
        else:
            spec = _embedder(source, config, family, modules)
        if modules or family.is_encoder:
            spec = _with_text_settings(spec, source, config)
    except (AttributeError, KeyError, TypeError, json.JSONDecodeError) as error:
        problem = f"the files of sentence-transformers in {options.model!r} are not valid"
        raise ConfigError(f"{problem}: {error!r}") from None
    max_length = None if options.max_model_len else spec.max_length
    return replace(spec, may_generate=may_generate, max_length=max_length)


def _read_modules(path: Path) -> list[_Module]:
    modules = []
    for module in json.loads(path.read_bytes()):
        package, _, name = module["type"].rpartition(".")
        is_builtin = package.startswith("sentence_transformers.")
        modules.append(_Module(name if is_builtin else module["type"], module["path"]))
    return modules


def _check_modules(modules: list[_Module], expected: list[str]) -> None:
    names = [module.name for module in modules]
    if names and names != expected:
        raise ConfigError(
            f"modules.json has {', '.join(names)}, which is not supported. A classifier may have"
            " Transformer; an embedder Transformer, Pooling, any Dense, and then Normalize"
        )


def _classifier(source: ModelSource, config: Any, family: Family, per_token: bool) -> PoolerSpec:
    tasks: list[PoolingTask] = ["classify", "token_classify"]
    if per_token or family.is_encoder:
        tasks = ["token_classify" if per_token else "classify"]
    return PoolerSpec(
        tasks,
        "cls" if family.is_encoder else "last",
        _activation(source, config),
        config.num_labels,
        family.is_encoder,
        labels=[str(config.id2label.get(index, index)) for index in range(config.num_labels)],
        pad_token_id=getattr(config, "pad_token_id", None),
    )


def _activation(source: ModelSource, config: Any) -> PoolingActivation:
    """A cross-encoder names its own, in a place that depends on its age."""
    named = (
        (source.read_json(_SETTINGS_FILE) or {}).get("activation_fn")
        or getattr(config, "sentence_transformers", {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
    )
    if named:
        _, _, class_name = named.rpartition(".")
        if class_name not in _ACTIVATIONS:
            raise ConfigError(f"the activation {named} is not supported")
        return _ACTIVATIONS[class_name]
    if config.problem_type == "regression":
        return "none"
    is_multi_label = config.problem_type == "multi_label_classification"
    return "sigmoid" if is_multi_label or config.num_labels == 1 else "softmax"


def _embedder(
    source: ModelSource, config: Any, family: Family, modules: list[_Module]
) -> PoolerSpec:
    dimensions = getattr(config, "matryoshka_dimensions", None)
    if dimensions is None and getattr(config, "is_matryoshka", False):
        dimensions = []
    spec = PoolerSpec(
        ["embed", "token_embed"],
        "cls" if family.is_encoder else "last",
        "normalize",
        getattr(config, "word_embed_proj_dim", config.hidden_size),
        family.is_encoder,
        dimensions=dimensions,
    )
    if len(modules) < 2:
        _check_modules(modules, ["Transformer"])
        return spec

    normalizes = modules[-1].name == "Normalize"
    folders = [module.folder for module in modules if module.name == "Dense"]
    expected = ["Transformer", "Pooling"] + ["Dense"] * len(folders)
    if normalizes:
        expected.append("Normalize")
    _check_modules(modules, expected)
    dense = [_dense(folder, _module_config(source, folder)) for folder in folders]
    return replace(
        spec,
        pooling_type=_pooling_type(source, _module_config(source, modules[1].folder)),
        width=dense[-1].outputs if dense else spec.width,
        use_activation=normalizes,
        dense=dense,
    )


def _module_config(source: ModelSource, folder: str) -> dict[str, Any]:
    content = source.read_json(f"{folder}/config.json")
    if content is None:
        raise ConfigError(f"modules.json names {folder}, which has no config.json")
    return content


def _pooling_type(source: ModelSource, settings: dict[str, Any]) -> PoolingType:
    flags = [name for name, is_on in settings.items() if name.startswith("pooling_mode_") and is_on]
    given = settings.get("pooling_mode") or [flag.removeprefix("pooling_mode_") for flag in flags]
    mode = given if isinstance(given, str) else "+".join(given)
    if mode not in _POOLING_TYPES:
        raise ConfigError(f"the pooling mode {mode!r} is not supported")
    if settings.get("include_prompt") is False and _default_prompt(source):
        raise ConfigError("include_prompt=false is not supported with a default_prompt_name")
    return _POOLING_TYPES[mode]


def _dense(folder: str, settings: dict[str, Any]) -> DenseModule:
    activation = settings["activation_function"].rpartition(".")[2]
    if activation not in ("Identity", "Tanh") or settings.get("use_residual"):
        raise ConfigError(f"{folder} has {activation} or a residual, which is not supported")
    return DenseModule(
        folder,
        inputs=settings["in_features"],
        outputs=settings["out_features"],
        has_bias=settings.get("bias", True),
        has_tanh=activation == "Tanh",
    )


def _with_text_settings(spec: PoolerSpec, source: ModelSource, config: Any) -> PoolerSpec:
    settings = source.read_json("sentence_bert_config.json") or {}
    tokenizer = source.read_json("tokenizer_config.json") or {}
    limit = settings.get("max_seq_length") or tokenizer.get("model_max_length")
    is_shorter = limit is not None and limit < config.max_position_embeddings
    return replace(
        spec,
        max_length=int(limit) if limit and is_shorter else None,
        prefix=_default_prompt(source),
        lowercases=bool(settings.get("do_lower_case")),
    )


def _default_prompt(source: ModelSource) -> str:
    settings = source.read_json(_SETTINGS_FILE) or {}
    name = settings.get("default_prompt_name")
    return str(settings["prompts"][name]) if name else ""


def _overridden(spec: PoolerSpec, overrides: dict[str, Any]) -> PoolerSpec:
    for name, value in overrides.items():
        match name, value:
            case _, None:
                pass
            case ("pooling_type" | "seq_pooling_type", str()) if value.lower() in _TYPE_NAMES:
                spec = replace(spec, pooling_type=_TYPE_NAMES[value.lower()])
            case "use_activation" | "normalize", bool():
                spec = replace(spec, use_activation=value)
            case "is_matryoshka", bool():
                spec = replace(spec, dimensions=[] if value else None)
            case _:
                raise ConfigError(
                    f"pooler_config has {name}={value!r:.100}, which is not supported. It takes"
                    f" pooling_type ({', '.join(_TYPE_NAMES)}), use_activation and is_matryoshka"
                )
    return spec
