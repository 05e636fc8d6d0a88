"""The routes."""

import asyncio
import time
from collections.abc import Callable
from typing import Any
from uuid import uuid4

from fastapi import FastAPI, Response

from octavo import __version__
from octavo.cluster.catalog import Catalog
from octavo.cluster.errors import UnavailableError
from octavo.cluster.http.adapters import adapter_routes
from octavo.cluster.http.errors import handle_errors
from octavo.cluster.http.perplexity import PerplexityBody, PerplexityReply
from octavo.cluster.http.replies import Reply
from octavo.cluster.http.schemas import ChatBody, CompletionBody
from octavo.cluster.http.sending import send


def create_app(catalog: Catalog, metrics_text: Callable[[], bytes]) -> FastAPI:
    app = FastAPI(title="Octavo", version=__version__)
    handle_errors(app)
    app.include_router(adapter_routes(catalog))
    models, started = catalog.models, int(time.time())

    async def generate(body: CompletionBody | ChatBody) -> Response:
        name, model, adapter = await catalog.find(body.model)
        builder = await model.request_builder()
        # Tokenizing runs in a thread, so that a long prompt does not stall other streams.
        reply = await asyncio.to_thread(
            Reply,
            body,
            builder,
            model=name,
            adapter=adapter,
            key=uuid4().hex,
            created=int(time.time()),
        )
        return await send(reply, model)

    @app.post("/v1/completions")
    async def completions(body: CompletionBody) -> Response:
        return await generate(body)

    @app.post("/v1/chat/completions")
    async def chat_completions(body: ChatBody) -> Response:
        return await generate(body)

    @app.post("/v1/perplexity")
    async def perplexity(body: PerplexityBody) -> dict[str, Any]:
        name, model, adapter = await catalog.find(body.model)
        builder = await model.request_builder()
        reply = await asyncio.to_thread(
            PerplexityReply, body, builder, model=name, adapter=adapter, key=uuid4().hex
        )
        generation = model.start(reply.requests)
        try:
            return reply.whole(await generation.whole())
        finally:
            generation.cancel()

    # The routes below neither wake a model that is scaled to zero nor keep one up.
    @app.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        common = {"object": "model", "created": started, "owned_by": "octavo"}
        cards = []
        for model in models:
            card = common | {"max_model_len": await model.max_model_len()}
            cards.append({"id": model.name, **card})
            adapters = await asyncio.to_thread(model.loras.names)
            cards += [{"id": name, **card, "parent": model.name} for name in adapters]
        return {"object": "list", "data": cards}

    @app.get("/health")
    async def health() -> dict[str, str]:
        """200 once a request can be served."""
        if missing := [model.name for model in models if not model.is_available]:
            raise UnavailableError(f"no replica of {missing[0]!r} is ready")
        return {"status": "ok"}

    @app.get("/metrics")
    def metrics() -> Response:
        """Prometheus metrics of the whole cluster."""
        return Response(metrics_text(), media_type="text/plain; version=0.0.4; charset=utf-8")

    return app
