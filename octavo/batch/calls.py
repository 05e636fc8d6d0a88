"""Turns a row request into engine requests, and their output into the row's result."""

import json
import reprlib
from collections.abc import Callable
from typing import NamedTuple

from pydantic import ValidationError

from octavo.batch.config import POOLING_TASKS, StageConfig
from octavo.batch.results import Json, generation_result, pooling_result
from octavo.batch.row_requests import is_chat
from octavo.batch.settings import SETTINGS, chat_options, from_json, pooling_params, sampling_params
from octavo.calls.call import Update
from octavo.calls.likelihood import prompt_scores
from octavo.calls.origin import as_priority
from octavo.calls.outputs import request_output
from octavo.calls.pooling import PoolingPlanner
from octavo.calls.pooling_jobs import pooled_deltas
from octavo.calls.prompts import RequestBuilder
from octavo.calls.scoring import ScoringPlanner
from octavo.engine.errors import InvalidRequestError
from octavo.engine.request import Request
from octavo.protocols.http.formats import JSON
from octavo.protocols.openai.chat_schemas import ChatBody
from octavo.protocols.openai.perplexity import PerplexityBody, PerplexityReply
from octavo.protocols.openai.replies import Reply
from octavo.protocols.openai.schemas import CompletionBody
from octavo.protocols.pooling.bodies import BODY_OF_PATH, PoolingFields
from octavo.protocols.pooling.reply import PoolingReply

_Body = ChatBody | CompletionBody | PerplexityBody | PoolingFields

_BODY_OF_URL: dict[str, type[_Body]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/perplexity": PerplexityBody,
    **BODY_OF_PATH,
}


class RowPlan(NamedTuple):
    requests: list[Request]
    render: Callable[[Update], Json]  # takes their whole output


def plan_row(row: Json, builder: RequestBuilder, config: StageConfig) -> RowPlan:
    """`row` is a parsed row request."""
    if "body" in row:
        plan = _plan_openai(row, builder, config)
    elif config.task == "score":
        plan = _plan_scoring(row, builder, config)
    elif config.task in POOLING_TASKS:
        return _plan_pooling(row, builder, config)
    else:
        plan = _plan_generation(row, builder, config)
    # Seeded by the row's key, so that a result does not depend on when or where the row runs.
    for index, request in enumerate(plan.requests):
        if request.params.seed is None:
            request.seed = int(row["key"][:15], 16) + (index << 32)
    return plan


def _plan_generation(row: Json, builder: RequestBuilder, config: StageConfig) -> RowPlan:
    settings = config.sampling | _row_settings(row)
    prompt = _prompt(row, builder, config.chat)
    decoder_prompt = row.get("decoder_prompt_token_ids")
    if decoder_prompt is not None:
        prompt["decoder_prompt_token_ids"] = from_json("decoder_prompt_token_ids", decoder_prompt)
    request = builder.build(row["key"], prompt, sampling_params(settings))

    def render(update: Update) -> Json:
        return generation_result(request_output(request, [delta for _, delta in update.deltas]))

    return RowPlan([request], render)


def _row_settings(row: Json) -> Json:
    """A setting's own column wins over its entry in `sampling_params`."""
    nested = from_json("sampling_params", row.get("sampling_params", {}))
    if not isinstance(nested, dict):
        problem = f"must be an object, got {reprlib.repr(nested)}"
        raise InvalidRequestError("sampling_params", problem)
    columns = {name: value for name, value in row.items() if name in SETTINGS}
    return _without_nulls(nested) | columns


def _plan_scoring(row: Json, builder: RequestBuilder, config: StageConfig) -> RowPlan:
    prompt = _prompt(row, builder, config.chat)
    text = prompt["prompt_token_ids"] if "prompt_token_ids" in prompt else prompt["prompt"]
    planner = ScoringPlanner(builder, row["key"])
    if "continuation" in row or builder.limits.decoder_start_token_id is not None:
        [job] = planner.pairs([(text, row.get("continuation", ""))])
    else:
        [job] = planner.texts([text], None)

    def render(update: Update) -> Json:
        scores = prompt_scores(job.requests, update)
        score = job.loglikelihood(scores)._asdict()
        score["perplexity"] = job.perplexity(scores).to_json()["perplexity"]
        return {"score": score, "error": None}

    return RowPlan(job.requests, render)


def _plan_pooling(row: Json, builder: RequestBuilder, config: StageConfig) -> RowPlan:
    planner = PoolingPlanner(builder, row["key"])
    params = pooling_params(config.pooling | row)
    if config.task == "rerank":
        job = planner.pair({"prompt": row.get("prompt"), "document": row.get("document")}, params)
    else:
        prompt = _prompt(row, builder, config.chat, expects_reply=False)
        job = planner.job("embed" if config.task == "embed" else "classify", prompt, params)

    def render(update: Update) -> Json:
        data = job.values(pooled_deltas(job.requests, update))
        return pooling_result(config.task, data, planner.spec.labels)

    return RowPlan(job.requests, render)


def _prompt(row: Json, builder: RequestBuilder, chat: bool, expects_reply: bool = True) -> Json:
    if "prompt_token_ids" in row:
        return {"prompt_token_ids": from_json("prompt_token_ids", row["prompt_token_ids"])}
    if "messages" in row:
        messages = from_json("messages", row["messages"])
        return builder.chat_prompt(messages, chat_options(row, expects_reply))
    prompt = row["prompt"]
    if not isinstance(prompt, str | list):
        raise InvalidRequestError("prompt", f"must be text, got {reprlib.repr(prompt)}")
    if is_chat(row, chat):
        messages = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
        return builder.chat_prompt(messages, chat_options(row, expects_reply))
    return {"prompt_token_ids" if isinstance(prompt, list) else "prompt": prompt}


def _plan_openai(row: Json, builder: RequestBuilder, config: StageConfig) -> RowPlan:
    body = _body(row, config)
    key = row["key"]
    reply: Reply | PerplexityReply | PoolingReply
    if isinstance(body, PerplexityBody):
        reply = PerplexityReply(body, builder, model=config.name, key=key)
    elif isinstance(body, PoolingFields):
        reply = PoolingReply(body, builder, model=config.name, key=key, created=0)
    elif body.stream:
        raise InvalidRequestError("stream", "is not supported in a batch")
    else:
        reply = Reply(body, builder, model=config.name, key=key, created=0)
    for request in reply.requests:
        request.priority = as_priority(body.priority)

    def render(update: Update) -> Json:
        content = json.loads(JSON.whole(reply.whole(update)))
        # Like a timestamp, the counts of cached and draft tokens would vary between runs.
        content["usage"].pop("prompt_tokens_details", None)
        details = content["usage"].pop("completion_tokens_details", {})
        if details.get("reasoning_tokens"):
            kept = {"reasoning_tokens": details["reasoning_tokens"]}
            content["usage"]["completion_tokens_details"] = kept
        del content["weight_version"]  # a job has only its checkpoint's
        for choice in content.get("choices", ()):
            del choice["weight_versions"]
        return {"response": {"status_code": 200, "request_id": key, "body": content}, "error": None}

    return RowPlan(reply.requests, render)


def _body(row: Json, config: StageConfig) -> _Body:
    kind = _BODY_OF_URL.get(str(row["url"]))
    if kind is None:
        problem = f"must be one of {', '.join(_BODY_OF_URL)}, got {reprlib.repr(row['url'])}"
        raise InvalidRequestError("url", problem)
    given = _without_nulls(row["body"])
    defaults: Json = {}
    if issubclass(kind, PoolingFields):
        defaults = dict(config.pooling)
    elif kind in (ChatBody, CompletionBody):
        defaults = dict(config.sampling)
    if kind is ChatBody and defaults.get("logprobs") is not None and "logprobs" not in given:
        # The job's `logprobs` is a count, but a chat's is a switch.
        defaults |= {"logprobs": True, "top_logprobs": defaults["logprobs"]}
    try:
        return kind.model_validate(defaults | given)
    except ValidationError as error:
        first = error.errors()[0]
        raise InvalidRequestError(str(first["loc"][0]), f"is wrong: {first['msg']}") from None


def _without_nulls(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}
