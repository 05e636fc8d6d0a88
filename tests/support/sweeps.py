"""The long tests that only `scripts/test --all` runs, so that CI stays within 15 minutes.

Most repeat, for a further model or GPU, what a test that always runs has checked.
"""

import re

_SWEEPS = [
    r"test_every_kernel_compiles_well\[80\]",
    r"test_tokens_logprobs_and_lora\[(?!(mistral|opt|gpt-oss|gemma4-moe|qwen3\.5)-triton).*-triton\]",
    r"test_whole_engine_on_triton\[(gpt2|flan-t5)\]",
    r"test_streams_survive\[frozen rank\]",
    r"test_hybrids_from_the_cache_in_small_steps_and_preempted\[(gemma4|qwen3-next|qwen3\.5-moe)\]",
    r"test_float32_matches_transformers\[(openai-community/gpt2|google/flan-t5-small)\]",
    r"test_every_family_from_a_16_bit_checkpoint_to_a_trainers_float32\[(?!.*(llama|t5|3\.5|oss)).*",
    r"test_the_command_compares_all_baselines",
    r"test_octavo_eval",
    r"test_the_weights_outlive_their_coordinator",
]


def is_sweep(name):
    return any(re.fullmatch(pattern, name) for pattern in _SWEEPS)
