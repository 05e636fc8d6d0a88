"""`/generate`: token ids in; token ids, logprobs and logits out."""

import numpy as np
from fastapi import Request

from octavo.calls.call import Update
from octavo.calls.logprobs import score_columns
from octavo.calls.prompts import RequestBuilder
from octavo.calls.sizes import ID_BYTES, check_call_size, prompt_output_bytes
from octavo.engine.adapters import Adapter
from octavo.engine.errors import InvalidRequestError
from octavo.engine.request import Delta
from octavo.engine.scores import TokenScores
from octavo.engine.versions import StreamVersions, VersionHistory
from octavo.protocols.http.formats import JSON, MSGPACK, Format, Json, Tensor
from octavo.protocols.openai.extra_fields import check_extra_fields
from octavo.protocols.openai.schemas import GenerateBody
from octavo.protocols.openai.versions import version_fields

MAX_JSON_LOGITS = 2**23  # each takes some 20 bytes as text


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
        check_extra_fields(body)
        given = body.prompt_token_ids if body.prompt is None else body.prompt
        has_both = body.prompt is not None and body.prompt_token_ids is not None
        if given is None or has_both:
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
        self._versions = StreamVersions()
        self._histories = [VersionHistory() for _ in range(params.n)]
        self.has_unsent_prompt_output = True
        self.prompt_output = prompt_output_bytes(self.requests, builder.limits.vocab_size)
        self.prompt_output["prompt_token_ids"] = ID_BYTES * len(request.input_token_ids)
        param, count = builder.limits.count_logits(request)
        if as_json and count > MAX_JSON_LOGITS:
            raise InvalidRequestError(
                param,
                f"could return {count:,} logits, but JSON takes {MAX_JSON_LOGITS:,}; use msgpack",
            )

    def whole(self, update: Update) -> Json:
        deltas = [delta for _, delta in update.deltas]
        deltas.sort(key=lambda delta: delta.index)
        content: Json = self._envelope | {"outputs": list(map(self._output, deltas))}
        content["weight_version"] = self._versions.label(deltas)
        if self.has_unsent_prompt_output and deltas[0].index == 0:
            self.has_unsent_prompt_output = False
            content |= self._about_prompt(deltas[0])
        return content

    def chunks(self, update: Update) -> list[Json]:
        return [self.whole(update)]

    def closing_chunks(self) -> list[Json]:
        return []

    def _output(self, delta: Delta) -> Json:
        params = self.requests[0].params
        output: Json = {"index": delta.index, "token_ids": delta.token_ids, "text": delta.text}
        if params.logprobs is not None:
            output |= score_columns(delta.scores or TokenScores.zeros(0, params.logprobs))
        if params.return_logits:
            output["logits"] = None if delta.logits is None else Tensor(delta.logits)
        output |= version_fields(self._histories[delta.index], delta)
        return output | {"finish_reason": delta.finish_reason, "stop_reason": delta.stop_reason}

    def _about_prompt(self, delta: Delta) -> Json:
        fields: Json = {
            "prompt_token_ids": self.requests[0].input_token_ids,
            "num_cached_tokens": delta.num_cached_tokens,
        }
        scores = delta.prompt_scores
        if scores is not None:
            virtual_positions = np.flatnonzero(scores.token_ids[:, 0] < 0).tolist()
            for name, column in score_columns(scores).items():
                rows = list(column)
                for position in [0, *virtual_positions]:  # these have no logprob
                    rows[position] = None
                fields[f"prompt_{name}"] = rows
        if delta.prompt_logits is not None:
            fields["prompt_logits"] = Tensor(delta.prompt_logits)
        return fields


def reply_format(request: Request) -> Format:
    """The one that `Accept` names, or else that of the body."""
    accepted = request.headers.get("accept", "")
    if "msgpack" in accepted:
        return MSGPACK
    if "json" in accepted or "event-stream" in accepted:
        return JSON
    is_msgpack = any("msgpack" in kind for kind in request.headers.getlist("content-type"))
    return MSGPACK if is_msgpack else JSON
