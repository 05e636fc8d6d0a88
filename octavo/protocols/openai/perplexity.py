"""`/v1/perplexity`."""

from typing import Any

from pydantic import AliasChoices, ConfigDict, Field, StrictInt

from octavo.calls.generation import Update
from octavo.calls.likelihood import Perplexity
from octavo.calls.prompts import RequestBuilder
from octavo.calls.scoring import ScoringPlanner
from octavo.calls.sizes import check_call_size, prompt_output_bytes
from octavo.engine.adapters import Adapter
from octavo.engine.errors import InvalidRequestError
from octavo.protocols.http.fields import Body, example
from octavo.protocols.openai.schemas import MAX_PROMPTS, OneOrManyTexts, as_list

_MAX_LENGTH = 2**23  # tokenizing takes hundreds of bytes per character
_MAX_TOKENS = 2**24  # in all windows, whose scores fill the default max_output_bytes


class PerplexityBody(Body):
    model_config = ConfigDict(extra="forbid", json_schema_extra=example(prompt="The cat sat"))

    prompt: OneOrManyTexts = Field(
        validation_alias=AliasChoices("prompt", "input", "text", "texts")
    )
    source: OneOrManyTexts | None = Field(None, validation_alias=AliasChoices("source", "sources"))
    window: StrictInt | None = None
    stride: StrictInt | None = None
    add_bos: bool | None = None
    cache_salt: str | None = None

    @property
    def num_prompts(self) -> int:
        return len(as_list("prompt", self.prompt))


class PerplexityReply:
    def __init__(
        self,
        body: PerplexityBody,
        builder: RequestBuilder,
        *,
        model: str,
        key: str,
        adapter: Adapter | None = None,
    ) -> None:
        self._envelope = {"id": f"ppl-{key}", "object": "perplexity", "model": model}
        options = body.model_dump(include={"window", "stride", "add_bos", "cache_salt"})
        planner = ScoringPlanner(
            builder,
            f"ppl-{key}",
            max_requests=MAX_PROMPTS,
            max_tokens=_MAX_TOKENS,
            adapter=adapter,
            **options,
        )
        sources = None if body.source is None else as_list("source", body.source)
        texts = as_list("prompt", body.prompt)
        for text in [*texts, *(sources or ())]:
            if len(text) > _MAX_LENGTH:
                raise InvalidRequestError("prompt", f"has a text longer than {_MAX_LENGTH:,}")
        try:
            self._jobs = planner.texts(texts, sources)
        except InvalidRequestError as error:
            error.param = {"text": "prompt"}.get(error.param, error.param)
            raise
        self.requests = [request for job in self._jobs for request in job.requests]
        check_call_size(self.requests[0], len(self.requests))
        scores = prompt_output_bytes(self.requests, builder.limits.vocab_size)
        self.prompt_output = {"prompt": scores.total()}

    def whole(self, update: Update) -> dict[str, Any]:
        scores = {self.requests[i].request_id: delta.prompt_scores for i, delta in update}
        results = [job.perplexity(scores) for job in self._jobs]
        num_tokens = sum(len(request.input_token_ids) for request in self.requests)
        cached = sum(delta.num_cached_tokens for _, delta in update)
        return self._envelope | {
            **Perplexity.of_corpus(results).to_json(),
            "data": [{"index": index, **result.to_json()} for index, result in enumerate(results)],
            "usage": {
                "prompt_tokens": num_tokens,
                "total_tokens": num_tokens,
                "prompt_tokens_details": {"cached_tokens": cached},
            },
        }
