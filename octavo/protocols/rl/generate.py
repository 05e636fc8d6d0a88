"""`/inference/v1/generate`: vLLM's route for token ids in, and token ids out."""

from pydantic import ConfigDict, Field, StrictInt

from octavo.calls.call import Update
from octavo.calls.logprobs import Logprobs, Position, position_as_json
from octavo.calls.prompts import RequestBuilder
from octavo.calls.sizes import check_call_size, prompt_output_bytes
from octavo.calls.streamed_logprobs import StreamedLogprobs
from octavo.engine.adapters import Adapter
from octavo.engine.errors import InvalidRequestError
from octavo.engine.request import Delta
from octavo.engine.sampling_params import LogprobsMode
from octavo.engine.versions import StreamVersions, VersionHistory
from octavo.protocols.http.fields import Many, example
from octavo.protocols.http.formats import Json, JsonArray
from octavo.protocols.http.origin import CallBody
from octavo.protocols.openai.extra_fields import check_extra_fields
from octavo.protocols.openai.replies import usage_json
from octavo.protocols.openai.schemas import REQUEST_ID, PromptBody
from octavo.protocols.openai.versions import version_fields

_ONLY_AT_TOP_LEVEL = ("model", "request_id", "cache_salt", "priority", "stream", "stream_options")


class Sampling(PromptBody):
    output_kind: int | None = None  # vLLM's; here `stream` alone decides what a reply holds


class TokensBody(CallBody):
    model_config = ConfigDict(
        extra="forbid",
        json_schema_extra=example(token_ids=[100, 200], sampling_params={"max_tokens": 4}),
    )

    token_ids: Many[StrictInt]
    sampling_params: Sampling = Field(default_factory=Sampling)
    request_id: str | None = Field(default=None, pattern=REQUEST_ID)
    cache_salt: str | None = None
    stream: bool | None = None
    features: None = None  # of images

    @property
    def needs_sandbox(self) -> bool:
        return self.sampling_params.needs_sandbox

    def default_logprobs_mode(self, mode: LogprobsMode) -> None:
        self.sampling_params.default_logprobs_mode(mode)


class TokensReply:
    """A chunk has the shape of the whole, with what its samples have gained."""

    def __init__(
        self,
        body: TokensBody,
        builder: RequestBuilder,
        *,
        model: str,
        key: str,
        adapter: Adapter | None,
    ) -> None:
        sampling = body.sampling_params
        check_extra_fields(sampling)
        for name in _ONLY_AT_TOP_LEVEL:
            if getattr(sampling, name):
                raise InvalidRequestError(name, "does not belong in sampling_params")
        params = sampling.sampling_params({"max_tokens": None, "detokenize": False})
        prompt = sampling.own_prompt_fields(builder) | sampling.as_prompt(body.token_ids)
        prompt["cache_salt"] = body.cache_salt
        self._envelope = {"request_id": body.request_id or key, "model": model}
        try:
            request = builder.build(f"tokens-{body.request_id or key}", prompt, params, adapter)
            check_call_size(request, 1)
        except InvalidRequestError as error:
            error.param = "token_ids" if error.param == "prompt" else sampling.own_name(error.param)
            raise
        self.requests = [request]
        self.streams = bool(body.stream)
        self.has_unsent_prompt_output = True
        self.prompt_output = prompt_output_bytes(self.requests, builder.limits.vocab_size)
        self._versions = StreamVersions()
        self._histories = [VersionHistory() for _ in range(params.n)]

    def whole(self, update: Update) -> Json:
        deltas = sorted((delta for _, delta in update.deltas), key=lambda delta: delta.index)
        content: Json = self._envelope | {
            "choices": map(self._choice, deltas),
            "weight_version": self._versions.label(deltas),
            "usage": usage_json(update.usage),
        }
        scores = deltas[0].prompt_scores
        if scores is not None:
            self.has_unsent_prompt_output = False
            logprobs = Logprobs(scores, self.requests[0].prompt_token_ids, 0, None)
            content["prompt_logprobs"] = JsonArray(map(position_as_json, logprobs))
        return content

    def chunks(self, update: Update) -> list[Json]:
        return [self.whole(update)]

    def closing_chunks(self) -> list[Json]:
        return []

    def _choice(self, delta: Delta) -> Json:
        params = self.requests[0].params
        choice: Json = {"index": delta.index, "token_ids": delta.token_ids, "logprobs": None}
        if params.detokenize:
            choice["text"] = delta.text
        if params.logprobs is not None:
            context = self.requests[0].prompt_token_ids[-1:]
            positions = StreamedLogprobs(context, None).push(delta)
            choice["logprobs"] = {"content": JsonArray(map(_position, positions))}
        choice |= version_fields(self._histories[delta.index], delta)
        return choice | {"finish_reason": delta.finish_reason, "stop_reason": delta.stop_reason}


def _position(position: Position) -> Json:
    """The sampled token, and in `top_logprobs` again before the best others."""
    entries = [
        {
            "token_id": token_id,
            "token": f"token_id:{token_id}",  # what clients of vLLM before 0.32 read
            "logprob": entry.finite,
            "rank": entry.rank,
        }
        for token_id, entry in position.items()
    ]
    return entries[0] | {"top_logprobs": entries}
