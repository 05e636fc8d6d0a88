"""`/v1/perplexity`."""

import asyncio
import uuid
from typing import Any

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, StrictInt

from octavo.cluster.http.schemas import MAX_PROMPTS, OneOrManyTexts, as_list
from octavo.cluster.served_model import ServedModel
from octavo.engine.errors import InvalidRequestError
from octavo.replicas.likelihood import Perplexity
from octavo.replicas.prompts import RequestBuilder
from octavo.replicas.scoring import ScoringJob, ScoringPlanner


class PerplexityBody(BaseModel):
    model_config = ConfigDict(extra="forbid")

    model: str | None = None
    prompt: OneOrManyTexts = Field(
        validation_alias=AliasChoices("prompt", "input", "text", "texts")
    )
    source: OneOrManyTexts | None = Field(None, validation_alias=AliasChoices("source", "sources"))
    window: StrictInt | None = None
    stride: StrictInt | None = None
    add_bos: bool | None = None
    cache_salt: str | None = None


async def score_texts(body: PerplexityBody, model: ServedModel) -> dict[str, Any]:
    call_id = f"ppl-{uuid.uuid4().hex}"
    jobs = await asyncio.to_thread(_plan, body, await model.request_builder(), call_id)
    requests = [request for job in jobs for request in job.requests]
    generation = model.start(requests)
    try:
        deltas = dict(await generation.whole())
    finally:
        generation.cancel()
    scores = {request.request_id: deltas[i].prompt_scores for i, request in enumerate(requests)}
    results = [job.perplexity(scores) for job in jobs]
    num_tokens = sum(len(request.input_token_ids) for request in requests)
    cached = sum(delta.num_cached_tokens for delta in deltas.values())
    return {
        "id": call_id,
        "object": "perplexity",
        "model": model.name,
        **Perplexity.of_corpus(results).to_json(),
        "data": [{"index": index, **result.to_json()} for index, result in enumerate(results)],
        "usage": {
            "prompt_tokens": num_tokens,
            "total_tokens": num_tokens,
            "prompt_tokens_details": {"cached_tokens": cached},
        },
    }


def _plan(body: PerplexityBody, builder: RequestBuilder, call_id: str) -> list[ScoringJob]:
    options = body.model_dump(include={"window", "stride", "add_bos", "cache_salt"})
    planner = ScoringPlanner(builder, call_id, max_requests=MAX_PROMPTS, **options)
    sources = None if body.source is None else as_list("source", body.source)
    try:
        return planner.texts(as_list("prompt", body.prompt), sources)
    except InvalidRequestError as error:
        error.param = {"text": "prompt"}.get(error.param, error.param)
        raise
