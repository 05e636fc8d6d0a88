"""The routes."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Response

from octavo import __version__
from octavo.cluster.errors import UnavailableError
from octavo.cluster.http.errors import UnknownModelError, handle_errors
from octavo.cluster.http.perplexity import PerplexityBody, score_texts
from octavo.cluster.http.replies import Reply
from octavo.cluster.http.schemas import ChatBody, CompletionBody
from octavo.cluster.served_model import ServedModel
from octavo.engine.errors import InvalidRequestError
from octavo.engine.request import Request
from octavo.replicas.prompts import RequestBuilder


def create_app(models: list[ServedModel], metrics_text: Callable[[], bytes]) -> FastAPI:
    app = FastAPI(title="Octavo", version=__version__)
    handle_errors(app)
    started = int(time.time())

    def choose(name: str | None) -> ServedModel:
        for model in models:
            if name == model.name or (name is None and len(models) == 1):
                return model
        served = ", ".join(repr(model.name) for model in models)
        if name is None:
            raise InvalidRequestError("model", f"must be given; served here: {served}")
        raise UnknownModelError("model", f"{name!r} is not served here; served here: {served}")

    # Tokenizing runs in a thread, so that a long prompt does not stall other streams.
    @app.post("/v1/completions")
    async def completions(body: CompletionBody) -> Response:
        model = choose(body.model)
        body.check_extra_fields()
        reply = Reply(model, body)
        await asyncio.to_thread(_add_completions, reply, body, await model.request_builder())
        return await reply.send()

    @app.post("/v1/chat/completions")
    async def chat_completions(body: ChatBody) -> Response:
        model = choose(body.model)
        body.check_extra_fields()
        reply = Reply(model, body)
        try:
            await asyncio.to_thread(_add_chat, reply, body, await model.request_builder())
        except InvalidRequestError as error:
            error.param = body.own_name(error.param)
            raise
        return await reply.send()

    @app.post("/v1/perplexity")
    async def perplexity(body: PerplexityBody) -> dict[str, Any]:
        return await score_texts(body, choose(body.model))

    # The routes below neither wake a model that is scaled to zero nor keep one up.
    @app.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        common = {"object": "model", "created": started, "owned_by": "octavo"}
        cards = [{"id": m.name, **common, "max_model_len": await m.max_model_len()} for m in models]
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


def _add_completions(reply: Reply, body: CompletionBody, builder: RequestBuilder) -> None:
    if body.echo and builder.limits.decoder_start_token_id is not None:
        raise InvalidRequestError("echo", "is not supported for encoder-decoder models")
    params = body.sampling_params()
    for index, prompt in enumerate(body.prompts()):
        request = builder.build(f"{reply.id}-{index}", prompt, params)
        if body.max_tokens is not None:
            _check_context(request, builder)
        reply.add(request, prompt.get("prompt"))


def _add_chat(reply: Reply, body: ChatBody, builder: RequestBuilder) -> None:
    prompt = builder.chat_prompt(
        [message.model_dump() for message in body.messages],
        add_generation_prompt=body.add_generation_prompt is not False,
        continue_final_message=bool(body.continue_final_message),
        template_kwargs=body.chat_template_kwargs,
    )
    request = builder.build(
        reply.id, prompt | {"cache_salt": body.cache_salt}, body.sampling_params()
    )
    _check_context(request, builder)
    reply.add(request, prompt["prompt"])


def _check_context(request: Request, builder: RequestBuilder) -> None:
    """The engine would stop at the end of the context, but OpenAI's clients expect a refusal."""
    room = builder.limits.max_new_tokens(request)
    if (request.params.max_tokens or 0) > room:
        raise InvalidRequestError(
            "max_tokens",
            f"is {request.params.max_tokens}, but the prompt leaves room for {room} in this model's"
            f" maximum context length of {builder.limits.max_model_len} tokens",
        )
