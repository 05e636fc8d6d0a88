"""`/generate`: token ids in; token ids, logprobs and logits out."""

from collections.abc import Awaitable, Callable
from typing import Any

import msgpack
import numpy as np
from fastapi import HTTPException, Request, Response
from fastapi.routing import APIRoute
from pydantic import ConfigDict, StrictInt

from octavo.cluster.generation import Update
from octavo.cluster.http.choices import Json
from octavo.cluster.http.fields import Many, example
from octavo.cluster.http.formats import JSON, MSGPACK, Format
from octavo.cluster.http.schemas import PromptBody
from octavo.engine.adapters import Adapter
from octavo.engine.errors import InvalidRequestError
from octavo.engine.request import Delta
from octavo.engine.scores import TokenScores
from octavo.replicas.prompts import RequestBuilder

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
        if (body.prompt is None) == (body.prompt_token_ids is None):
            raise InvalidRequestError("prompt_token_ids", "or prompt must be given, and not both")
        given = body.prompt_token_ids if body.prompt is None else body.prompt
        params = body.sampling_params({"detokenize": False})
        self.streams = bool(body.stream)
        self._envelope = {"id": f"gen-{key}", "model": model}
        try:
            request = builder.build(
                f"gen-{key}", body.as_prompts([given], builder)[0], params, adapter
            )
        except InvalidRequestError as error:
            if error.param == "prompt" and body.prompt is None:
                error.param = "prompt_token_ids"
            raise
        self.requests = [request]
        self._owes_prompt = True
        param, count = builder.limits.count_logits(request)
        if as_json and count > MAX_JSON_LOGITS:
            raise InvalidRequestError(
                param,
                f"could return {count:,} logits, but JSON takes {MAX_JSON_LOGITS:,}; use msgpack",
            )

    def whole(self, update: Update) -> Json:
        deltas = sorted((delta for _, delta in update), key=lambda delta: delta.index)
        content: Json = self._envelope | {"outputs": list(map(self._output, deltas))}
        if self._owes_prompt and deltas[0].index == 0:
            self._owes_prompt = False
            content |= self._about_prompt(deltas[0])
        return content

    def chunks(self, update: Update) -> list[Json]:
        return [self.whole(update)]

    def closing_chunks(self) -> list[Json]:
        return []

    def num_scored(self, update: Update) -> int:
        arrays = (
            a for _, d in update for a in (d.scores, d.prompt_scores, d.logits, d.prompt_logits)
        )
        return sum(a.size if isinstance(a, np.ndarray) else len(a or ()) for a in arrays)

    def _output(self, delta: Delta) -> Json:
        params = self.requests[0].params
        output = {"index": delta.index, "token_ids": delta.token_ids, "text": delta.text}
        if params.logprobs is not None:
            output |= _columns("", delta.scores or TokenScores.zeros(0, params.logprobs))
        if params.return_logits:
            output["logits"] = delta.logits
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
            facts["prompt_logits"] = delta.prompt_logits
        return facts


def _columns(prefix: str, scores: TokenScores) -> Json:
    logprobs = scores.logprobs.clip(min=-9999)
    columns = {"logprobs": logprobs[:, 0], "ranks": scores.ranks}
    if logprobs.shape[1] > 1:
        columns |= {"top_token_ids": scores.token_ids[:, 1:], "top_logprobs": logprobs[:, 1:]}
    return {prefix + name: column.tolist() for name, column in columns.items()}


def reply_format(request: Request) -> Format:
    """The one that `Accept` names, or else that of the body."""
    accepted = request.headers.get("accept", "")
    if "msgpack" in accepted or "json" in accepted or "event-stream" in accepted:
        return MSGPACK if "msgpack" in accepted else JSON
    return MSGPACK if isinstance(request, _MsgpackRequest) else JSON


class _MsgpackRequest(Request):
    async def json(self) -> Any:
        try:
            return msgpack.unpackb(await self.body(), strict_map_key=False)
        except (ValueError, TypeError) as error:
            raise HTTPException(400, f"the body is not valid msgpack: {error!r}") from None


class MsgpackRoute(APIRoute):
    """FastAPI validates only what it takes for JSON."""

    def get_route_handler(self) -> Callable[[Request], Any]:
        handle: Callable[[Request], Awaitable[Response]] = super().get_route_handler()

        async def handle_either(request: Request) -> Response:
            if "msgpack" in request.headers.get("content-type", ""):
                headers = [(b"content-type", b"application/json"), *request.scope["headers"]]
                request = _MsgpackRequest({**request.scope, "headers": headers}, request.receive)
            return await handle(request)

        return handle_either
