"""`/tokenize` and `/detokenize`, as vLLM has them."""

from asyncio import to_thread
from typing import Any

from fastapi import APIRouter, Response
from pydantic import BaseModel, ConfigDict, StrictInt

from octavo.cluster.catalog import Catalog
from octavo.cluster.http.chat_schemas import ChatFields, ChatMessage
from octavo.cluster.http.formats import JSON
from octavo.cluster.http.schemas import example
from octavo.engine.errors import InvalidRequestError
from octavo.replicas.prompts import RequestBuilder


class TokenizeBody(ChatFields):
    model_config = ConfigDict(extra="forbid", json_schema_extra=example(prompt="Hello"))

    model: str | None = None
    prompt: str | None = None
    messages: list[ChatMessage] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None

    def answer(self, builder: RequestBuilder) -> dict[str, Any]:
        tokenizer = builder.require_tokenizer("prompt")
        if self.prompt is not None and self.messages is None:
            special = self.add_special_tokens is not False
            token_ids = tokenizer.encode(self.prompt, add_special_tokens=special)
        elif self.prompt is None and self.messages is not None:
            if self.add_special_tokens:
                raise InvalidRequestError("add_special_tokens", "is up to the chat template")
            token_ids = self.chat_prompt(self.messages, builder)["prompt_token_ids"]
        else:
            raise InvalidRequestError("prompt", "or messages must be given, and not both")
        spell = tokenizer.pretrained.convert_ids_to_tokens
        return {
            "count": len(token_ids),
            "max_model_len": builder.limits.max_model_len,
            "tokens": token_ids,
            "token_strs": spell(token_ids) if self.return_token_strs else None,
        }


class DetokenizeBody(BaseModel, extra="forbid", json_schema_extra=example(tokens=[100, 200])):
    model: str | None = None
    tokens: list[StrictInt]
    skip_special_tokens: bool | None = None

    def answer(self, builder: RequestBuilder) -> dict[str, Any]:
        builder.limits.check_ids("tokens", self.tokens)
        tokenizer = builder.require_tokenizer("tokens")
        return {"prompt": tokenizer.decode(self.tokens, bool(self.skip_special_tokens))}


def token_routes(catalog: Catalog) -> APIRouter:
    router = APIRouter()

    async def answer(body: TokenizeBody | DetokenizeBody) -> Response:
        builder = await (await catalog.find(body.model)).model.request_builder()
        content = await to_thread(lambda: JSON.whole(body.answer(builder)))
        return Response(content, media_type=JSON.media_type)

    @router.post("/tokenize")
    async def tokenize(body: TokenizeBody) -> Response:
        """The ids that a completion or a chat would run."""
        return await answer(body)

    @router.post("/detokenize")
    async def detokenize(body: DetokenizeBody) -> Response:
        return await answer(body)

    return router
