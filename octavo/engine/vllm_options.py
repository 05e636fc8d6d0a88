"""vLLM's engine options that Octavo lacks, and the values at which they change no result."""

import logging
from collections.abc import Mapping
from functools import cache
from typing import Any

from octavo.engine.errors import ConfigError

logger = logging.getLogger("octavo")

# These choose how vLLM schedules, logs or places memory, so any value is accepted.
_SWITCHES = """aggregate_engine_logging async_scheduling disable_async_output_proc
    disable_cascade_attn disable_custom_all_reduce disable_hybrid_kv_cache_manager
    disable_log_requests disable_log_stats disable_mm_preprocessor_cache enable_auto_tool_choice
    enable_chunked_prefill enable_log_requests enable_sleep_mode fully_sharded_loras
    ray_workers_use_nsight use_tqdm_on_load use_v2_block_manager""".split()
_TUNING = """compilation_config cpu_offload_gb cudagraph_capture_sizes
    long_prefill_token_threshold lora_extra_vocab_size max_context_len_to_capture max_cpu_loras
    max_cudagraph_capture_size max_long_partial_prefills max_num_partial_prefills
    max_parallel_loading_workers max_seq_len_to_capture num_scheduler_steps preemption_mode
    prefix_caching_hash_algo safetensors_load_strategy swap_space tokenizer_pool_size""".split()
# These change no result either, but whoever sets one expects something of it.
_SET_ELSEWHERE = {"download_dir": "HF_HUB_CACHE", "hf_token": "HF_TOKEN"}
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "attention_backend": (),
    "code_revision": (),
    "config_format": ("auto", "hf"),
    "data_parallel_size": (1,),
    "disable_sliding_window": (False,),
    "distributed_executor_backend": ("mp", "ray", "uni"),
    "enable_prompt_embeds": (False,),
    "hf_overrides": ({},),
    "kv_cache_memory_bytes": (),
    "kv_offloading_backend": ("native",),
    "limit_mm_per_prompt": ({},),
    "logits_processors": ([],),
    "logprobs_mode": ("raw_logprobs",),
    "lora_dtype": ("auto",),
    "mm_processor_kwargs": ({},),
    "model_impl": ("auto", "vllm"),
    "num_gpu_blocks_override": (),
    "override_generation_config": ({},),
    "pipeline_parallel_size": (1,),
    "rope_scaling": ({},),
    "rope_theta": (),
    "scheduling_policy": ("fcfs", "priority"),
    "task": ("auto", "generate"),
    "tokenizer_mode": ("auto", "hf"),
    "tokenizer_revision": (),
}
_COUNTERPARTS = {
    "data_parallel_size": "replicas of `octavo serve` or `octavo batch`",
    "kv_cache_memory_bytes": "num_kv_blocks",
    "logprobs_mode": "logprobs_mode of SamplingParams, or of a served model",
    "num_gpu_blocks_override": "num_kv_blocks",
    "task": "runner and convert",
}

NAMES = (*_SWITCHES, *_TUNING, *_SET_ELSEWHERE, *_NEUTRAL_VALUES)


def is_switch(name: str) -> bool:
    return name in _SWITCHES or any(value is False for value in _NEUTRAL_VALUES.get(name, ()))


def without_vllm_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The other options. Raises if one of vLLM's has a value that would change results."""
    for name in NAMES:
        is_the_models = name == "tokenizer_revision" and not options.get("tokenizer")
        if not (is_the_models and options.get(name) == options.get("revision")):
            check(name, options.get(name))
    return {name: value for name, value in options.items() if name not in NAMES}


def check(name: str, value: Any) -> None:
    """None is always vLLM's default. A flag's value is text."""
    if value is None:
        return
    if name in _SET_ELSEWHERE:
        _warn_once(name)
    neutral = _NEUTRAL_VALUES.get(name)
    if neutral is None or value in neutral or value in map(str, neutral):
        return
    accepted = f"; only {' or '.join(map(repr, neutral))} is" if neutral else ""
    advice = f". See {_COUNTERPARTS[name]}" if name in _COUNTERPARTS else ""
    raise ConfigError(f"option {name!r} is not supported with {value!r:.100}{accepted}{advice}")


@cache
def _warn_once(name: str) -> None:
    logger.warning("warning: %s has no effect; set %s instead", name, _SET_ELSEWHERE[name])
