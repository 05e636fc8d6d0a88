"""From the arguments of `embed`, `classify`, `score` and `encode` to their jobs."""

from collections.abc import AsyncIterator, Callable, Coroutine, Generator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from octavo.api.arguments import OneOrManyLoras, adapter_per_prompt, as_prompts, one_per_prompt
from octavo.calls.pooling import PoolingPlanner, pair_up
from octavo.calls.pooling_jobs import PoolingJob
from octavo.calls.pooling_outputs import PoolingParams
from octavo.engine.errors import for_each
from octavo.engine.pooling import PoolingTask

T = TypeVar("T")
OneOrManyPoolingParams = PoolingParams | Sequence[PoolingParams] | None


class AwaitableList(Generic[T]):
    """For `await`, or for `async for`."""

    def __init__(self, run: Callable[[], Coroutine[Any, Any, list[T]]]) -> None:
        self._run = run

    def __await__(self) -> Generator[Any, None, list[T]]:
        return self._run().__await__()

    async def __aiter__(self) -> AsyncIterator[T]:
        for item in await self._run():
            yield item


class PoolingOptions(NamedTuple):
    """As the caller gave them."""

    params: OneOrManyPoolingParams
    truncation: int | None
    loras: OneOrManyLoras


def prompt_jobs(
    planner: PoolingPlanner,
    task: PoolingTask | None,
    prompts: Any,
    options: PoolingOptions,
) -> list[PoolingJob]:
    inputs = as_prompts(prompts)
    planner.tokenize_ahead(inputs)
    adapters = adapter_per_prompt(options.loras, len(inputs))
    each_params = _params_of_each(options, len(inputs))
    return for_each(partial(planner.job, task), inputs, each_params, adapters)


def pair_jobs(
    planner: PoolingPlanner,
    texts: Mapping[str, Any],
    options: PoolingOptions,
) -> list[PoolingJob]:
    pairs = pair_up({name: as_prompts(given) for name, given in texts.items()})
    planner.tokenize_ahead(text for pair in pairs for text in pair.values())
    adapters = adapter_per_prompt(options.loras, len(pairs))
    return for_each(planner.pair, pairs, _params_of_each(options, len(pairs)), adapters)


def _params_of_each(options: PoolingOptions, count: int) -> Sequence[Any]:
    given, truncation, _ = options
    params = one_per_prompt("pooling_params", PoolingParams() if given is None else given, count)
    if truncation is None:
        return params
    return [
        replace(each, truncate_prompt_tokens=truncation) if type(each) is PoolingParams else each
        for each in params
    ]
