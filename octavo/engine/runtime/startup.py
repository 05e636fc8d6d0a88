"""From options to a warm runner."""

import os
from collections.abc import Iterable
from copy import copy
from functools import partial

import torch

from octavo.engine.config import EngineConfig
from octavo.engine.errors import ConfigError
from octavo.engine.limits import Limits
from octavo.engine.loading.checkpoint import StoredTensor
from octavo.engine.loading.loader import ModelFactory, open_weights
from octavo.engine.loading.names import Naming
from octavo.engine.loading.source import ModelSource
from octavo.engine.models.description import ModelDescription
from octavo.engine.models.interface import Model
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
from octavo.engine.runtime.runner import Runner, running_on
from octavo.kernels import load_kernels
from octavo.kernels.collectives import Group
from octavo.kernels.interface import Kernels
from octavo.kernels.packing import FP8, Encoding

_TOKEN_BUDGETS = {"cpu": 512, "cuda": 8192}


def start_runner(
    config: EngineConfig, description: ModelDescription, group: Group
) -> tuple[Runner, Limits]:
    """Every rank of a group runs this at the same time."""
    device = choose_devices(config)[group.rank]
    try:
        with running_on(device):
            reserved_before = reserved_in_use() if device.type == "cuda" else 0
            runner = _load(config, description, device, group)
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
    generation = description.generation
    token_ids = range(runner.vocab_size)
    return runner, Limits(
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
        absent_projections=runner.adapters.absent(),
        max_lora_rank=config.max_lora_rank,
        max_lora_bytes=config.max_lora_bytes,
        sampling_defaults=generation.sampling_defaults,
        cache_groups=runner.cache_groups,
        stop_strings=generation.stop_strings,
        suppressed_ids=[each for each in generation.suppressed_token_ids if each in token_ids],
        dtype=str(runner.dtype).removeprefix("torch."),
        num_parameters=runner.weights.count_parameters(),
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
    return Runner(
        factory,
        *factory.loaded(tensors),
        AdapterSlots(kernels, config.max_loras, config.max_lora_rank, config.enable_lora),
        vocab_size=model_config.vocab_size,
        num_rows=config.max_num_seqs,
        token_budget=config.max_num_batched_tokens or _TOKEN_BUDGETS[device.type],
        block_size=config.block_size,
        cache_dtype=FP8 if config.kv_cache_dtype == "fp8" else dtype,
    )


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
