"""A draft model: what it gains on real prompts, and what it costs where it cannot help."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from random import Random
from statistics import median

import torch

from octavo.api.llm import LLM
from octavo.bench.engines import greedy
from octavo.bench.workloads import WORKLOADS
from octavo.calls.outputs import CompletionOutput
from octavo.engine.loading.dummy import dummy_weights
from octavo.engine.loading.table import write
from octavo.engine.sampling_params import SamplingParams

_TARGET = "HuggingFaceTB/SmolLM2-360M"
_DRAFT = "HuggingFaceTB/SmolLM2-135M"
_PROMPTS = [
    "The history of the printing press begins in",
    'def is_prime(n):\n    """Return whether n is a prime number."""\n',
    "Question: A train travels 180 km in 2 hours. How far does it go in 5 hours?\nAnswer:",
    "Dear Ms. Okafor,\n\nThank you for your letter about the delayed shipment.",
    "Photosynthesis is the process by which",
    "The old lighthouse keeper had not spoken to anyone in weeks, until",
    "To make a simple tomato soup, you will need the following ingredients:",
    "In SQL, the difference between an inner join and a left join is",
]
_GREEDY = SamplingParams(temperature=0, max_tokens=128, ignore_eos=True)
_SEEDED = replace(_GREEDY, temperature=0.7, top_p=0.95, seed=0)

Work = Callable[[LLM], list[CompletionOutput]]


def drafts(model: str = _TARGET, repeats: int = 3, seed: int = 0) -> Iterator[str]:
    """`model` must have SmolLM2's vocabulary."""
    start = partial(LLM, model, device="cpu")
    speculation = {"model": _DRAFT, "quantization": "int8"}
    with start() as plain, start(speculative_config=speculation) as drafting:
        compare = partial(_compare, plain, drafting, repeats)
        yield compare("greedy, one at a time", partial(_one_at_a_time, _GREEDY))
        yield compare("seeded, one at a time", partial(_one_at_a_time, _SEEDED))
        for count in (2, 3, 4):
            yield compare(f"greedy, {count} at once", partial(_at_once, _PROMPTS[:count]))
        yield compare("greedy, 48 at once", partial(_at_once, _numbered(48)))
        yield compare("`mixed`", partial(_mixed, seed))

        draft = drafting._engine.runner.draft
        assert draft is not None
        write(draft.weights, dummy_weights(draft.weights, torch.bfloat16, draft.device))
        yield compare("a draft model with random weights", partial(_one_at_a_time, _GREEDY))


def _compare(plain: LLM, drafting: LLM, repeats: int, name: str, work: Work) -> str:
    seconds: dict[LLM, list[float]] = {plain: [], drafting: []}
    outputs = {}
    for llm in [plain, drafting] * repeats:
        llm._engine.reset()  # which forgets prefixes, and how well drafts did
        start = time.perf_counter()
        outputs[llm] = work(llm)
        seconds[llm].append(time.perf_counter() - start)

    before, after = map(median, seconds.values())
    pairs = zip(outputs[plain], outputs[drafting], strict=True)
    num_same = sum(one.token_ids == other.token_ids for one, other in pairs)
    num_drafted = sum(output.num_draft_tokens for output in outputs[drafting])
    num_accepted = sum(output.num_accepted_tokens for output in outputs[drafting])
    return (
        f"{name}: {before:.2f} s without and {after:.2f} s with, {before / after:.2f}x;"
        f" {num_accepted} of {num_drafted} draft tokens accepted;"
        f" {num_same} of {len(outputs[plain])} outputs are the same"
    )


def _one_at_a_time(params: SamplingParams, llm: LLM) -> list[CompletionOutput]:
    return [llm.generate(prompt, params, use_tqdm=False)[0].outputs[0] for prompt in _PROMPTS]


def _at_once(prompts: list[str], llm: LLM) -> list[CompletionOutput]:
    return [result.outputs[0] for result in llm.generate(prompts, _GREEDY, use_tqdm=False)]


def _numbered(count: int) -> list[str]:
    return [f"{number}. {_PROMPTS[number % len(_PROMPTS)]}" for number in range(count)]


def _mixed(seed: int, llm: LLM) -> list[CompletionOutput]:
    jobs = WORKLOADS["mixed"].jobs(Random(seed))
    params = [greedy(job.new_tokens) for job in jobs]
    results = llm.generate([job.prompt for job in jobs], params, use_tqdm=False)
    return [result.outputs[0] for result in results]
