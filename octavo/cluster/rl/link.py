"""Calls to a model's coordinator, from gateways and replicas."""

import asyncio
from contextvars import Context
from typing import Any

from grpc import RpcError
from ray.exceptions import RayError, RayTaskError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from octavo.engine.errors import ConfigError, UnavailableError
from octavo.replicas.serve import ray_internals


class Link:
    def __init__(self, handle: DeploymentHandle) -> None:
        self._handle = handle

    async def call(self, method: str, *arguments: Any, timeout_s: float | None = None) -> Any:
        """Raises the coordinator's refusal, or `UnavailableError` if it has not answered."""
        handle = ray_internals.unary_handle(self._handle, method)
        response = Context().run(handle.remote, *arguments)  # so that it gets an id of its own
        try:
            async with asyncio.timeout(timeout_s):
                return await response
        except (RayError, RayServeException, RpcError, TimeoutError) as error:
            response.cancel()
            cause = error.cause if isinstance(error, RayTaskError) else error
            if isinstance(cause, ConfigError | UnavailableError):
                raise cause from None
            raise UnavailableError(
                f"the model's coordinator did not answer ({type(cause).__name__}), so the outcome"
                " is unknown"
            ) from error
