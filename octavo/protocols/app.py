"""The routes."""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.security import HTTPBearer

from octavo import __version__
from octavo.calls.catalog import Catalog
from octavo.calls.errors import UnknownModelError
from octavo.engine.errors import UnavailableError
from octavo.protocols.anthropic.body import CountTokensBody, MessagesBody
from octavo.protocols.anthropic.reply import MessagesReply
from octavo.protocols.drain import Drain
from octavo.protocols.http.bodies import BodyRoute, MsgpackRoute
from octavo.protocols.http.errors import handle_errors
from octavo.protocols.http.formats import JSON, NAMED_EVENTS, Json
from octavo.protocols.http.guard import Guard
from octavo.protocols.http.sending import send, send_whole
from octavo.protocols.openai.adapters import adapter_routes
from octavo.protocols.openai.chat_schemas import ChatBody
from octavo.protocols.openai.generate import GenerateReply, reply_format
from octavo.protocols.openai.perplexity import PerplexityBody, PerplexityReply
from octavo.protocols.openai.replies import Reply
from octavo.protocols.openai.responses.body import ResponsesBody
from octavo.protocols.openai.responses.reply import ResponsesReply
from octavo.protocols.openai.schemas import CompletionBody, GenerateBody
from octavo.protocols.openai.tokens import token_routes
from octavo.protocols.pooling.bodies import BODY_OF_PATH, PoolingFields
from octavo.protocols.pooling.reply import PoolingReply
from octavo.protocols.preparing import prepare
from octavo.protocols.rl.control import control_routes
from octavo.protocols.rl.generate import TokensBody, TokensReply
from octavo.protocols.rl.updates import PUSH_PATH, update_routes


class HttpSettings(Protocol):
    """The part of a server's configuration that the routes read."""

    @property
    def key(self) -> str | None:
        """The API key that clients must send."""

    @property
    def max_body_bytes(self) -> int: ...

    @property
    def allowed_origins(self) -> Sequence[str]: ...

    @property
    def enable_rl(self) -> bool:
        """For any model."""


def create_app(
    catalog: Catalog,
    config: HttpSettings,
    metrics_text: Callable[[], bytes],
    drain: Drain | None = None,
) -> FastAPI:
    drain = drain or Drain()
    # `Guard` checks the key. This only gives /docs a button to enter it.
    security = [Depends(HTTPBearer(auto_error=False))] if config.key else []
    app = FastAPI(title="Octavo", version=__version__, dependencies=security, redoc_url=None)
    app.add_middleware(
        Guard,
        api_key=config.key,
        max_body_bytes=config.max_body_bytes,
        drain=drain,
        with_own_limit=[PUSH_PATH],
    )
    if config.allowed_origins:  # outside `Guard`: a browser's preflight carries no key
        app.add_middleware(
            CORSMiddleware,
            allow_origins=config.allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["retry-after", "x-should-retry", "x-octavo-replica", "x-request-id"],
        )
    handle_errors(app)
    app.include_router(_generation_routes(catalog, config.enable_rl))
    app.include_router(_agent_routes(catalog))
    app.include_router(_pooling_routes(catalog))
    app.include_router(token_routes(catalog))
    app.include_router(adapter_routes(catalog))
    if config.enable_rl:
        app.include_router(update_routes(catalog, config.max_body_bytes))
        app.include_router(control_routes(catalog, config.allowed_origins))
    app.include_router(_status_routes(catalog, metrics_text, drain))
    app.openapi()  # cached, so that the first visit to /docs does not hold the loop
    return app


def _generation_routes(catalog: Catalog, enable_rl: bool) -> APIRouter:
    router = APIRouter(route_class=BodyRoute)

    @router.post("/v1/completions")
    async def completions(body: CompletionBody) -> Response:
        reply, model = await prepare(catalog, Reply, body, created=int(time.time()))
        return await send(reply, model)

    @router.post("/v1/chat/completions")
    async def chat_completions(body: ChatBody) -> Response:
        reply, model = await prepare(catalog, Reply, body, created=int(time.time()))
        return await send(reply, model)

    async def generate(body: GenerateBody, request: Request) -> Response:
        """Token ids in; token ids, logprobs and logits out. As JSON or msgpack."""
        form = reply_format(request)
        reply, model = await prepare(catalog, GenerateReply, body, as_json=form is JSON)
        return await send(reply, model, form)

    router.add_api_route("/generate", generate, methods=["POST"], route_class_override=MsgpackRoute)

    @router.post("/v1/perplexity")
    async def perplexity(body: PerplexityBody) -> Response:
        reply, model = await prepare(catalog, PerplexityReply, body)
        return await send_whole(reply, model)

    async def generate_tokens(body: TokensBody) -> Response:
        """Token ids in; token ids and logprobs out, as vLLM has them."""
        reply, model = await prepare(catalog, TokensReply, body)
        return await send(reply, model)

    if enable_rl:
        router.add_api_route("/inference/v1/generate", generate_tokens, methods=["POST"])
    return router


def _agent_routes(catalog: Catalog) -> APIRouter:
    router = APIRouter(route_class=BodyRoute)

    @router.post("/v1/responses")
    async def responses(body: ResponsesBody) -> Response:
        reply, model = await prepare(catalog, ResponsesReply, body, created=int(time.time()))
        return await send(reply, model, NAMED_EVENTS, reply.error_event)

    def stored_response(_: Request) -> Response:
        raise HTTPException(404, "stored responses are not supported; send the whole history")

    router.add_route("/v1/responses/{path:path}", stored_response, ["GET", "POST", "DELETE"])

    @router.post("/v1/messages")
    async def messages(body: MessagesBody) -> Response:
        reply, model = await prepare(catalog, MessagesReply, body)
        return await send(reply, model, NAMED_EVENTS, reply.error_event)

    @router.post("/v1/messages/count_tokens")
    async def count_tokens(body: CountTokensBody) -> Json:
        target = await catalog.find(body.model)
        builder = await target.model.request_builder()
        return await body.off_the_loop(lambda: body.count(builder))

    return router


def _pooling_routes(catalog: Catalog) -> APIRouter:
    router = APIRouter(route_class=BodyRoute)
    for path, body_type in BODY_OF_PATH.items():

        async def pool(body: PoolingFields) -> Response:
            reply, model = await prepare(catalog, PoolingReply, body, created=int(time.time()))
            return await send_whole(reply, model)

        pool.__annotations__["body"] = body_type  # from which FastAPI takes the schema
        router.add_api_route(path, pool, methods=["POST"], name=path.rpartition("/")[2])
    return router


def _status_routes(catalog: Catalog, metrics_text: Callable[[], bytes], drain: Drain) -> APIRouter:
    """These neither wake a model that is scaled to zero nor keep one up."""
    router = APIRouter()
    started = int(time.time())

    @router.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        common = {"object": "model", "created": started, "owned_by": "octavo"}
        cards = []
        for model in catalog.models:
            card = common | {"max_model_len": await model.max_model_len()}
            cards.append({"id": model.name, **card})
            adapters = await asyncio.to_thread(model.loras.names)
            cards += [{"id": name, **card, "parent": model.name} for name in adapters]
        return {"object": "list", "data": cards}

    @router.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> dict[str, Any]:
        listing = await list_models()
        for card in listing["data"]:
            if card["id"] == name:
                return dict(card)
        raise UnknownModelError("model", f"{name[:200]!r} is not served here")

    @router.get("/health")
    async def health() -> dict[str, str]:
        """200 while a request can be served."""
        drain.check()
        for model in catalog.models:
            if not model.is_available:
                raise UnavailableError(f"no replica of {model.name!r} is ready")
        return {"status": "ok"}

    @router.get("/version")
    async def version() -> dict[str, str]:
        return {"version": __version__}

    @router.get("/metrics")
    def metrics() -> Response:
        """Prometheus metrics of the whole cluster."""
        return Response(metrics_text(), media_type="text/plain; version=0.0.4; charset=utf-8")

    return router
