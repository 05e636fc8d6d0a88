"""What all request bodies share, so that none can hold up the gateway."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field

T = TypeVar("T")


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number, not true or false")
    return value


NOT_BOOLEAN = BeforeValidator(_not_boolean)
Integer = Annotated[int, NOT_BOOLEAN]
Number = Annotated[float, NOT_BOOLEAN]
Many = Annotated[list[T], Field(fail_fast=True)]  # or each bad element would get an error
Row = Annotated[Many[T], AfterValidator(lambda row: row)]  # a call into Python lets threads switch

_WAITING_FOR_SANDBOX = ThreadPoolExecutor(8)  # or they would use up the threads of all others


class Body(BaseModel):
    model: str | None = None

    @property
    def num_prompts(self) -> int:
        """The least number of requests that it needs."""
        return 1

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
