"""`/generate`: token ids in; token ids, logprobs and logits out."""

import numpy as np
from fastapi import Request
from pydantic import ConfigDict, StrictInt

from octavo.calls.generation import Update
from octavo.calls.prompts import RequestBuilder
from octavo.calls.sizes import ID_BYTES, check_call_size, prompt_output_bytes
from octavo.engine.adapters import Adapter
from octavo.engine.errors import InvalidRequestError
from octavo.engine.request import Delta
from octavo.engine.scores import TokenScores
from octavo.protocols.http.fields import Many, example
from octavo.protocols.http.formats import JSON, MSGPACK, Format, Tensor
from octavo.protocols.openai.choices import Json
from octavo.protocols.openai.schemas import PromptBody

MAX_JSON_LOGITS = 2**23  # each takes some 20 bytes as text

_EXAMPLE = example(prompt_token_ids=[100, 200], max_tokens=4, logprobs=0)


class GenerateBody(PromptBody):
    model_config = ConfigDict(json_schema_extra=_EXAMPLE)

    prompt_token_ids: Many[StrictInt] | None = None
    prompt: str | Many[StrictInt] | None = None
    return_logits: bool | None = None
    return_prompt_logits: bool | None = None


class GenerateReply:
    """A chunk has the shape of the whole, with what its samples have gained."""

    def __init__(
        self,
        body: GenerateBody,
        builder: RequestBuilder,
        *,
        model: str,
        key: str,
        adapter: Adapter | None,
        as_json: bool,
    ) -> None:
        body.check_extra_fields()
        given = body.prompt_token_ids if body.prompt is None else body.prompt
        if given is None or None not in (body.prompt, body.prompt_token_ids):
            raise InvalidRequestError("prompt_token_ids", "or prompt must be given, and not both")
        params = body.sampling_params({"detokenize": False})
        self.streams = bool(body.stream)
        request_id = f"gen-{body.request_id or key}"
        self._envelope = {"id": request_id, "model": model}
        try:
            prompt = body.own_prompt_fields(builder) | body.as_prompt(given)
            request = builder.build(request_id, prompt, params, adapter)
            check_call_size(request, 1)
        except InvalidRequestError as error:
            if error.param == "prompt" and body.prompt is None:
                error.param = "prompt_token_ids"
            raise
        self.requests = [request]
        self.owes_prompts = True
        self.prompt_output = prompt_output_bytes(self.requests, builder.limits.vocab_size)
        self.prompt_output["prompt_token_ids"] = ID_BYTES * len(request.input_token_ids)
        param, count = builder.limits.count_logits(request)
        if as_json and count > MAX_JSON_LOGITS:
            raise InvalidRequestError(
                param,
                f"could return {count:,} logits, but JSON takes {MAX_JSON_LOGITS:,}; use msgpack",
            )

    def whole(self, update: Update) -> Json:
        deltas = sorted((delta for _, delta in update), key=lambda delta: delta.index)
        content: Json = self._envelope | {"outputs": list(map(self._output, deltas))}
        if self.owes_prompts and deltas[0].index == 0:
            self.owes_prompts = False
            content |= self._about_prompt(deltas[0])
        return content

    def chunks(self, update: Update) -> list[Json]:
        return [self.whole(update)]

    def closing_chunks(self) -> list[Json]:
        return []

    def _output(self, delta: Delta) -> Json:
        params = self.requests[0].params
        output = {"index": delta.index, "token_ids": delta.token_ids, "text": delta.text}
        if params.logprobs is not None:
            output |= _columns("", delta.scores or TokenScores.zeros(0, params.logprobs))
        if params.return_logits:
            output["logits"] = None if delta.logits is None else Tensor(delta.logits)
        return output | {"finish_reason": delta.finish_reason, "stop_reason": delta.stop_reason}

    def _about_prompt(self, delta: Delta) -> Json:
        facts: Json = {
            "prompt_token_ids": self.requests[0].input_token_ids,
            "num_cached_tokens": delta.num_cached_tokens,
        }
        if (scores := delta.prompt_scores) is not None:
            unscored = {0, *np.flatnonzero(scores.token_ids[:, 0] < 0).tolist()}  # first, virtual
            for name, column in _columns("prompt_", scores).items():
                facts[name] = [None if i in unscored else value for i, value in enumerate(column)]
        if delta.prompt_logits is not None:
            facts["prompt_logits"] = Tensor(delta.prompt_logits)
        return facts


def _columns(prefix: str, scores: TokenScores) -> Json:
    logprobs = scores.logprobs.clip(min=-9999)
    columns = {"logprobs": logprobs[:, 0], "ranks": scores.ranks}
    if logprobs.shape[1] > 1:
        columns |= {"top_token_ids": scores.token_ids[:, 1:], "top_logprobs": logprobs[:, 1:]}
    return {prefix + name: column for name, column in columns.items()}


def reply_format(request: Request) -> Format:
    """The one that `Accept` names, or else that of the body."""
    accepted = request.headers.get("accept", "")
    if "msgpack" in accepted or "json" in accepted or "event-stream" in accepted:
        return MSGPACK if "msgpack" in accepted else JSON
    is_msgpack = any("msgpack" in kind for kind in request.headers.getlist("content-type"))
    return MSGPACK if is_msgpack else JSON
