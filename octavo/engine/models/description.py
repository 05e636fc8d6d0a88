"""A checkpoint's description of itself, as plain data.

Whoever starts an engine reads it, and sends it to the engine's process and its worker ranks. They
then never import transformers, which would take longer than importing torch.
"""

import json
import logging
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from octavo.engine.config import AT_LOAD, QUANTIZATIONS, EngineConfig
from octavo.engine.errors import ConfigError
from octavo.engine.loading.files import ModelFiles
from octavo.engine.loading.formats.schemes import Scheme, quantization_method, read_schemes
from octavo.engine.loading.source import ModelSource
from octavo.engine.models.generation_config import (
    GenerationConfig,
    Vocabulary,
    eos_token_ids,
    read_generation_config,
    settings_in_config,
)
from octavo.engine.models.hf_config import kv_shapes
from octavo.engine.models.pooler_spec import read_pooler
from octavo.engine.models.registry import ARCHITECTURES, find_architecture, multimodal_type
from octavo.engine.pooling import PoolerSpec

logger = logging.getLogger("octavo")

_EXPERT_COUNTS = ("num_local_experts", "num_experts")
_MOST_PADDING = 256  # rows of an embedding beyond the tokenizer's
_SETTINGS_OF_THE_WHOLE = ("quantization_config", "eos_token_id")


@dataclass(frozen=True)
class ModelDescription:
    architecture: str
    commit: str | None  # of a model on the hub; the weights must come from it too
    base_commit: str | None  # the same, of an adapter's base
    config_json: str  # as text, since its integers may be too large for msgpack
    eos_token_ids: list[int]
    decoder_start_token_id: int | None
    generation: GenerationConfig
    draft: "ModelDescription | None" = None  # of `speculative_config`'s model
    pooler: PoolerSpec | None = None

    @cached_property
    def config(self) -> SimpleNamespace:
        """The attributes of transformers' config, with its defaults and aliases filled in."""
        return SimpleNamespace(**json.loads(self.config_json))

    def source(self, model: str) -> ModelSource:
        return ModelSource(model, self.commit, self.base_commit)

    @property
    def schemes(self) -> tuple[Scheme, ...]:
        return read_schemes(getattr(self.config, "quantization_config", None))

    @property
    def embedding_size(self) -> int:
        return int(getattr(self.config, "word_embed_proj_dim", self.config.hidden_size))


def describe(options: EngineConfig, vocabulary: Vocabulary | None = None) -> ModelDescription:
    """Reads no full weights, so a model that cannot run is refused before they are downloaded."""
    source = ModelSource(options.model, options.revision)
    base = source.base
    stored = _text_config(base.model, base.config())
    quantization = _quantization_config(base, stored)
    _check_quantization(options, quantization)
    if quantization:
        stored = stored | {"quantization_config": quantization}
    architecture = find_architecture(stored)
    config = _with_defaults(base.model, stored, ARCHITECTURES[architecture].model_type)
    _check_supported(options, config, architecture)
    if source.warning:
        logger.warning("warning: %s", source.warning)

    aliases = {name: getattr(config, name) for name in config.attribute_map}
    own_config = source.read_json("config.json") or {}  # an adapter may have one too
    generation = source.read_json("generation_config.json")
    if generation is None:
        generation = settings_in_config(own_config)
    applied = generation if options.generation_config == "auto" else {}
    default_eos = getattr(config, "eos_token_id", None)
    description = ModelDescription(
        architecture,
        commit=source.files.revision,
        base_commit=base.revision,
        config_json=json.dumps(config.to_dict() | aliases),
        eos_token_ids=eos_token_ids(generation, own_config, default_eos, vocabulary),
        decoder_start_token_id=_decoder_start_token_id(generation, config),
        generation=read_generation_config(applied, options.model, vocabulary is not None),
        pooler=read_pooler(options, source, config, ARCHITECTURES[architecture]),
    )
    if description.pooler is not None and options.speculation is not None:
        raise ConfigError("speculative_config is not supported with pooling; see the option runner")
    _check_divisible(description.config, options.tensor_parallel_size)
    draft_options = options.for_draft()
    if draft_options is None:
        return description
    draft = describe(draft_options)
    _check_can_draft(draft, draft.source(draft_options.model), description, source)
    return replace(description, draft=draft)


def _text_config(model: str, stored: dict[str, Any]) -> dict[str, Any]:
    """Of a multimodal checkpoint, its text model's. Some settings are those of the whole."""
    model_type = multimodal_type(stored)
    if model_type is None:
        return stored
    whole = _with_defaults(model, stored, model_type)
    text: dict[str, Any] = whole.text_config.to_dict()
    shared = {name: stored[name] for name in _SETTINGS_OF_THE_WHOLE if stored.get(name)}
    ties = {"tie_word_embeddings": whole.tie_word_embeddings}
    dtype = {"dtype": whole.to_dict()["dtype"] or text.get("dtype")}
    return text | shared | ties | dtype | {"architectures": None}


def _quantization_config(files: ModelFiles, stored: dict[str, Any]) -> Any:
    """Older versions of compressed-tensors and ModelOpt kept it in other places."""
    settings = stored.get("quantization_config") or stored.get("compression_config")
    if settings:
        return settings
    modelopt = (files.read_json("hf_quant_config.json") or {}).get("quantization")
    has_only_kv_scales = isinstance(modelopt, dict) and not modelopt.get("quant_algo")
    return None if has_only_kv_scales else modelopt


def _with_defaults(model: str, stored: dict[str, Any], model_type: str) -> Any:
    """Returns transformers' config."""
    from transformers import AutoConfig

    try:
        return AutoConfig.for_model(**deepcopy(stored) | {"model_type": model_type})
    except Exception as error:  # its validators raise classes of their own
        raise ConfigError(f"the config.json of {model!r} is not valid: {error}") from error


def _check_supported(options: EngineConfig, config: Any, architecture: str) -> None:
    model = options.model
    family = ARCHITECTURES[architecture]
    if getattr(config, "is_causal", None) is False:
        raise ConfigError(f"model {model!r} has is_causal=false, which is not supported")
    for key in _EXPERT_COUNTS:
        if getattr(config, key, None) and not family.has_experts:
            raise ConfigError(f"model {model!r} has {key}, but {architecture} has no experts")
    if options.enable_expert_parallel and not family.has_experts:
        raise ConfigError(f"enable_expert_parallel is set, but {architecture} has no experts")
    wants_mtp = options.speculation is not None and options.speculation.method == "mtp"
    if wants_mtp and not family.has_mtp:
        raise ConfigError(f"speculative_config has the method mtp, but {architecture} has no MTP")


def _check_can_draft(
    draft: ModelDescription,
    draft_source: ModelSource,
    target: ModelDescription,
    source: ModelSource,
) -> None:
    refusal = f"the draft model {draft_source.files.model!r} of speculative_config"
    if draft.pooler is not None:
        raise ConfigError(f"{refusal} is a pooling model")
    if (draft.decoder_start_token_id is None) != (target.decoder_start_token_id is None):
        raise ConfigError(f"{refusal} needs an encoder exactly if the model has one")
    draft_size = draft.config.vocab_size
    size = target.config.vocab_size
    if abs(draft_size - size) > _MOST_PADDING:
        raise ConfigError(f"{refusal} has a vocabulary of {draft_size} tokens, and not {size}")
    draft_vocabulary = _stored_vocabulary(draft_source)
    vocabulary = _stored_vocabulary(source)
    if draft_vocabulary and vocabulary and draft_vocabulary != vocabulary:
        raise ConfigError(f"{refusal} has another vocabulary than the model")


def _stored_vocabulary(source: ModelSource) -> Any:
    """Without the added tokens, in which a base model and its chat model may differ."""
    return (source.read_json("tokenizer.json") or {}).get("model", {}).get("vocab")


def _check_quantization(options: EngineConfig, settings: Any) -> None:
    is_quantized = bool(read_schemes(settings))
    if is_quantized and options.load_format == "dummy":
        raise ConfigError(
            "load_format 'dummy' is not supported with a quantization_config; use a plain config"
            " and the option quantization"
        )
    method = quantization_method(settings)
    wanted = options.quantization
    if wanted is not None and wanted not in AT_LOAD and QUANTIZATIONS[wanted] != method:
        found = f"is quantized by {method}" if method else "is not quantized"
        raise ConfigError(
            f"quantization is {wanted!r}, but {options.model!r} {found}. Weights can be quantized"
            f" at load only to {' or '.join(AT_LOAD)}"
        )


def _check_divisible(config: Any, size: int) -> None:
    heads = config.num_attention_heads
    kv_heads = sorted({count for count, _ in kv_shapes(config)})
    linear_heads = getattr(config, "linear_num_key_heads", 0)

    def divides(ranks: int) -> bool:
        splits_or_replicates_kv = all(each % ranks == 0 or ranks % each == 0 for each in kv_heads)
        return heads % ranks == linear_heads % ranks == 0 and splits_or_replicates_kv

    sizes = [ranks for ranks in range(1, heads + 1) if divides(ranks)]
    if size not in sizes:
        linear = f", {linear_heads} linear key heads" if linear_heads else ""
        raise ConfigError(
            f"tensor_parallel_size is {size}, but this model's {heads} heads{linear} and"
            f" {' or '.join(map(str, kv_heads))} KV heads divide only among"
            f" {', '.join(map(str, sizes))} ranks"
        )


def _decoder_start_token_id(generation: dict[str, Any], config: Any) -> int | None:
    if not config.is_encoder_decoder:
        return None
    token_id: int | None = _setting("decoder_start_token_id", generation, config)
    if token_id is None:
        token_id = _setting("pad_token_id", generation, config)
    return token_id


def _setting(name: str, generation: dict[str, Any], config: Any) -> Any:
    """generation_config.json wins over config.json."""
    value = generation.get(name)
    return getattr(config, name, None) if value is None else value
