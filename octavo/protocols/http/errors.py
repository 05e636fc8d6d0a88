"""Every error in OpenAI's shape, with the field at fault in `param`; or in Anthropic's."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Scope

from octavo.calls.errors import (
    BodyError,
    DrainingError,
    NonRetryableError,
    OverloadedError,
    UnknownModelError,
)
from octavo.engine.errors import (
    ConfigError,
    ContextLengthError,
    EngineError,
    InvalidRequestError,
    UnavailableError,
)

logger = logging.getLogger("ray.serve")

# Fields that also take a string or something else, but are not prompts.
_OTHER_STRING_UNIONS = ("stop", "guided_json")
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def error_response(error: Exception, scope: Scope) -> Response:
    is_anthropic = route_path(scope).startswith("/v1/messages")
    status, content = describe_for_anthropic(error) if is_anthropic else describe_error(error)
    return Response(json.dumps(content), status, _headers(error), media_type="application/json")


def route_path(scope: Scope) -> str:
    path: str = scope["path"].removeprefix(scope["root_path"])
    return path


def _headers(error: Exception) -> Mapping[str, str] | None:
    """OpenAI's clients repeat a call after any 429 or 5xx, unless `x-should-retry` says no."""
    match error:
        case HTTPException():
            return error.headers
        case OverloadedError():
            return {"Retry-After": str(error.retry_after_s)}
        case DrainingError():  # a new connection may reach another server
            return {"Retry-After": "1", "Connection": "close"}
        case UnavailableError() if not isinstance(error, NonRetryableError):
            return {"Retry-After": "1"}  # the next call waits for a replica itself
        case EngineError():
            return {"x-should-retry": "false"}
    return None


def handle_errors(app: FastAPI) -> None:
    async def respond(request: Request, error: Exception) -> Response:
        return error_response(error, request.scope)

    for kind in (
        BodyError,
        ClientDisconnect,
        ConfigError,
        InvalidRequestError,
        RequestValidationError,
        EngineError,
        HTTPException,
        Exception,
    ):
        app.add_exception_handler(kind, respond)


def describe_error(error: Exception) -> tuple[int, dict[str, Any]]:
    """The HTTP status and the body."""
    match error:
        case UnknownModelError():
            return _error(404, str(error), error.param, code="model_not_found")
        case ContextLengthError():
            return _error(400, str(error), error.param, code="context_length_exceeded")
        case BodyError() | ConfigError():
            return _error(400, str(error))
        case ClientDisconnect():  # nobody reads this, but it is no fault of ours to log
            return _error(400, "the client left before the end of its body")
        case InvalidRequestError():
            return _error(400, str(error), error.param)
        case RequestValidationError():
            message, param = _explain(error)
            return _error(400, message, param)
        case HTTPException():
            code = "invalid_api_key" if error.status_code == 401 else None
            return _error(error.status_code, error.detail, code=code)
        case OverloadedError():
            return _error(429, str(error), code="rate_limit_exceeded")
        case UnavailableError():
            return _error(503, str(error))
        case EngineError():
            return _error(500, str(error))
    logger.error("Unexpected error in a request.", exc_info=error)
    return _error(500, "internal error; the gateway's log has the details")


def describe_for_anthropic(error: Exception) -> tuple[int, dict[str, Any]]:
    status, content = describe_error(error)
    kind = _ANTHROPIC_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    details = {"type": kind, "message": content["error"]["message"]}
    return status, {"type": "error", "error": details}


def _explain(error: RequestValidationError) -> tuple[str, str | None]:
    """The message and the field of pydantic's first complaint."""
    problem = error.errors()[0]
    location = problem["loc"]
    if len(location) > 1 and location[0] == "query":
        location = location[1:]
    param, *path = location
    # For a union, pydantic complains once per alternative, and "not a string" alone would mislead.
    if path == ["str"] and param not in _OTHER_STRING_UNIONS:
        return f"{param} must be a string, a list of token ids, or a list of either", param
    where = ".".join(str(part)[:200] for part in location)
    reason = problem["msg"].removeprefix("Value error, ")
    return f"{where}: {reason}", str(param)


def _error(
    status: int, message: str, param: str | None = None, code: str | None = None
) -> tuple[int, dict[str, Any]]:
    if status == 429:
        kind = "rate_limit_error"
    elif status < 500:
        kind = "invalid_request_error"
    else:
        kind = "server_error"
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}
