"""`/tokenize` and `/detokenize`, as vLLM has them. They use no engine, so they never queue."""

from typing import Any

from fastapi import APIRouter, Response
from pydantic import ConfigDict, StrictInt

from octavo.calls.catalog import Catalog
from octavo.calls.prompts import RequestBuilder
from octavo.engine.errors import InvalidRequestError
from octavo.protocols.http.bodies import BodyRoute
from octavo.protocols.http.fields import Body, Many, example
from octavo.protocols.http.sending import send_large
from octavo.protocols.openai.chat_schemas import ChatFields, ChatMessage


class TokenizeBody(ChatFields):
    model_config = ConfigDict(extra="forbid", json_schema_extra=example(prompt="Hello"))

    prompt: str | None = None
    messages: Many[ChatMessage] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None

    @property
    def needs_sandbox(self) -> bool:
        return self.chat_template is not None

    def answer(self, builder: RequestBuilder) -> dict[str, Any]:
        tokenizer = builder.require_tokenizer("prompt")
        token_ids = self._token_ids(builder)
        token_strs = None
        if self.return_token_strs:
            token_strs = tokenizer.pretrained.convert_ids_to_tokens(token_ids)
        return {
            "count": len(token_ids),
            "max_model_len": builder.limits.max_model_len,
            "tokens": token_ids,
            "token_strs": token_strs,
        }

    def _token_ids(self, builder: RequestBuilder) -> list[int]:
        if self.prompt is not None and self.messages is None:
            add_special_tokens = self.add_special_tokens is not False
            return builder.encode("prompt", self.prompt, add_special_tokens=add_special_tokens)
        if self.prompt is None and self.messages is not None:
            if self.add_special_tokens:
                raise InvalidRequestError("add_special_tokens", "is up to the chat template")
            prompt = self.chat_prompt(self.messages, builder, must_fit=False)
            token_ids: list[int] = prompt["prompt_token_ids"]
            return token_ids
        raise InvalidRequestError("prompt", "or messages must be given, and not both")


class DetokenizeBody(Body, extra="forbid", json_schema_extra=example(tokens=[100, 200])):
    tokens: Many[StrictInt]
    skip_special_tokens: bool | None = None

    def answer(self, builder: RequestBuilder) -> dict[str, Any]:
        if len(self.tokens) > builder.max_characters:
            problem = f"has {len(self.tokens):,} ids; the limit is {builder.max_characters:,}"
            raise InvalidRequestError("tokens", problem)
        builder.limits.check_ids("tokens", self.tokens)
        tokenizer = builder.require_tokenizer("tokens")
        return {"prompt": tokenizer.decode(self.tokens, bool(self.skip_special_tokens))}


def token_routes(catalog: Catalog) -> APIRouter:
    router = APIRouter(route_class=BodyRoute)

    async def answer(body: TokenizeBody | DetokenizeBody) -> Response:
        target = await catalog.find(body.model)
        builder = await target.model.request_builder()
        content = await body.off_the_loop(lambda: body.answer(builder))
        return await send_large(lambda: content)

    @router.post("/tokenize")
    async def tokenize(body: TokenizeBody) -> Response:
        """The ids that a completion or a chat would run."""
        return await answer(body)

    @router.post("/detokenize")
    async def detokenize(body: DetokenizeBody) -> Response:
        return await answer(body)

    return router
