"""From options and a checkpoint to a runner that has its weights, and no cache yet."""

import os
from collections.abc import Callable, Iterable
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from octavo.engine.config import EngineConfig
from octavo.engine.errors import ConfigError
from octavo.engine.layers.predictor import Predictor
from octavo.engine.loading.builder import LayerBuilder
from octavo.engine.loading.checkpoint import StoredTensor, open_checkpoint
from octavo.engine.loading.loader import ModelFactory, open_weights
from octavo.engine.loading.names import HEAD, Naming
from octavo.engine.loading.source import ModelSource
from octavo.engine.loading.standard import standard_tensors
from octavo.engine.models.description import ModelDescription
from octavo.engine.models.interface import Model, Predicting
from octavo.engine.models.pooled import PooledModel, pooling_naming
from octavo.engine.models.registry import model_class
from octavo.engine.runtime.adapter_slots import AdapterSlots
from octavo.engine.runtime.memory import check_weights_fit, weight_bytes
from octavo.engine.runtime.runner import Runner
from octavo.kernels import load_kernels
from octavo.kernels.collectives import Group
from octavo.kernels.interface import Kernels
from octavo.kernels.packing import FP8, Encoding

_TOKEN_BUDGETS = {"cpu": 512, "cuda": 8192}
_ENCODER_BUDGETS = {"cpu": 2048, "cuda": 8192}  # no stream waits for its steps
_MTP = Naming("mtp.", embedding="", unneeded=r"^(?!mtp\.)")


def load_runner(
    config: EngineConfig,
    description: ModelDescription,
    device: torch.device,
    group: Group,
) -> Runner:
    dtype = _choose_dtype(config.dtype, description.config.dtype, device)
    kernels = _choose_kernels(config, device)
    family = model_class(description.architecture)
    model_config = copy(description.config)
    tensors = None
    if config.load_format != "dummy":
        source = description.source(config.model)
        tensors = stored_weights(config, description, source)
        if device.type == "cpu":
            check_weights_fit(weight_bytes(tensors, config), group)
        embedding = family.naming.embedding
        if source.adapter_config is not None and embedding in tensors:
            model_config.vocab_size = tensors[embedding].shape[0]  # it may add tokens

    has_head = tensors is None or HEAD in tensors or model_config.tie_word_embeddings
    factory = ModelFactory(
        _model_builder(description, model_config, config.max_model_len, has_head),
        _naming_of(description),
        kernels,
        dtype,
        device,
        group,
        schemes=description.schemes,
        quantization=_encoding_at_load(config, description),
        expert_parallel=config.enable_expert_parallel,
    )
    model, weights = factory.loaded(tensors)
    return Runner(
        factory,
        model,
        weights,
        AdapterSlots(kernels, config.max_loras, config.max_lora_rank, config.enable_lora),
        vocab_size=model_config.vocab_size,
        num_rows=config.max_num_seqs,
        token_budget=_token_budget(config, description, device, model.max_length),
        block_size=config.block_size,
        cache_dtype=FP8 if config.kv_cache_dtype == "fp8" else dtype,
        has_state_per_row=config.num_kv_blocks is not None,
        predictor=_load_predictor(config, description, factory, model),
    )


def stored_weights(
    config: EngineConfig, description: ModelDescription, source: ModelSource
) -> dict[str, StoredTensor]:
    """Downloaded, but not read."""
    modules = [] if description.pooler is None else description.pooler.dense
    dense = {module.folder: source.files.module_weights(module.folder) for module in modules}
    check_load_format(config, map(str, [*source.all_weights(), *dense.values()]))

    tensors = open_weights(source, _naming_of(description), description.schemes)
    for folder, path in dense.items():
        tensors |= {f"{folder}.{name}": each for name, each in open_checkpoint([path]).items()}
    return tensors


def check_load_format(config: EngineConfig, paths: Iterable[str]) -> None:
    for path in paths:
        if config.load_format == "safetensors" and path.endswith(".bin"):
            raise ConfigError(f"load_format is safetensors, but {path} is a .bin file")


def _model_builder(
    description: ModelDescription, model_config: Any, max_length: int | None, has_head: bool
) -> Callable[[LayerBuilder], Model]:
    """`max_length` is the user's. `has_head` if the checkpoint has the weights for logits."""
    family = model_class(description.architecture)
    pooler = description.pooler
    if pooler is None:
        return partial(family, model_config, max_length=max_length)
    if not pooler.may_generate:
        max_length = max_length or pooler.max_length
    build_body = partial(family, model_config, max_length=max_length)
    generates = pooler.may_generate and has_head
    return partial(PooledModel, build_body, pooler, description.embedding_size, generates)


def _token_budget(
    config: EngineConfig, description: ModelDescription, device: torch.device, max_length: int
) -> int:
    given = config.max_num_batched_tokens
    if description.pooler is None or not description.pooler.is_encoder:
        return given or _TOKEN_BUDGETS[device.type]
    return max(given or _ENCODER_BUDGETS[device.type], max_length)  # its input cannot be chunked


def _naming_of(description: ModelDescription) -> Naming:
    naming = model_class(description.architecture).naming
    pooler = description.pooler
    if pooler is not None:
        naming = pooling_naming(naming, pooler)
        if not pooler.may_generate:
            return naming
    return naming.with_tied_head() if description.config.tie_word_embeddings else naming


def _load_predictor(
    config: EngineConfig, description: ModelDescription, factory: ModelFactory[Any], model: Model
) -> Predictor | None:
    """Its weights are not the model's: trainers drop them, so no update would bring them."""
    if config.speculation is None or config.speculation.method != "mtp":
        return None
    assert isinstance(model, Predicting)
    tensors = None
    if config.load_format != "dummy":
        stored = open_checkpoint(description.source(config.model).base.weights())
        if not any(name.startswith(_MTP.root) for name in stored):
            raise ConfigError(
                f"speculative_config has the method mtp, but {config.model!r} has no mtp.* weights"
            )
        tensors = standard_tensors(stored, _MTP, factory.schemes)
    predictor, _ = replace(factory, build_model=model.predictor, naming=_MTP).loaded(tensors)
    return predictor


def _encoding_at_load(config: EngineConfig, description: ModelDescription) -> Encoding | None:
    """Given an FP8 checkpoint, `fp8` only names it, as in vLLM: what it left plain stays so."""
    if config.quantization == "fp8":
        is_stored_so = any(scheme.encoding == "fp8" for scheme in description.schemes)
        return None if is_stored_so else "fp8"
    return "int8" if config.quantization == "int8" else None


def _choose_dtype(name: str, stored: str | None, device: torch.device) -> torch.dtype:
    if name == "auto":
        name = "float32"
        if device.type == "cuda" and stored in ("float16", "bfloat16"):
            name = stored
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def _choose_kernels(config: EngineConfig, device: torch.device) -> Kernels:
    backend = config.kernel_backend
    tuned = "triton" if device.type == "cuda" else "cpu"
    interpreted = backend == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
    if backend not in ("auto", "reference", tuned) and not interpreted:
        raise ConfigError(
            f"kernel_backend {backend!r} does not run on {device}; use {tuned} or reference"
        )
    try:
        return load_kernels(tuned if backend == "auto" else backend, device, config.batch_invariant)
    except ValueError as error:  # a malformed table of tiles
        raise ConfigError(str(error)) from None
