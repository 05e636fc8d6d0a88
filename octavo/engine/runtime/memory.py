"""Sizes the KV cache from the memory that is really free."""

import ctypes
import gc
import logging
import math
import platform
from bisect import bisect_right
from collections.abc import Mapping

import torch

from octavo.engine.config import AT_LOAD, EngineConfig
from octavo.engine.errors import ConfigError
from octavo.engine.loading.checkpoint import StoredTensor
from octavo.engine.loading.formats.quantized import QuantizedTensor
from octavo.engine.runtime.runner import Runner
from octavo.engine.runtime.warmup import run_largest_steps
from octavo.kernels.collectives import Group
from octavo.kernels.host_memory import free_host_memory
from octavo.kernels.packing import BITS

logger = logging.getLogger("octavo")

_GPU_HEADROOM = 512 * 2**20  # for fragmentation, and for CUDA's context and NCCL's buffers
_MOST_FOR_GRAPH_DRIVER = 2**30  # a larger change in free memory is another process's
_LORA_SHARE = 0.25  # of what the slots and the KV cache have between them
_CACHED_TOKENS = 2**18  # room for prefixes, even if few and short sequences run at once
_M_TRIM_THRESHOLD = -1  # mallopt's parameters
_M_MMAP_THRESHOLD = -3


def count_kv_blocks(
    runner: Runner, config: EngineConfig, reserved_before: int, with_graphs: bool
) -> int:
    """`reserved_before` is the GPU memory that torch held for others before the model loaded."""
    if runner.device.type == "cuda":
        budget, uses = _gpu_budget(runner, config, reserved_before, with_graphs)
        remedy = f"{uses}. Raise gpu_memory_utilization"
        if runner.adapters.enabled:
            remedy += ", set enable_lora=False"
            budget = _add_lora_slots(runner, config.max_loras, budget)
    else:
        budget = int(free_host_memory() * config.cpu_memory_utilization / runner.group.local_size)
        remedy = "raise cpu_memory_utilization"

    rows = runner.rows
    blocks_per_row = 2 * rows.table_width if rows.has_encoder else rows.table_width
    useful = rows.count * blocks_per_row + _CACHED_TOKENS // config.block_size
    layouts = [each.cache_layout for each in (runner, runner.draft) if each is not None]

    def count_bytes(num_blocks: int) -> int:
        return sum(layout.count_bytes(num_blocks) for layout in layouts)

    affordable = bisect_right(range(1, useful + 1), budget, key=count_bytes)
    affordable = least_of_ranks(affordable, runner.group, runner.device)
    if affordable < 1:
        raise ConfigError(
            f"no memory is left for the KV cache on {runner.device}: {remedy}, or lower"
            " max_num_batched_tokens or max_num_seqs"
        )
    return affordable


def weight_bytes(tensors: Mapping[str, StoredTensor], config: EngineConfig) -> int:
    """The least that they take on a CPU. They may be stored wider than they are kept."""
    most_bits = 16 if config.dtype in ("float16", "bfloat16") else 32
    if config.quantization in AT_LOAD:
        most_bits = 8
    total = 0
    for tensor in tensors.values():
        bits = 8 * tensor.dtype.itemsize
        if isinstance(tensor, QuantizedTensor):
            bits = BITS[tensor.packing.encoding]
        total += math.prod(tensor.shape) * min(bits, most_bits) // 8
    return total


def check_weights_fit(needed: int, group: Group) -> None:
    """On a CPU, where running out would get the process killed without a word.

    Each machine needs room for the shards of all its ranks. None loads before all have looked.
    """
    needed //= group.num_hosts
    free = least_of_ranks(free_host_memory(), group, torch.device("cpu"))
    if needed > free:
        where = " on each machine" if group.num_hosts > 1 else ""
        raise ConfigError(
            f"the weights need at least {needed / 1e9:.1f} GB of memory{where},"
            f" but {free / 1e9:.1f} GB are free"
        )


def keep_freed_host_memory() -> None:
    """Or glibc would give a large step's activations back, and each layer would fault them in."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, 256 * 2**20)
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)  # its largest; the other stops it from growing so


def release_memory() -> None:
    """Hand what a dropped engine, model or cache held back to the system."""
    gc.collect()
    torch.cuda.empty_cache()
    trim_host_memory()


def trim_host_memory() -> None:
    """glibc keeps what is freed in the middle of its heap."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return "allocate memory" in str(error)  # a CPU's allocator has no class of its own


def reserved_in_use() -> int:
    """On the current GPU, without what torch merely keeps for reuse."""
    release_memory()
    return torch.cuda.memory_reserved()


def least_of_ranks(value: int, group: Group, device: torch.device) -> int:
    values = group.gather(torch.tensor([value], device=device))
    return min(int(each) for each in values)


def _gpu_budget(
    runner: Runner, config: EngineConfig, reserved_before: int, with_graphs: bool
) -> tuple[int, str]:
    """The bytes left for KV, and in words what takes the others. Each part is measured."""
    loaded = reserved_in_use()
    torch.cuda.reset_peak_memory_stats()
    run_largest_steps(runner, config.max_logprobs)
    step = torch.cuda.max_memory_reserved() - loaded
    release_memory()
    free, total = torch.cuda.mem_get_info()
    uses = {
        "weights": loaded - reserved_before - runner.adapters.num_bytes,
        "one LoRA slot": runner.adapters.num_bytes,
        "graphs": _graph_bytes(runner) if with_graphs else 0,
        "the largest step": step,
        "headroom": _GPU_HEADROOM,
    }
    available = min(int(total * config.gpu_memory_utilization), loaded - reserved_before + free)
    words = ", ".join(f"{name} {size / 1e9:.2f}" for name, size in uses.items())
    return available - sum(uses.values()), f"of {available / 1e9:.2f} GB, {words}"


def _graph_bytes(runner: Runner) -> int:
    """By a trial: graphs hold the addresses of a cache that is about to be replaced."""
    reserved = reserved_in_use()
    free, _ = torch.cuda.mem_get_info()
    runner.capture_graphs()
    in_torch = reserved_in_use() - reserved
    in_driver = free - torch.cuda.mem_get_info()[0] - in_torch
    runner.drop_graphs()
    release_memory()
    return in_torch + min(max(in_driver, 0), _MOST_FOR_GRAPH_DRIVER)


def _add_lora_slots(runner: Runner, wanted: int, budget: int) -> int:
    """Returns what is left. LoRA is on by default, so it must not crowd out the KV cache."""
    slot_bytes = runner.adapters.num_bytes
    affordable = int((budget + slot_bytes) * _LORA_SHARE) // slot_bytes
    count = least_of_ranks(min(max(affordable, 1), wanted), runner.group, runner.device)
    if count < wanted and budget > 0 and runner.group.rank == 0:
        logger.warning(
            "warning: a batch holds at most %d adapters, and not max_loras=%d, to leave room for"
            " the KV cache. Lower max_lora_rank for more, or set enable_lora=False",
            count,
            wanted,
        )
    runner.adapters.reserve(count)
    release_memory()
    return budget - (count - 1) * slot_bytes
