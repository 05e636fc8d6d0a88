"""Fields that a body does not declare: refused by name, or let through."""

import difflib
import logging
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any

from octavo.engine.errors import InvalidRequestError

logger = logging.getLogger("ray.serve")

# Fields of OpenAI or vLLM that would change the reply, with the values at which they do nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "include_reasoning": (True,),
    "mm_payload": ("tensors",),
    "modalities": (["text"],),
    "return_mm_kwargs": (True,),
    "spaces_between_special_tokens": (True,),
    "stream_interval": (1,),
    "thinking_token_budget": (-1,),
    "truncation_side": ("left",),
    **dict.fromkeys(
        """allowed_token_ids audio documents ec_transfer_params function_call functions
        guided_decoding_backend guided_whitespace_pattern kv_transfer_params logits_processors
        logprob_token_ids lora_request media_io_kwargs mm_processor_kwargs moderation priority
        prompt_embeds reasoning_effort repetition_detection return_logits return_prompt_logits
        return_prompt_text return_token_offsets return_weight_versions routed_experts_prompt_start
        sampling_params store structural_tag suffix verbosity vllm_xargs watermarking
        web_search_options""".split(),
        (False, "", [], {}),
    ),
}
_OF_SOME_ROUTES = """add_generation_prompt add_special_tokens chat_template chat_template_kwargs
    continue_final_message decoder_prompt_token_ids echo max_completion_tokens messages
    parallel_tool_calls prompt prompt_embedding_table prompt_token_ids tool_choice tools
    top_logprobs""".split()
# Labels, and hints about where and how to cache. No server lets them change the reply.
_WITHOUT_EFFECT = """metadata prompt_cache_key prompt_cache_options prompt_cache_retention
    safety_identifier service_tier session_id user""".split()


def check_extra_fields(extra: Mapping[str, Any], own: Collection[str]) -> None:
    """Refuse unsupported and misspelled fields. Others pass: harnesses send their own."""
    for name, value in extra.items():
        if value is None or name in _WITHOUT_EFFECT or value in _UNSUPPORTED.get(name, ()):
            continue
        if name in _UNSUPPORTED:
            raise InvalidRequestError(name, "is not supported")
        if name in _OF_SOME_ROUTES:
            if value is False:
                continue
            raise InvalidRequestError(name, "is not supported on this route")
        if nearest := difflib.get_close_matches(name[:64], own, 1, cutoff=0.85):
            raise InvalidRequestError(name, f"is not a field; did you mean {nearest[0]!r}?")
        _warn_once(name[:64])


@lru_cache(maxsize=256)
def _warn_once(name: str) -> None:
    logger.warning("A request has the unknown field %r, which has no effect.", name)
