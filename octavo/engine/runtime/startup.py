"""From options to a warm runner."""

import os
from collections.abc import Iterable
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from octavo.engine.config import EngineConfig
from octavo.engine.errors import ConfigError
from octavo.engine.limits import Limits
from octavo.engine.loading.checkpoint import StoredTensor, open_checkpoint
from octavo.engine.loading.loader import ModelFactory, open_weights
from octavo.engine.loading.names import Naming
from octavo.engine.loading.source import ModelSource
from octavo.engine.loading.standard import standard_tensors
from octavo.engine.models.description import ModelDescription
from octavo.engine.models.interface import Model, Predicting
from octavo.engine.models.registry import model_class
from octavo.engine.runtime import warmup
from octavo.engine.runtime.adapter_slots import AdapterSlots
from octavo.engine.runtime.memory import (
    check_weights_fit,
    count_kv_blocks,
    is_out_of_memory,
    keep_freed_host_memory,
    reserved_in_use,
    weight_bytes,
)
from octavo.engine.runtime.prediction import Prediction
from octavo.engine.runtime.runner import Runner, running_on
from octavo.kernels import load_kernels
from octavo.kernels.collectives import Group
from octavo.kernels.interface import Kernels
from octavo.kernels.packing import FP8, Encoding

# A step of up to this many tokens spends most of its time reading the weights.
FREE_TOKENS = {"cpu": 16, "cuda": 128}
_TOKEN_BUDGETS = {"cpu": 512, "cuda": 8192}
_MTP = Naming("mtp.", embedding="", unneeded=r"^(?!mtp\.)")


def start_runner(
    config: EngineConfig, description: ModelDescription, group: Group
) -> tuple[Runner, Limits]:
    """Every rank of a group runs this at the same time."""
    device = choose_devices(config)[group.rank]
    try:
        with running_on(device):
            reserved_before = reserved_in_use() if device.type == "cuda" else 0
            runner = _load(config, description, device, group)
            if group.rank == 0:
                runner.draft = _start_draft(config, description, runner)
            if group.size > 1:
                group.on_abort = runner.free_graphs
            num_blocks = _warm_up(runner, config, reserved_before)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        has_slots = config.enable_lora and device.type == "cuda"
        parts = ", its LoRA slots (see enable_lora)" if has_slots else ""
        raise ConfigError(
            f"{config.model!r}{parts} and its KV cache do not fit on {device}: {error}"
        ) from None
    return runner, limits_of(runner, config, description, num_blocks)


def limits_of(
    runner: Runner, config: EngineConfig, description: ModelDescription, num_blocks: int
) -> Limits:
    generation = description.generation
    token_ids = range(runner.vocab_size)
    return Limits(
        vocab_size=runner.vocab_size,
        max_model_len=runner.model.max_length,
        max_logprobs=config.max_logprobs,
        block_size=config.block_size,
        num_kv_blocks=num_blocks,
        eos_token_ids=[each for each in description.eos_token_ids if each in token_ids],
        decoder_start_token_id=description.decoder_start_token_id,
        max_logits_bytes=config.max_logits_bytes,
        hidden_size=description.embedding_size,
        projections=runner.adapters.shapes(),
        irregular_projections=runner.adapters.irregular(),
        max_lora_rank=config.max_lora_rank,
        max_lora_bytes=config.max_lora_bytes,
        sampling_defaults=generation.sampling_defaults,
        cache_groups=runner.cache_groups,
        stop_strings=generation.stop_strings,
        suppressed_ids=[each for each in generation.suppressed_token_ids if each in token_ids],
        dtype=str(runner.dtype).removeprefix("torch."),
        num_parameters=runner.weights.count_parameters(),
        num_states=runner.cache_layout.count_states(num_blocks),
    )


def choose_devices(config: EngineConfig) -> list[torch.device]:
    """One per rank: the GPU that was named, and those after it."""
    name = config.device
    size = config.tensor_parallel_size
    count = torch.cuda.device_count()
    if name == "cpu" or (name == "auto" and count == 0):
        return [torch.device("cpu")] * size
    first = int(name.partition(":")[2] or 0)
    if first + size > count:
        ranks = f" for {size} ranks" if size > 1 else ""
        raise ConfigError(f"device {name!r} was asked for{ranks}, but torch sees {count} GPUs")
    return [torch.device("cuda", first + rank) for rank in range(size)]


def stored_weights(
    config: EngineConfig, description: ModelDescription, source: ModelSource
) -> dict[str, StoredTensor]:
    """Downloaded, but not read."""
    check_load_format(config, map(str, source.all_weights()))
    return open_weights(source, _naming_of(description), description.schemes)


def check_load_format(config: EngineConfig, paths: Iterable[str]) -> None:
    for path in paths:
        if config.load_format == "safetensors" and path.endswith(".bin"):
            raise ConfigError(f"load_format is safetensors, but {path} is a .bin file")


def prepare_graphs(runner: Runner, config: EngineConfig) -> None:
    """Once the weights, the LoRA slots and the KV cache are where they will stay."""
    if _captures_graphs(runner, config):
        runner.capture_graphs()
    elif runner.device.type == "cpu" and not config.enforce_eager:
        runner.record_steps()


def _naming_of(description: ModelDescription) -> Naming:
    naming = model_class(description.architecture).naming
    return naming.with_tied_head() if description.config.tie_word_embeddings else naming


def _load(
    config: EngineConfig,
    description: ModelDescription,
    device: torch.device,
    group: Group,
) -> Runner:
    dtype = _choose_dtype(config.dtype, description.config.dtype, device)
    kernels = _choose_kernels(config, device)
    family = model_class(description.architecture)
    model_config = copy(description.config)
    naming = _naming_of(description)
    tensors = None
    if config.load_format != "dummy":
        source = description.source(config.model)
        tensors = stored_weights(config, description, source)
        if device.type == "cpu":
            check_weights_fit(weight_bytes(tensors, config), group)
        if source.adapter_config is not None and naming.embedding in tensors:
            model_config.vocab_size = tensors[naming.embedding].shape[0]  # it may add tokens
    build = partial(family, model_config, max_length=config.max_model_len)
    factory: ModelFactory[Model] = ModelFactory(
        build,
        naming,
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
        token_budget=config.max_num_batched_tokens or _TOKEN_BUDGETS[device.type],
        block_size=config.block_size,
        cache_dtype=FP8 if config.kv_cache_dtype == "fp8" else dtype,
        has_state_per_row=config.num_kv_blocks is not None,
        prediction=_load_prediction(config, description, factory, model),
    )


def _load_prediction(
    config: EngineConfig, description: ModelDescription, factory: ModelFactory[Any], model: Model
) -> Prediction | None:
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
    like = torch.empty(description.config.hidden_size, dtype=factory.dtype, device=factory.device)
    return Prediction(
        predictor, config.speculation.num_speculative_tokens, config.max_num_seqs, like
    )


def _start_draft(
    config: EngineConfig, description: ModelDescription, target: Runner
) -> Runner | None:
    """With graphs but hardly any cache, so that the rest of its memory is there to be measured."""
    options = config.for_draft()
    if options is None or description.draft is None:
        return None
    max_length = target.model.max_length
    trained = getattr(description.draft.config, "max_position_embeddings", max_length)
    options = replace(
        options,
        dtype=str(target.dtype),
        max_model_len=min(max_length, trained),
        max_num_seqs=min(config.max_num_seqs, FREE_TOKENS[target.device.type] // 2),
    )
    draft = _load(options, description.draft, target.device, Group())
    _warm_up(draft, replace(options, num_kv_blocks=1), reserved_before=0)
    return draft


def _encoding_at_load(config: EngineConfig, description: ModelDescription) -> Encoding | None:
    """Given an FP8 checkpoint, `fp8` only names it, as in vLLM: what it left plain stays so."""
    if config.quantization == "fp8":
        is_stored_so = any(scheme.encoding == "fp8" for scheme in description.schemes)
        return None if is_stored_so else "fp8"
    return "int8" if config.quantization == "int8" else None


def _warm_up(runner: Runner, config: EngineConfig, reserved_before: int) -> int:
    """Returns the number of KV blocks."""
    on_gpu = runner.device.type == "cuda"
    with_graphs = _captures_graphs(runner, config)
    if on_gpu and runner.kernels.capturable:
        warmup.check_kernels(runner, config.batch_invariant)
    if on_gpu:  # the budget adds the others, if they fit
        runner.adapters.reserve(1 if config.num_kv_blocks is None else config.max_loras)
    runner.allocate_cache(0)
    warmup.compile_kernels(runner)
    if not on_gpu:
        runner.adapters.release()
    num_blocks = config.num_kv_blocks
    if num_blocks is None:
        num_blocks = count_kv_blocks(runner, config, reserved_before, with_graphs)
    runner.allocate_cache(num_blocks)
    prepare_graphs(runner, config)
    if runner.draft is not None:
        runner.draft.drop_graphs()
        runner.draft.allocate_cache(num_blocks)
        prepare_graphs(runner.draft, config)
    if with_graphs:
        warmup.check_graphs(runner)
    if not on_gpu:
        keep_freed_host_memory()
    return num_blocks


def _captures_graphs(runner: Runner, config: EngineConfig) -> bool:
    return runner.device.type == "cuda" and runner.kernels.capturable and not config.enforce_eager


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
