"""Every error in OpenAI's shape, with the field at fault in `param`."""

import json
import logging
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from octavo.cluster.errors import OverloadedError, UnavailableError, UnknownModelError
from octavo.engine.errors import EngineError, InvalidRequestError

logger = logging.getLogger("ray.serve")


def error_response(error: Exception) -> Response:
    status, content = describe_error(error)
    headers = error.headers if isinstance(error, HTTPException) else None
    if isinstance(error, OverloadedError | UnavailableError):
        headers = {"Retry-After": "1"}
    return Response(json.dumps(content), status, headers, media_type="application/json")


def handle_errors(app: FastAPI) -> None:
    async def respond(_: Request, error: Exception) -> Response:
        return error_response(error)

    for kind in (
        InvalidRequestError,
        RequestValidationError,
        EngineError,
        HTTPException,
        Exception,
    ):
        app.add_exception_handler(kind, respond)


def describe_error(error: Exception) -> tuple[int, dict[str, Any]]:
    match error:
        case UnknownModelError():
            return _error(404, str(error), error.param, code="model_not_found")
        case InvalidRequestError():
            return _error(400, str(error), error.param)
        case RequestValidationError():
            return _error(400, *_explain(error))
        case HTTPException():
            code = "invalid_api_key" if error.status_code == 401 else None
            return _error(error.status_code, error.detail, code=code)
        case OverloadedError():
            return _error(429, str(error), code="rate_limit_exceeded")
        case EngineError():
            return _error(503 if isinstance(error, UnavailableError) else 500, str(error))
    logger.error("Unexpected error in a request.", exc_info=error)
    return _error(500, "internal error; the gateway's log has the details")


def _explain(error: RequestValidationError) -> tuple[str, str | None]:
    problems = error.errors()
    _, *path = problems[0]["loc"]
    if problems[0]["type"] == "json_invalid":
        return (
            f"the body is not valid JSON: {problems[0]['ctx']['error']} at character {path[0]}",
            None,
        )
    if not path and problems[0]["type"] == "value_error":
        return problems[0]["msg"].removeprefix("Value error, "), None
    if not path:
        return "the body must be a JSON object, sent with Content-Type: application/json", None
    if path[1:] == ["str"] and path[0] not in (
        "stop",
        "guided_json",
    ):  # one problem per alternative
        return f"{path[0]} must be a string, a list of token ids, or a list of either", path[0]
    return f"{'.'.join(map(str, path))}: {problems[0]['msg']}", str(path[0])


def _error(
    status: int, message: str, param: str | None = None, code: str | None = None
) -> tuple[int, dict[str, Any]]:
    kind = "invalid_request_error" if status < 500 else "server_error"
    kind = "rate_limit_error" if status == 429 else kind
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}
