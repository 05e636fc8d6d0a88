"""`/v1/perplexity`."""

from collections import Counter
from functools import cached_property
from typing import Any

from pydantic import AliasChoices, ConfigDict, Field, StrictInt

from octavo.calls.call import Update
from octavo.calls.likelihood import Perplexity, prompt_scores
from octavo.calls.prompts import RequestBuilder
from octavo.calls.scoring import ScoringPlanner
from octavo.calls.sizes import check_call_size, prompt_output_bytes
from octavo.engine.adapters import Adapter
from octavo.engine.errors import InvalidRequestError
from octavo.engine.versions import newest_version
from octavo.protocols.http.fields import example
from octavo.protocols.http.formats import Json
from octavo.protocols.http.origin import CallBody
from octavo.protocols.openai.replies import prompt_usage_json
from octavo.protocols.openai.schemas import MAX_PROMPTS, OneOrManyTexts, as_list

_MAX_LENGTH = 2**23  # tokenizing takes hundreds of bytes per character
_MAX_TOKENS = 2**24  # in all windows, whose scores fill the default max_output_bytes


class PerplexityBody(CallBody):
    model_config = ConfigDict(extra="forbid", json_schema_extra=example(prompt="The cat sat"))

    prompt: OneOrManyTexts = Field(
        validation_alias=AliasChoices("prompt", "input", "text", "texts")
    )
    source: OneOrManyTexts | None = Field(None, validation_alias=AliasChoices("source", "sources"))
    window: StrictInt | None = None
    stride: StrictInt | None = None
    add_bos: bool | None = None
    cache_salt: str | None = None

    @cached_property
    def texts(self) -> list[Any]:
        return as_list("prompt", self.prompt)

    @property
    def num_prompts(self) -> int:
        return len(self.texts)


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
        call_id = f"ppl-{key}"
        self._envelope: Json = {"id": call_id, "object": "perplexity", "model": model}
        planner = ScoringPlanner(
            builder,
            call_id,
            window=body.window,
            stride=body.stride,
            add_bos=body.add_bos,
            cache_salt=body.cache_salt,
            max_requests=MAX_PROMPTS,
            max_tokens=_MAX_TOKENS,
            adapter=adapter,
        )
        sources = None if body.source is None else as_list("source", body.source)
        for text in body.texts + (sources or []):
            if len(text) > _MAX_LENGTH:
                raise InvalidRequestError("prompt", f"has a text longer than {_MAX_LENGTH:,}")
        try:
            self._jobs = planner.texts(body.texts, sources)
        except InvalidRequestError as error:
            if error.param == "text":
                error.param = "prompt"
            raise
        self.requests = [request for job in self._jobs for request in job.requests]
        check_call_size(self.requests[0], len(self.requests))
        score_bytes = prompt_output_bytes(self.requests, builder.limits.vocab_size).total()
        self.prompt_output = Counter({"prompt": score_bytes})

    def whole(self, update: Update) -> Json:
        update.check_one_version("these texts were being scored")
        scores = prompt_scores(self.requests, update)
        results = [job.perplexity(scores) for job in self._jobs]
        return self._envelope | {
            **Perplexity.of_corpus(results).to_json(),
            "data": [{"index": index, **result.to_json()} for index, result in enumerate(results)],
            "weight_version": newest_version(delta for _, delta in update.deltas),
            "usage": prompt_usage_json(update.usage),
        }
