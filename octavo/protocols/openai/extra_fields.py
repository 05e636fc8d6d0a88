"""Fields that a route does not implement: refused by name, or ignored."""

import difflib
import logging
from collections.abc import Collection
from functools import lru_cache
from typing import Any

from octavo.engine.errors import InvalidRequestError
from octavo.protocols.openai.chat_schemas import ChatBody
from octavo.protocols.openai.schemas import CompletionBody, GenerateBody, GenerationBody

logger = logging.getLogger("ray.serve")

# Fields of OpenAI or vLLM that would change the reply, with the values at which they do nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "include_reasoning": (True,),
    "mm_payload": ("tensors",),
    "modalities": (["text"],),
    "return_mm_kwargs": (True,),
    "spaces_between_special_tokens": (True,),
    "stream_interval": (1,),
    "truncation_side": ("left",),
    **dict.fromkeys(
        """allowed_token_ids audio documents ec_transfer_params function_call functions
        guided_decoding_backend guided_whitespace_pattern kv_transfer_params logits_processors
        logprob_token_ids lora_request media_io_kwargs mm_processor_kwargs moderation
        prompt_embeds repetition_detection return_logits return_prompt_logits
        return_prompt_text return_token_offsets routed_experts_prompt_start
        sampling_params store structural_tag suffix verbosity vllm_xargs watermarking
        web_search_options""".split(),
        (False, "", [], {}),
    ),
}
# Labels, and hints about where and how to cache. No server lets them change the reply.
_WITHOUT_EFFECT = """metadata prompt_cache_options prompt_cache_retention safety_identifier
    service_tier""".split()
_FIELDS_OF_ANY_ROUTE = {
    *ChatBody.model_fields,
    *CompletionBody.model_fields,
    *GenerateBody.model_fields,
}
_MAX_NAME_LENGTH = 64  # of a name that is logged, or compared with the known ones


def check_extra_fields(body: GenerationBody) -> None:
    """Refuse unsupported and misspelled fields. Others pass: harnesses send their own."""
    for name, value in (body.model_extra or {}).items():
        _check_field(name, value, type(body).model_fields)
    if body.best_of not in (None, body.n or 1):
        raise InvalidRequestError("best_of", "is not supported unless it equals n")


def _check_field(name: str, value: Any, declared: Collection[str]) -> None:
    if value is None or name in _WITHOUT_EFFECT:
        return
    if name in _UNSUPPORTED:
        if value not in _UNSUPPORTED[name]:
            raise InvalidRequestError(name, "is not supported")
    elif name in _FIELDS_OF_ANY_ROUTE:
        if value is not False:
            raise InvalidRequestError(name, "is not supported on this route")
    else:
        short_name = name[:_MAX_NAME_LENGTH]
        similar = difflib.get_close_matches(short_name, declared, n=1, cutoff=0.85)
        if similar:
            raise InvalidRequestError(name, f"is not a field; did you mean {similar[0]!r}?")
        _warn_once(short_name)


@lru_cache(maxsize=256)
def _warn_once(name: str) -> None:
    logger.warning("A request has the unknown field %r, which has no effect.", name)
