"""Calls to a model's coordinator, from gateways and replicas."""

import asyncio
from typing import Any

from ray.serve.handle import DeploymentHandle

from octavo.engine.errors import ConfigError, UnavailableError
from octavo.replicas.serve import ray_internals
from octavo.replicas.serve.handles import LOSSES, calling, cause_of


class Link:
    def __init__(self, handle: DeploymentHandle) -> None:
        self._handle = handle

    async def call(self, method: str, *arguments: Any, timeout_s: float | None = None) -> Any:
        """Raises the coordinator's refusal, or `UnavailableError` if it has not answered."""
        handle = ray_internals.unary_handle(self._handle, method)
        try:
            with calling(handle, *arguments) as response:
                async with asyncio.timeout(timeout_s):
                    return await response
        except LOSSES as error:
            cause = cause_of(error)
            if isinstance(cause, ConfigError | UnavailableError):
                raise cause from None
            raise UnavailableError(
                f"the model's coordinator did not answer ({type(cause).__name__}), so the outcome"
                " is unknown"
            ) from error
