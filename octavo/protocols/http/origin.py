"""The fields and headers that say whose a call is, and how urgent."""

import reprlib
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from octavo.calls.origin import PRIORITIES, Origin, as_priority
from octavo.engine.errors import InvalidRequestError
from octavo.protocols.http.fields import NOT_BOOLEAN, Body


def as_name(given: Any) -> str | None:
    """Clients send numbers as well, and no label is worth refusing a call for."""
    return given if isinstance(given, str | None) else reprlib.repr(given)


Name = Annotated[str | None, BeforeValidator(as_name)]
Priority = Annotated[int, Field(ge=PRIORITIES[0], le=PRIORITIES[-1]), NOT_BOOLEAN]


class CallBody(Body):
    """Of a route that runs the model."""

    priority: Priority | None = None
    user: Name = None
    session_id: Name = None
    prompt_cache_key: Name = None

    def read_headers(self, headers: Mapping[str, str]) -> None:
        """They override the body, so that a proxy can set them."""
        self.session_id = headers.get("x-session-id") or self.session_id
        priority = headers.get("x-vllm-priority")
        if priority:
            try:
                self.priority = as_priority(int(priority))
            except (ValueError, InvalidRequestError):
                problem = f"must be an integer of 32 bits, got {reprlib.repr(priority)}"
                raise InvalidRequestError("X-Vllm-Priority", problem) from None

    def origin(self) -> Origin:
        return Origin.of(self.priority, self._user(), self.session_id or self.prompt_cache_key)

    def _user(self) -> str | None:
        return self.user
