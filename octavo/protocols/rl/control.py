"""The routes by which a trainer changes a model, as vLLM and SGLang have them."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, HTTPException, Query, Request
from pydantic import BaseModel

from octavo.calls.catalog import Catalog
from octavo.calls.model import Model, TrainerControl
from octavo.engine.commands import Pause, PauseMode, Resume, Sleep, Tag, Wake
from octavo.engine.errors import InvalidRequestError
from octavo.protocols.http.formats import Json


class ModelQuery(BaseModel, extra="forbid"):
    model: str | None = None


class PauseQuery(ModelQuery):
    mode: PauseMode = "abort"
    clear_cache: bool = True


class SleepQuery(ModelQuery):
    level: int = 1


class WakeQuery(ModelQuery):
    tags: list[Tag] = []


class InfoQuery(ModelQuery):
    config_format: Literal["json"] = "json"


def control_routes(catalog: Catalog, allowed_origins: Sequence[str]) -> APIRouter:
    def refuse_web_pages(request: Request) -> None:
        """These have no body, so a browser would send them for any page, without a preflight."""
        origin = request.headers.get("origin")
        is_own = origin is None or origin.endswith(f"://{request.headers.get('host')}")
        if not is_own and not {origin, "*"}.intersection(allowed_origins):
            raise HTTPException(403, "this origin is not one of the allowed_origins")

    async def control_of(query: ModelQuery) -> TrainerControl:
        _, control = await find_trained(catalog, query.model)
        return control

    router = APIRouter(dependencies=[Depends(refuse_web_pages)])

    @router.post("/pause")
    async def pause(query: Annotated[PauseQuery, Query()]) -> Json:
        """Running requests are ended by `abort`, finished by `wait`, and frozen by `keep`."""
        control = await control_of(query)
        await control.change(Pause(query.mode, query.clear_cache))
        return {"status": "paused"}

    @router.post("/resume")
    async def resume(query: Annotated[ModelQuery, Query()]) -> Json:
        control = await control_of(query)
        await control.change(Resume())
        return {"status": "resumed"}

    @router.post("/sleep")
    async def sleep(query: Annotated[SleepQuery, Query()]) -> Json:
        """Free the KV cache. Level 1 moves the weights to the host, and level 2 discards them."""
        control = await control_of(query)
        await control.change(Sleep(query.level))
        return {"status": "sleeping", "level": query.level}

    @router.post("/wake_up")
    async def wake_up(query: Annotated[WakeQuery, Query()]) -> Json:
        control = await control_of(query)
        status = await control.change(Wake.of(query.tags))
        return {"status": "sleeping" if status.asleep else "awake", "tags": query.tags or None}

    @router.post("/reset_prefix_cache")
    async def reset_prefix_cache(query: Annotated[ModelQuery, Query()]) -> Json:
        control = await control_of(query)
        await control.reset_cache()
        return {"success": True}

    @router.get("/is_paused")
    async def is_paused(query: Annotated[ModelQuery, Query()]) -> Json:
        control = await control_of(query)
        status = await control.status()
        return {"is_paused": status.pause is not None}

    @router.get("/is_sleeping")
    async def is_sleeping(query: Annotated[ModelQuery, Query()]) -> Json:
        control = await control_of(query)
        status = await control.status()
        return {"is_sleeping": bool(status.asleep)}

    @router.get("/weight_info")
    async def weight_info(query: Annotated[ModelQuery, Query()]) -> Json:
        control = await control_of(query)
        status = await control.status()
        return {"weight_version": status.version.label}

    @router.get("/server_info")
    async def server_info(query: Annotated[InfoQuery, Query()]) -> Json:
        """The part of vLLM's configuration that trainers read."""
        model, _ = await find_trained(catalog, query.model)
        return {"vllm_config": await _vllm_config(model)}

    return router


async def find_trained(catalog: Catalog, name: str | None) -> tuple[Model, TrainerControl]:
    target = await catalog.find(name)
    if target.adapter is not None:
        raise InvalidRequestError("model", f"{name!r} is an adapter; name {target.model.name!r}")
    if target.model.control is None:
        raise InvalidRequestError("model", f"{name!r} is served without enable_rl")
    return target.model, target.model.control


async def _vllm_config(model: Model) -> dict[str, Any]:
    builder = await model.request_builder()
    engine = model.engine_config
    lora = {"max_loras": engine.max_loras, "max_lora_rank": engine.max_lora_rank}
    return {
        "model_config": {
            "served_model_name": model.name,
            "dtype": f"torch.{builder.limits.dtype}",
            "max_model_len": builder.limits.max_model_len,
            "quantization": engine.quantization,
            "logprobs_mode": model.logprobs_mode,
            "return_sampling_mask": False,
        },
        "lora_config": lora if engine.enable_lora else None,
        "parallel_config": {
            "tensor_parallel_size": engine.tensor_parallel_size,
            # With more, TRL would take an adapter to reach only one replica. Ours reach all.
            "data_parallel_size": 1,
        },
        "weight_transfer_config": None,  # that is NCCL's
    }
