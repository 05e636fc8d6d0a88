"""Turns an order into requests, and their deltas into a result."""

import json
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from pydantic import ValidationError

from octavo.batch.config import StageConfig
from octavo.batch.results import Json, generation_result
from octavo.batch.settings import SETTINGS, from_json, sampling_params
from octavo.calls.generation import Update
from octavo.calls.outputs import OutputBuilder
from octavo.calls.prompts import RequestBuilder
from octavo.calls.scoring import ScoringPlanner
from octavo.engine.errors import InvalidRequestError
from octavo.engine.request import Request
from octavo.protocols.http.formats import JSON
from octavo.protocols.openai.chat_schemas import ChatBody
from octavo.protocols.openai.perplexity import PerplexityBody, PerplexityReply
from octavo.protocols.openai.replies import Reply
from octavo.protocols.openai.schemas import CompletionBody

_BODIES: dict[str, type[ChatBody | CompletionBody | PerplexityBody]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/perplexity": PerplexityBody,
}


class Call(NamedTuple):
    requests: list[Request]
    result: Callable[[Update], Json]


def plan_call(order: Json, builder: RequestBuilder, config: StageConfig) -> Call:
    plan = _openai if "body" in order else _scoring if config.task == "score" else _generation
    call = plan(order, builder, config)
    for index, request in enumerate(call.requests):
        if request.params.seed is None:
            request.seed = int(order["key"][:15], 16) + (index << 32)
    return call


def _generation(order: Json, builder: RequestBuilder, config: StageConfig) -> Call:
    if not isinstance(
        nested := from_json("sampling_params", order.get("sampling_params", {})), dict
    ):
        raise InvalidRequestError(
            "sampling_params", f"must be an object, got {reprlib.repr(nested)}"
        )
    own = {name: value for name, value in nested.items() if value is not None}
    own |= {name: value for name, value in order.items() if name in SETTINGS}
    prompt = _prompt(order, builder, config.chat)
    if (decoder := order.get("decoder_prompt_token_ids")) is not None:
        prompt["decoder_prompt_token_ids"] = from_json("decoder_prompt_token_ids", decoder)
    request = builder.build(order["key"], prompt, sampling_params(config.sampling | own))

    def result(update: Update) -> Json:
        output = OutputBuilder(request, None, None)
        output.add(delta for _, delta in update)
        return generation_result(output.build())

    return Call([request], result)


def _scoring(order: Json, builder: RequestBuilder, config: StageConfig) -> Call:
    prompt, planner = _prompt(order, builder, config.chat), ScoringPlanner(builder, order["key"])
    text = prompt["prompt_token_ids" if "prompt_token_ids" in prompt else "prompt"]
    if "continuation" in order or builder.limits.decoder_start_token_id is not None:
        [job] = planner.pairs([(text, order.get("continuation", ""))])
    else:
        [job] = planner.texts([text], None)

    def result(update: Update) -> Json:
        scores = {job.requests[index].request_id: delta.prompt_scores for index, delta in update}
        perplexity = job.perplexity(scores).to_json()["perplexity"]
        score = job.loglikelihood(scores)._asdict() | {"perplexity": perplexity}
        return {"score": score, "error": None}

    return Call(job.requests, result)


def _prompt(order: Json, builder: RequestBuilder, chat: bool) -> Json:
    if "prompt_token_ids" in order:
        return {"prompt_token_ids": from_json("prompt_token_ids", order["prompt_token_ids"])}
    if "messages" in order:
        return builder.chat_prompt(from_json("messages", order["messages"]))
    prompt = order["prompt"]
    if isinstance(prompt, list):
        is_chat = any(isinstance(item, Mapping) for item in prompt)
        return builder.chat_prompt(prompt) if is_chat else {"prompt_token_ids": prompt}
    if not isinstance(prompt, str):
        raise InvalidRequestError("prompt", f"must be text, got {reprlib.repr(prompt)}")
    return (
        builder.chat_prompt([{"role": "user", "content": prompt}]) if chat else {"prompt": prompt}
    )


def _openai(order: Json, builder: RequestBuilder, config: StageConfig) -> Call:
    body, key = _body(order, config.sampling), order["key"]
    reply: Reply | PerplexityReply
    if isinstance(body, PerplexityBody):
        reply = PerplexityReply(body, builder, model=config.name, key=key)
    elif body.stream:
        raise InvalidRequestError("stream", "is not supported in a batch")
    else:
        reply = Reply(body, builder, model=config.name, key=key, created=0)

    def result(update: Update) -> Json:
        content = json.loads(JSON.whole(reply.whole(update)))
        # Like a time, the details would vary between runs.
        content["usage"] = {k: v for k, v in content["usage"].items() if not k.endswith("details")}
        return {"response": {"status_code": 200, "request_id": key, "body": content}, "error": None}

    return Call(reply.requests, result)


def _body(order: Json, defaults: Json) -> ChatBody | CompletionBody | PerplexityBody:
    kind = _BODIES.get(str(order["url"]))
    if kind is None:
        problem = f"must be one of {', '.join(_BODIES)}, got {reprlib.repr(order['url'])}"
        raise InvalidRequestError("url", problem)
    given: dict[str, Any] = {} if kind is PerplexityBody else dict(defaults)
    if (
        kind is ChatBody
        and given.get("logprobs") is not None
        and order["body"].get("logprobs") is None
    ):
        given |= {"logprobs": True, "top_logprobs": given["logprobs"]}
    given |= {name: value for name, value in order["body"].items() if value is not None}
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        raise InvalidRequestError(str(first["loc"][0]), f"is wrong: {first['msg']}") from None
