"""The errors that users see."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self, TypeVar

T = TypeVar("T")


class ConfigError(ValueError):
    """The engine cannot start with these options, or cannot take this checkpoint."""


class InvalidRequestError(ValueError):
    """A request was refused before any work started.

    `param` names the field at fault, and `index` the entry, if the call had several.
    """

    def __init__(self, param: str, problem: str) -> None:
        super().__init__(param, problem)
        self.param = param
        self.problem = problem
        self.index: int | None = None

    def __str__(self) -> str:
        where = "" if self.index is None else f" (entry {self.index} of the batch)"
        return f"{self.param} {self.problem}{where}"


class ContextLengthError(InvalidRequestError):
    """A prompt, or a prompt and its output, would not fit in the context."""

    @classmethod
    def of(cls, param: str, problem: str, max_model_len: int) -> Self:
        # OpenAI's words, which LangChain and LiteLLM look for.
        limit = f"This model's maximum context length is {max_model_len} tokens (max_model_len)"
        return cls(param, f"{problem}. {limit}")


class EngineError(RuntimeError):
    """A request that was accepted could not be finished."""


class UnavailableError(EngineError):
    """Nothing is wrong with the request, and it may succeed later."""


class WeightsChangedError(UnavailableError):
    """The request was to be resumed, but the weights that began it are gone."""


class EngineLostError(EngineError):
    """The engine failed, froze or was closed. `accepted` says if it had taken this request."""

    def __init__(self, reason: str, accepted: bool = True) -> None:
        super().__init__(reason, accepted)
        self.accepted = accepted

    def __str__(self) -> str:
        return str(self.args[0])


def redacted(text: object, uri: str) -> str:
    """`text` without the parts of `uri` that can hold a secret: the user and the query."""
    shown = str(text)
    for secret in re.findall(r"(?<=://).+(?=@)|(?<=\?).+", uri, re.DOTALL):
        shown = shown.replace(secret, "***")
    return shown


def for_each(build: Callable[..., T], *columns: Sequence[Any]) -> list[T]:
    """Like `map`, but a refusal says which of several entries it is about."""
    results = []
    for index, arguments in enumerate(zip(*columns, strict=True)):
        with about_entry(index, len(columns[0])):
            results.append(build(*arguments))
    return results


@contextmanager
def about_entry(index: int, num_entries: int) -> Iterator[None]:
    """Marks a refusal with `index`, unless the call has only one entry."""
    try:
        yield
    except InvalidRequestError as error:
        error.index = index if num_entries > 1 else None
        raise
