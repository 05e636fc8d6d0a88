"""Request bodies. pydantic checks their types; `SamplingParams` checks their values."""

import difflib
import logging
from dataclasses import fields
from functools import lru_cache
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictInt

from octavo.engine.errors import InvalidRequestError
from octavo.engine.sampling_params import LogprobsMode, SamplingParams
from octavo.replicas.prompts import RequestBuilder

logger = logging.getLogger("ray.serve")

MAX_PROMPTS = 2048

OneOrManyTexts = str | list[StrictInt] | list[str] | list[list[StrictInt]]

_SAMPLING_FIELDS = {field.name for field in fields(SamplingParams)}

# Fields of OpenAI or vLLM that would change the reply, with the values at which they do nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
    "spaces_between_special_tokens": (True,),
    "tool_choice": ("none", "auto"),
    **dict.fromkeys(
        """add_special_tokens allowed_token_ids audio chat_template documents
        function_call functions guided_choice guided_grammar guided_json guided_regex
        logits_processors lora_request priority prompt_embeds
        reasoning_effort return_logits return_prompt_logits store structural_tag structured_outputs
        suffix tools verbosity web_search_options""".split(),
        (False, "", []),
    ),
}
_WITHOUT_EFFECT = {
    "metadata",
    "parallel_tool_calls",
    "prompt_cache_key",
    "safety_identifier",
    "service_tier",
    "user",
}


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class Prediction(BaseModel):
    type: Literal["content"] = "content"
    content: str | list[TextPart]


class GenerationBody(BaseModel):
    """What completions and chat have in common. Null means the default."""

    model_config = ConfigDict(extra="allow")

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    cache_salt: str | None = None
    prediction: Prediction | None = None
    draft_token_ids: list[StrictInt] | None = None
    use_beam_search: bool | None = None

    n: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    bad_words: list[str] | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[StrictInt] | None = None
    ignore_eos: bool | None = None
    prompt_logprobs: int | None = None
    logprobs_mode: LogprobsMode | None = None
    detokenize: bool | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    truncate_prompt_tokens: int | None = None
    beam_width: int | None = None
    length_penalty: float | None = None
    early_stopping: bool | Literal["never"] | None = None

    def check_extra_fields(self) -> None:
        """Refuse unsupported and misspelled fields. Others pass: harnesses send their own."""
        for name, value in (self.model_extra or {}).items():
            if value is None or name in _WITHOUT_EFFECT or value in _UNSUPPORTED.get(name, ()):
                continue
            if name in _UNSUPPORTED:
                raise InvalidRequestError(name, "is not supported")
            if name in CompletionBody.model_fields | ChatBody.model_fields:
                if value is False:
                    continue
                raise InvalidRequestError(name, "is not supported on this route")
            if nearest := difflib.get_close_matches(
                name[:64], type(self).model_fields, 1, cutoff=0.85
            ):
                raise InvalidRequestError(name, f"is not a field; did you mean {nearest[0]!r}?")
            _warn_once(name[:64])

    def own_prompt_fields(self, builder: RequestBuilder) -> dict[str, Any]:
        """What each of this body's prompts carries besides its tokens."""
        draft = self.draft_token_ids
        if self.prediction is not None:
            if draft is not None:
                raise InvalidRequestError("prediction", "and draft_token_ids exclude each other")
            content = self.prediction.content
            text = content if isinstance(content, str) else "".join(part.text for part in content)
            tokenizer = builder.require_tokenizer("prediction")
            draft = tokenizer.encode(text, add_special_tokens=False, param="prediction")
        return {"cache_salt": self.cache_salt, "draft_token_ids": draft}

    def _sampling_params(self, **overrides: Any) -> SamplingParams:
        given = {
            name: value for name in _SAMPLING_FIELDS if (value := vars(self).get(name)) is not None
        }
        if self.use_beam_search:  # as in vLLM, `n` is the width
            given.setdefault("beam_width", given.get("n", 1))
        return SamplingParams(**given | overrides)


class CompletionBody(GenerationBody):
    prompt: OneOrManyTexts
    add_special_tokens: bool | None = None
    echo: bool | None = None
    logprobs: int | None = None
    decoder_prompt_token_ids: list[StrictInt] | None = None
    prompt_embedding_table: list[list[float]] | None = None

    def prompts(self, builder: RequestBuilder) -> list[dict[str, Any]]:
        prompts = as_list("prompt", self.prompt)
        shared = self.own_prompt_fields(builder) | {
            "prompt_embedding_table": self.prompt_embedding_table,
            "add_special_tokens": self.add_special_tokens,
            "decoder_prompt_token_ids": self.decoder_prompt_token_ids,
        }
        return [
            {"prompt" if isinstance(p, str) else "prompt_token_ids": p, **shared} for p in prompts
        ]

    def sampling_params(self) -> SamplingParams:
        if self.echo and self.logprobs is not None and self.logprobs >= 0:
            return self._sampling_params(
                prompt_logprobs=max(self.logprobs, self.prompt_logprobs or 0)
            )
        return self._sampling_params()


class ChatMessage(BaseModel):
    model_config = ConfigDict(extra="allow")

    role: str
    content: str | list[dict[str, Any]] | None = None


class ChatBody(GenerationBody):
    messages: list[ChatMessage]
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = Field(default=None, ge=0)
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def sampling_params(self) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("top_logprobs", "needs logprobs to be true")
        return self._sampling_params(
            max_tokens=self.max_tokens
            if self.max_completion_tokens is None
            else self.max_completion_tokens,
            logprobs=(self.top_logprobs or 0) if self.logprobs else None,
        )

    def own_name(self, param: str) -> str:
        """The field of this body that a `SamplingParams` name stands for."""
        if param == "max_tokens" and self.max_completion_tokens is not None:
            return "max_completion_tokens"
        return {"logprobs": "top_logprobs", "prompt": "messages"}.get(param, param)


def as_list(param: str, texts: OneOrManyTexts) -> list[Any]:
    if isinstance(texts, str) or not texts or isinstance(texts[0], int):
        return [texts]
    if len(texts) > MAX_PROMPTS:
        raise InvalidRequestError(param, f"has {len(texts)} entries; the limit is {MAX_PROMPTS}")
    return texts


@lru_cache(maxsize=256)
def _warn_once(name: str) -> None:
    logger.warning("A request has the unknown field %r, which has no effect.", name)
