"""The routes that replace a model's weights."""

import json
from collections.abc import Awaitable
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response

from octavo.calls.catalog import Catalog
from octavo.calls.errors import BodyError
from octavo.engine.errors import ConfigError
from octavo.engine.versions import as_label
from octavo.protocols.http.bodies import BodyRoute
from octavo.protocols.http.errors import describe_error
from octavo.protocols.http.fields import Body, Integer, example
from octavo.protocols.http.guard import BodyLimit
from octavo.protocols.rl.control import ModelQuery, find_trained

PUSH_PATH = "/update_weights_from_safetensors"

_BYTES = "application/octet-stream"
_BINARY_BODY = {"required": True, "content": {_BYTES: {"schema": {"format": "binary"}}}}


class UpdateBody(Body, extra="forbid", json_schema_extra=example(model_path="/checkpoints/1")):
    model_path: str
    weight_version: str | Integer | None = None
    # SGLang's, at the values that describe what happens here.
    load_format: Literal["auto"] | None = None
    flush_cache: Literal[True] = True
    abort_all_requests: Literal[False] = False


class PushQuery(ModelQuery):
    weight_version: str | None = None


def update_routes(catalog: Catalog, max_body_bytes: int) -> APIRouter:
    router = APIRouter()

    async def update_weights_from_disk(body: UpdateBody) -> Response:
        """From a folder on the head node. It may be deleted once this has answered."""
        label = as_label("weight_version", body.weight_version)
        _, control = await find_trained(catalog, body.model)
        return await _outcome(control.update_from_disk(body.model_path, label), label)

    router.add_api_route(
        "/update_weights_from_disk",
        update_weights_from_disk,
        methods=["POST"],
        route_class_override=BodyRoute,
    )

    @router.post(PUSH_PATH, openapi_extra={"requestBody": _BINARY_BODY})
    async def update_weights_from_safetensors(
        query: Annotated[PushQuery, Query()], request: Request
    ) -> Response:
        """The body is one safetensors file, with all the weights."""
        label = as_label("weight_version", query.weight_version)
        # Browsers send other types, or none, without a CORS preflight.
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != _BYTES:
            raise BodyError(f"the body must be a safetensors file, sent as {_BYTES}")
        model, control = await find_trained(catalog, query.model)
        builder = await model.request_builder()
        max_bytes = 4 * builder.limits.num_parameters + max_body_bytes
        limit = BodyLimit(max_bytes, "the model's size in float32, plus max_body_bytes")
        refusal = limit.refusal(request.scope)
        if refusal is not None:
            raise refusal
        chunks = Request(request.scope, limit.counting(request.receive)).stream()
        return await _outcome(control.update_from_bytes(chunks, label), label)

    return router


async def _outcome(update: Awaitable[None], label: str) -> Response:
    """In SGLang's shape. A refusal also has OpenAI's `error`, like any other."""
    try:
        await update
        status = 200
        content = {"message": "every replica has the new weights", "weight_version": label}
    except ConfigError as error:
        status, content = describe_error(error)
        content["message"] = f"the update was refused, and no weights changed: {error}"
    outcome = {"success": status == 200, **content, "num_paused_requests": 0}
    return Response(json.dumps(outcome), status, media_type="application/json")
