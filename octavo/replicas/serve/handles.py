"""Calls through Serve's handles, to replicas and to coordinators."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import Context
from typing import Any

from grpc import RpcError
from ray.exceptions import RayError, RayTaskError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

LOSSES = (RayError, RayServeException, RpcError, TimeoutError)


@contextmanager
def calling(handle: DeploymentHandle, *arguments: Any, **options: Any) -> Iterator[Any]:
    """Cancels the call on an error: merely dropping it would leave the replica working.

    Serve's router takes a call's id for unique, and spins for minutes if two share one. A call
    would inherit the id of the HTTP request, but in an empty context it gets its own.
    """
    response = Context().run(handle.remote, *arguments, **options)
    try:
        yield response
    except BaseException:
        response.cancel()
        raise


def cause_of(error: Exception) -> BaseException:
    """What the other side raised, without Ray's wrapper."""
    return error.cause if isinstance(error, RayTaskError) else error
