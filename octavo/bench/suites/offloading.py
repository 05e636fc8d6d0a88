"""The host KV tier, under prefixes that are four times what the KV cache holds."""

import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from random import Random

import numpy as np

from octavo.api.llm import LLM
from octavo.bench.engines import greedy
from octavo.bench.workloads import DECODER, random_tokens
from octavo.calls.outputs import RequestOutput
from octavo.engine.sampling_params import SamplingParams

_NUM_PREFIXES = 16
_PREFIX_LENGTH = 512
_TAIL_LENGTH = 16
_BLOCK_SIZE = 16
_HOST_GIB = 1
_TASKS = {
    "generating 8 tokens": replace(greedy(8), logprobs=0),
    "scoring": SamplingParams(max_tokens=0, prompt_logprobs=0),
}


def offloading(model: str = DECODER, requests: int = 96, seed: int = 0) -> Iterator[str]:
    """Both caches begin empty, so the time includes computing every prefix once."""
    rng = Random(seed)
    prefixes = [random_tokens(rng, _PREFIX_LENGTH) for _ in range(_NUM_PREFIXES)]
    prompts = [rng.choice(prefixes) + random_tokens(rng, _TAIL_LENGTH) for _ in range(requests)]
    num_blocks = _NUM_PREFIXES * _PREFIX_LENGTH // _BLOCK_SIZE // 4
    start = partial(LLM, model, block_size=_BLOCK_SIZE, num_kv_blocks=num_blocks)
    with start() as plain, start(kv_offloading_size=_HOST_GIB) as tiered:
        for name, params in _TASKS.items():
            before, expected = _run(plain, prompts, params)
            after, outputs = _run(tiered, prompts, params)
            pairs = list(zip(expected, outputs, strict=True))
            num_same = sum(a.outputs[0].token_ids == b.outputs[0].token_ids for a, b in pairs)
            gap = max(np.abs(_logprobs(a) - _logprobs(b)).max() for a, b in pairs)
            yield (
                f"{name}: {before:.1f} s without and {after:.1f} s with, {before / after:.2f}x;"
                f" {_cached_share(expected):.0%} and {_cached_share(outputs):.0%} cached;"
                f" {num_same} of {requests} outputs are the same, and logprobs differ by {gap:.2g}"
            )


def _run(
    llm: LLM, prompts: list[list[int]], params: SamplingParams
) -> tuple[float, list[RequestOutput]]:
    llm.reset_prefix_cache()
    start = time.perf_counter()
    outputs = llm.generate(prompts, params, use_tqdm=False)
    return time.perf_counter() - start, outputs


def _logprobs(output: RequestOutput) -> np.ndarray:
    if output.prompt_logprobs is not None:
        return output.prompt_logprobs.arrays.logprobs[1:]
    assert output.outputs[0].logprobs is not None
    return output.outputs[0].logprobs.arrays.logprobs


def _cached_share(outputs: list[RequestOutput]) -> float:
    num_cached = sum(output.num_cached_tokens for output in outputs)
    return num_cached / sum(len(output.prompt_token_ids) for output in outputs)
