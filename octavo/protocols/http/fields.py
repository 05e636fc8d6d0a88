"""The base of all request bodies, and field types whose validation cannot stall the gateway."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field

from octavo.engine.sampling_params import LogprobsMode

T = TypeVar("T")


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number, not true or false")
    return value


NOT_BOOLEAN = BeforeValidator(_not_boolean)
Integer = Annotated[int, NOT_BOOLEAN]
Number = Annotated[float, NOT_BOOLEAN]
# Stops at the first bad element, instead of building an error for each.
Many = Annotated[list[T], Field(fail_fast=True)]
# An inner list. pydantic holds the GIL throughout, unless a validator calls back into Python.
Row = Annotated[Many[T], AfterValidator(lambda row: row)]

# Threads that wait for the sandbox have their own pool, so they cannot exhaust the default one.
_SANDBOX_THREADS = ThreadPoolExecutor(8)


class Body(BaseModel):
    model: str | None = None

    @property
    def num_prompts(self) -> int:
        """A lower bound on its requests, known before tokenizing."""
        return 1

    @property
    def needs_sandbox(self) -> bool:
        return False

    def default_logprobs_mode(self, mode: LogprobsMode) -> None:
        """Take the server's, if this body samples and names none."""

    async def off_the_loop(self, work: Callable[[], T]) -> T:
        """Run `work` on a thread, so that a long prompt or large schema stalls no other stream."""
        threads = _SANDBOX_THREADS if self.needs_sandbox else None
        return await asyncio.get_running_loop().run_in_executor(threads, work)


def example(**body: Any) -> dict[str, Any]:
    """For `/docs`. Without it, the form would be filled with a made-up value for every field."""
    return {"examples": [body]}


def or_text(as_item: Callable[[str], dict[str, Any]]) -> BeforeValidator:
    """For a list of objects, where plain text stands for one of them."""
    return BeforeValidator(
        lambda given: [as_item(given)] if isinstance(given, str) else given,
        json_schema_input_type=str | list[dict[str, Any]],
    )
