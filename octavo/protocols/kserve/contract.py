"""The tensors' names, types and shapes. Shapes leave out the batch axis; -1 is any size."""

from typing import NamedTuple

MAX_BATCH_SIZE = 2048

FLOATS = ("FP16", "FP32", "BF16")
# As NumPy spells them. It has no bfloat16, so that is read as its bits.
DTYPES = {"BOOL": "?", "INT32": "<i4", "UINT64": "<u8", "FP16": "<f2", "FP32": "<f4", "BF16": "<u2"}


class Spec(NamedTuple):
    types: tuple[str, ...]
    shape: tuple[int, ...] = (1,)


def _each(names: str, dtype: str, shape: tuple[int, ...] = (1,)) -> dict[str, Spec]:
    """The same spec for each of the space-separated `names`."""
    return dict.fromkeys(names.split(), Spec((dtype,), shape))


REQUIRED = ("input_ids", "input_lengths", "request_output_len")

INPUTS = {
    **_each("input_ids draft_input_ids decoder_input_ids", "INT32", (-1,)),
    **_each(
        """input_lengths request_output_len end_id pad_id beam_width runtime_top_k min_length
        num_return_sequences prompt_vocab_size decoder_input_lengths""",
        "INT32",
    ),
    **_each(
        """runtime_top_p temperature repetition_penalty presence_penalty frequency_penalty
        len_penalty beam_search_diversity_rate""",
        "FP32",
    ),
    **_each(
        """streaming stop early_stopping exclude_input_in_output return_log_probs
        return_context_logits return_generation_logits return_kv_cache_reuse_stats""",
        "BOOL",
    ),
    **_each("random_seed lora_task_id", "UINT64"),
    **_each("stop_words_list bad_words_list", "INT32", (2, -1)),
    **_each("embedding_bias", "FP32", (-1,)),
    **_each("prompt_table_extra_ids", "UINT64", (-1,)),
    **_each("lora_config", "INT32", (-1, 3)),
    "lora_weights": Spec(FLOATS, (-1, -1)),
    "prompt_embedding_table": Spec(FLOATS, (-1, -1)),
}

# Later releases of TensorRT-LLM renamed these.
ALIASES = {
    "seed": "random_seed",
    "min_tokens": "min_length",
    "return_perf_metrics": "return_kv_cache_reuse_stats",
}

UNSUPPORTED = """draft_logits draft_acceptance_threshold runtime_top_p_min runtime_top_p_decay
    runtime_top_p_reset_ids""".split()

CACHE_STATS = ("kv_cache_alloc_new_blocks", "kv_cache_reused_blocks", "kv_cache_alloc_total_blocks")

OUTPUTS = {
    **_each("output_ids", "INT32", (-1, -1)),
    **_each("sequence_length", "INT32", (-1,)),
    **_each("cum_log_probs", "FP32", (-1,)),
    **_each("output_log_probs context_logits", "FP32", (-1, -1)),
    **_each("generation_logits", "FP32", (-1, -1, -1)),
    **_each("sequence_index batch_index", "INT32"),
    **dict.fromkeys(CACHE_STATS, Spec(("INT32",))),
}

# The input that turns an output on. Asking for the output by name does so too.
SWITCHES = {
    "cum_log_probs": "return_log_probs",
    "output_log_probs": "return_log_probs",
    "context_logits": "return_context_logits",
    "generation_logits": "return_generation_logits",
    **dict.fromkeys(CACHE_STATS, "return_kv_cache_reuse_stats"),
}

# The tensor to blame when the engine refuses one of its own parameters.
TENSOR_OF_PARAM = {
    "prompt": "input_ids",
    "max_tokens": "request_output_len",
    "min_tokens": "min_length",
    "stop_token_ids": "end_id",
    "n": "num_return_sequences",
    "top_k": "runtime_top_k",
    "top_p": "runtime_top_p",
    "length_penalty": "len_penalty",
    "logit_bias": "embedding_bias",
    "bad_words": "bad_words_list",
    "draft_token_ids": "draft_input_ids",
    "decoder_prompt_token_ids": "decoder_input_ids",
    "return_logits": "return_generation_logits",
    "return_prompt_logits": "return_context_logits",
    "lora_request": "lora_task_id",
}
