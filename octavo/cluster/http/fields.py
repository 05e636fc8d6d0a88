"""What all request bodies share, so that none can hold up the gateway."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, Field, model_validator

T = TypeVar("T")

Many = Annotated[list[T], Field(fail_fast=True)]  # or each bad element would get an error

_MAX_FIELDS = 128
_WAITING_FOR_SANDBOX = ThreadPoolExecutor(8)  # or they would use up the threads of all others


class Body(BaseModel):
    model: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _count_fields(cls, content: Any) -> Any:
        if isinstance(content, dict) and len(content) > _MAX_FIELDS:
            raise ValueError(f"the body has more than {_MAX_FIELDS} fields")
        return content

    @property
    def needs_sandbox(self) -> bool:
        return False

    async def off_the_loop(self, work: Callable[[], T]) -> T:
        """So that a long prompt or a large schema does not stall other streams."""
        threads = _WAITING_FOR_SANDBOX if self.needs_sandbox else None
        return await asyncio.get_running_loop().run_in_executor(threads, work)


def example(**body: Any) -> dict[str, Any]:
    """For `/docs`. Without it, the form would be filled with a made-up value for every field."""
    return {"examples": [body]}
