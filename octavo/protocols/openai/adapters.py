"""The routes that load and unload adapters, as vLLM has them."""

from asyncio import to_thread
from contextlib import suppress
from typing import Literal

from fastapi import APIRouter

from octavo.calls.catalog import Catalog
from octavo.calls.errors import UnknownModelError
from octavo.engine.errors import InvalidRequestError
from octavo.protocols.http.bodies import BodyRoute
from octavo.protocols.http.fields import Body


class UnloadBody(Body, extra="forbid"):
    lora_name: str
    lora_int_id: int | None = None  # accepted for vLLM's clients; adapters are found by name


class LoadBody(UnloadBody):
    lora_path: str
    load_inplace: bool = False
    is_3d_lora_weight: Literal[False] = False  # vLLM's layout for mixtures of experts


def adapter_routes(catalog: Catalog) -> APIRouter:
    router = APIRouter(route_class=BodyRoute)

    @router.post("/v1/load_lora_adapter")
    async def load(body: LoadBody) -> dict[str, str]:
        target = await catalog.find(body.model)
        model = target.model
        model.loras.check_changeable(body.lora_name)
        with suppress(UnknownModelError):  # the name is free
            existing = await catalog.find(body.lora_name)
            is_own_adapter = existing.adapter is not None and existing.model is model
            if not (body.load_inplace and is_own_adapter):
                raise InvalidRequestError(
                    "lora_name", f"{body.lora_name!r} is taken; load_inplace replaces an adapter"
                )
        builder = await model.request_builder()
        await to_thread(model.loras.load, body.lora_name, body.lora_path, builder.limits)
        return {"id": body.lora_name, "object": "model", "parent": model.name}

    @router.post("/v1/unload_lora_adapter")
    async def unload(body: UnloadBody) -> dict[str, str | bool]:
        target = await catalog.find(body.lora_name, "lora_name")
        if target.adapter is None:
            raise InvalidRequestError("lora_name", f"{body.lora_name!r} is not an adapter")
        if body.model is not None:
            named = await catalog.find(body.model)
            if named.model is not target.model:
                raise InvalidRequestError("model", f"has no adapter {body.lora_name!r}")
        await to_thread(target.model.loras.unload, body.lora_name)
        return {"id": body.lora_name, "object": "model", "deleted": True}

    return router
