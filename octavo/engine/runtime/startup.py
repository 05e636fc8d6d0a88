"""From options to a warm runner."""

from dataclasses import replace

import torch

from octavo.engine.config import EngineConfig
from octavo.engine.errors import ConfigError
from octavo.engine.limits import Limits
from octavo.engine.models.description import ModelDescription
from octavo.engine.runtime import warmup
from octavo.engine.runtime.assembly import load_runner
from octavo.engine.runtime.host_cache import HostCaches
from octavo.engine.runtime.memory import (
    count_kv_blocks,
    is_out_of_memory,
    keep_freed_host_memory,
    reserved_in_use,
)
from octavo.engine.runtime.runner import Runner, running_on
from octavo.kernels.collectives import Group


def start_runner(
    config: EngineConfig, description: ModelDescription, group: Group
) -> tuple[Runner, Limits]:
    """Every rank of a group runs this at the same time."""
    if config.kv_offloading_size and description.pooler and description.pooler.is_encoder:
        raise ConfigError("kv_offloading_size is not supported for an encoder: it keeps no prefix")
    device = choose_devices(config, group.num_hosts)[group.local_rank]
    try:
        with running_on(device):
            reserved_before = reserved_in_use() if device.type == "cuda" else 0
            runner = load_runner(config, description, device, group)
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
        if "linear_attention" in (getattr(description.config, "layer_types", None) or ()):
            parts += ", its recurrent states (see max_num_seqs)"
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
        pooler=description.pooler,
        generates=runner.generates,
        num_host_blocks=runner.host.num_blocks,
        num_host_states=runner.host.num_states,
    )


def choose_devices(config: EngineConfig, num_hosts: int = 1) -> list[torch.device]:
    """One per rank of this machine: the GPU that was named, and those after it."""
    name = config.device
    size = config.tensor_parallel_size // num_hosts
    count = torch.cuda.device_count()
    if name == "cpu" or (name == "auto" and count == 0):
        return [torch.device("cpu")] * size
    first = int(name.partition(":")[2] or 0)
    if first + size > count:
        ranks = f" for {size} ranks" if size > 1 else ""
        raise ConfigError(f"device {name!r} was asked for{ranks}, but torch sees {count} GPUs")
    return [torch.device("cuda", first + rank) for rank in range(size)]


def prepare_graphs(runner: Runner, config: EngineConfig) -> None:
    """Once the weights, the LoRA slots and the KV cache are where they will stay."""
    if _captures_graphs(runner, config):
        runner.capture_graphs()
    elif runner.device.type == "cpu" and not config.enforce_eager:
        runner.record_steps()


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
        max_num_seqs=min(config.max_num_seqs, target.free_tokens // 2),
    )
    draft = load_runner(options, description.draft, target.device, Group())
    _warm_up(draft, replace(options, num_kv_blocks=1), reserved_before=0)
    return draft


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
    runner.host = HostCaches.for_rank(config, runner.group)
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
