"""Request bodies. pydantic checks their types; `SamplingParams` checks their values."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictInt

from octavo.calls.prompts import RequestBuilder
from octavo.engine.errors import ContextLengthError, InvalidRequestError
from octavo.engine.limits import Limits
from octavo.engine.request import Request
from octavo.engine.sampling_params import ONLY_FOR_SAMPLING, LogprobsMode, SamplingParams
from octavo.protocols.http.fields import Integer, Many, Number, Row, example
from octavo.protocols.http.origin import CallBody

MAX_PROMPTS = 2048
REQUEST_ID = r"^[ -~]{0,256}$"  # it is logged

OneOrManyTexts = str | Many[StrictInt] | Many[str] | Many[Row[StrictInt]]

_SAMPLING_FIELDS = {field.name for field in fields(SamplingParams)}
_GUIDED = ("guided_json", "guided_regex", "guided_choice", "guided_grammar")  # vLLM's older names


class JsonSchema(BaseModel):
    name: str | None = None
    description: str | None = None
    schema_: dict[str, Any] = Field(alias="schema")
    strict: bool | None = None  # it always is


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def structure(self) -> dict[str, Any]:
        """As `SamplingParams.structured_outputs`."""
        if self.type == "json_object":
            return {"json_object": True}
        if self.json_schema is None:
            raise InvalidRequestError("response_format", "has no json_schema")
        return {"json": self.json_schema.schema_}


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class Prediction(BaseModel):
    type: Literal["content"] = "content"
    content: str | Many[TextPart]

    def text(self) -> str:
        if isinstance(self.content, str):
            return self.content
        return "".join(part.text for part in self.content)


class GenerationBody(CallBody):
    """What the routes that generate have in common. Null means the default."""

    model_config = ConfigDict(extra="allow")

    stream: bool | None = None
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    return_weight_versions: bool | None = None  # vLLM's; they always are
    request_id: str | None = Field(default=None, pattern=REQUEST_ID)
    cache_salt: str | None = None
    prediction: Prediction | None = None
    draft_token_ids: Many[StrictInt] | None = None
    use_beam_search: bool | None = None
    best_of: Integer | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: dict[str, Any] | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: Many[str] | None = None
    guided_grammar: str | None = None

    n: Integer | None = None
    temperature: Number | None = None
    top_p: Number | None = None
    top_k: Integer | None = None
    min_p: Number | None = None
    seed: Integer | None = None
    presence_penalty: Number | None = None
    frequency_penalty: Number | None = None
    repetition_penalty: Number | None = None
    logit_bias: Annotated[dict[int, Number], Field(fail_fast=True)] | None = None
    bad_words: Many[str] | None = None
    max_tokens: Integer | None = None
    min_tokens: Integer | None = None
    stop: str | Many[str] | None = None
    stop_token_ids: Many[StrictInt] | None = None
    ignore_eos: bool | None = None
    prompt_logprobs: Integer | None = None
    logprobs_mode: LogprobsMode | None = None
    detokenize: bool | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    truncate_prompt_tokens: Integer | None = None
    beam_width: Integer | None = None
    length_penalty: Number | None = None
    early_stopping: bool | Literal["never"] | None = None
    thinking_token_budget: Integer | None = None

    @property
    def needs_sandbox(self) -> bool:
        return bool(self._structures())

    def default_logprobs_mode(self, mode: LogprobsMode) -> None:
        if self.logprobs_mode is None and not (self.beam_width or self.use_beam_search):
            self.logprobs_mode = mode

    def own_prompt_fields(self, builder: RequestBuilder) -> dict[str, Any]:
        """What each of this body's prompts carries besides its tokens."""
        draft = self.draft_token_ids
        if self.prediction is not None:
            if draft is not None:
                raise InvalidRequestError("prediction", "and draft_token_ids exclude each other")
            draft = builder.encode("prediction", self.prediction.text(), add_special_tokens=False)
        return {"cache_salt": self.cache_salt, "draft_token_ids": draft}

    def sampling_params(self, defaults: Mapping[str, Any]) -> SamplingParams:
        settings = self._settings()
        if settings.get("beam_width"):  # a checkpoint's defaults must not get the search refused
            defaults = {
                name: value for name, value in defaults.items() if name not in ONLY_FOR_SAMPLING
            }
        return SamplingParams(**{**defaults, **settings})

    def check_max_tokens(self, request: Request, limits: Limits) -> None:
        """The engine would stop at the end of the context, but OpenAI's clients expect an error."""
        fields = vars(self)
        if not fields.get("max_tokens") and not fields.get("max_completion_tokens"):
            return  # a default may be cut short
        wanted = request.params.max_tokens or 0
        room = limits.max_new_tokens(request)
        if wanted > room:
            problem = f"is {wanted}, but the prompt leaves room for {room}"
            raise ContextLengthError.of("max_tokens", problem, limits.max_model_len)

    def own_name(self, param: str) -> str:
        """The field of this body to blame when the engine refuses its parameter `param`."""
        if param == "structured_outputs":
            return next(iter(self._structures()), param)
        if param == "draft_token_ids" and self.prediction:
            return "prediction"
        return param

    def _settings(self) -> dict[str, Any]:
        """The arguments of `SamplingParams` that this body sets."""
        settings = {
            name: value
            for name, value in vars(self).items()
            if value is not None and name in _SAMPLING_FIELDS
        }
        if self.use_beam_search:  # as in vLLM, `n` is the width
            settings.setdefault("beam_width", settings.get("n", 1))
        settings["structured_outputs"] = self._only_structure()
        return settings

    def _only_structure(self) -> dict[str, Any] | None:
        structures = self._structures()
        names = list(structures)
        if not names:
            return None
        if len(names) > 1:
            raise InvalidRequestError(names[1], f"and {names[0]} exclude each other")
        structure = structures[names[0]]
        return structure.structure() if isinstance(structure, ResponseFormat) else structure

    def _structures(self) -> dict[str, dict[str, Any] | ResponseFormat]:
        """Each field that asks for structured output, with what it asks for."""
        structures: dict[str, dict[str, Any] | ResponseFormat] = {}
        for name in _GUIDED:
            source = getattr(self, name)
            if source is not None:
                structures[name] = {name.removeprefix("guided_"): source}
        if self.structured_outputs is not None:
            structures["structured_outputs"] = self.structured_outputs
        if self.response_format is not None and self.response_format.type != "text":
            structures["response_format"] = self.response_format
        return structures


def _as_count(logprobs: Any) -> Any:
    """Some clients send a completion the boolean `logprobs` of a chat."""
    if isinstance(logprobs, bool):
        return 1 if logprobs else None
    return logprobs


class PromptBody(GenerationBody):
    """For prompts that come as they are, without a chat template."""

    add_special_tokens: bool | None = None
    logprobs: Annotated[int | None, BeforeValidator(_as_count)] = None
    decoder_prompt_token_ids: Many[StrictInt] | None = None
    prompt_embedding_table: Many[Row[float]] | None = None

    def own_prompt_fields(self, builder: RequestBuilder) -> dict[str, Any]:
        return super().own_prompt_fields(builder) | {
            "prompt_embedding_table": self.prompt_embedding_table,
            "decoder_prompt_token_ids": self.decoder_prompt_token_ids,
        }

    def as_prompt(self, text: str | list[int]) -> dict[str, Any]:
        key = "prompt" if isinstance(text, str) else "prompt_token_ids"
        return {key: text, "add_special_tokens": self.add_special_tokens}


class CompletionBody(PromptBody):
    model_config = ConfigDict(json_schema_extra=example(prompt="Once upon a", max_tokens=16))

    prompt: OneOrManyTexts
    echo: bool | None = None

    @property
    def num_prompts(self) -> int:
        return len(as_list("prompt", self.prompt))

    def _settings(self) -> dict[str, Any]:
        # OpenAI's default, whatever the checkpoint says.
        settings = {"max_tokens": 16} | super()._settings()
        if self.echo and self.logprobs is not None and self.logprobs >= 0:
            settings["prompt_logprobs"] = max(self.logprobs, self.prompt_logprobs or 0)
        return settings


class GenerateBody(PromptBody):
    model_config = ConfigDict(
        json_schema_extra=example(prompt_token_ids=[100, 200], max_tokens=4, logprobs=0)
    )

    prompt_token_ids: Many[StrictInt] | None = None
    prompt: str | Many[StrictInt] | None = None
    return_logits: bool | None = None
    return_prompt_logits: bool | None = None


def as_list(param: str, texts: OneOrManyTexts) -> list[Any]:
    """One entry per prompt, each a string or a list of token ids."""
    if isinstance(texts, str) or not texts or isinstance(texts[0], int):
        return [texts]
    if len(texts) > MAX_PROMPTS:
        raise InvalidRequestError(param, f"has {len(texts)} entries; the limit is {MAX_PROMPTS}")
    return texts
