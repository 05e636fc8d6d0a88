"""What beams and drafts gain, and what LoRA costs."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from random import Random
from statistics import median
from typing import Any

import torch

from octavo.api.beam_search import BeamSearchParams
from octavo.api.llm import LLM
from octavo.bench.baselines import load_transformers
from octavo.bench.engines import greedy
from octavo.bench.workloads import DECODER, WORKLOADS, Job
from octavo.calls.lora import LoRARequest

_BEAM_WIDTH = 4
_BEAM_TOKENS = 32
_DRAFT_TOKENS = 64
_NUM_ADAPTERS = 4
_LORA_RANK = 16


@dataclass
class _Side:
    """One of the two things that are compared."""

    run: Callable[[], Any]
    times: list[float] = field(default_factory=list)
    result: Any = None


def features(model: str = DECODER, repeats: int = 3, seed: int = 0) -> Iterator[str]:
    baseline = load_transformers(model, "float32")
    baseline.generation_config.eos_token_id = None
    rng = Random(seed)
    prompts = [rng.choices(range(100, 30_000), k=32) for _ in range(16)]
    with LLM(model, dtype="float32", device="cpu") as llm:
        yield from _beams(llm, baseline, prompts, repeats)
        yield _draft(llm, prompts[0], repeats)
        yield _adapters(llm, baseline, WORKLOADS["mixed"].jobs(Random(seed)), repeats)


def _beams(llm: LLM, baseline: Any, prompts: list[list[int]], repeats: int) -> Iterator[str]:
    def search() -> list[list[int]]:
        params = BeamSearchParams(_BEAM_WIDTH, _BEAM_TOKENS, ignore_eos=True)
        return [found.sequences[0].tokens for found in llm.beam_search(prompts, params)]

    def search_with_baseline() -> Any:
        inputs = torch.tensor(prompts)
        best_beams = baseline.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            num_beams=_BEAM_WIDTH,
            max_new_tokens=_BEAM_TOKENS,
            do_sample=False,
            pad_token_id=0,
        )
        return best_beams.tolist()

    ours = _Side(search)
    theirs = _Side(search_with_baseline)
    times = _time_in_turns(llm, ours, theirs, repeats)
    yield f"{len(prompts)} requests of {_BEAM_WIDTH} beams, against transformers: {times}"
    agreeing = [a for a, b in zip(ours.result, theirs.result, strict=True) if a == b]
    yield f"  {len(agreeing)} of {len(prompts)} best beams agree"


def _draft(llm: LLM, prompt: list[int], repeats: int) -> str:
    def generate(draft: list[int]) -> list[int]:
        drafted_prompt = {"prompt_token_ids": prompt, "draft_token_ids": draft}
        [output] = llm.generate(drafted_prompt, greedy(_DRAFT_TOKENS), use_tqdm=False)
        return output.outputs[0].token_ids

    correct_draft = generate([])
    with_draft = _Side(partial(generate, correct_draft))
    without = _Side(partial(generate, []))
    times = _time_in_turns(llm, with_draft, without, repeats)
    return f"A correct draft of {_DRAFT_TOKENS} tokens, against none: {times}"


def _adapters(llm: LLM, baseline: Any, jobs: list[Job], repeats: int) -> str:
    def generate(loras: list[LoRARequest] | None) -> None:
        params = [greedy(job.new_tokens) for job in jobs]
        llm.generate([job.prompt for job in jobs], params, lora_request=loras, use_tqdm=False)

    adapters = [_random_adapter(str(index), baseline) for index in range(_NUM_ADAPTERS)]
    loras = [adapters[index % _NUM_ADAPTERS] for index in range(len(jobs))]
    with_adapters = _Side(partial(generate, loras))
    without = _Side(partial(generate, None))
    times = _time_in_turns(llm, with_adapters, without, repeats)
    return f"`mixed` over {_NUM_ADAPTERS} adapters, against none: {times}"


def _random_adapter(name: str, baseline: Any) -> LoRARequest:
    """On every projection."""
    tensors = {}
    for path, module in baseline.model.named_modules(prefix="model"):
        if isinstance(module, torch.nn.Linear):
            tensors[f"{path}.lora_A.weight"] = torch.randn(_LORA_RANK, module.in_features) / 100
            tensors[f"{path}.lora_B.weight"] = torch.randn(module.out_features, _LORA_RANK) / 100
    return LoRARequest(name, lora_tensors=tensors, lora_config={"lora_alpha": _LORA_RANK})


def _time_in_turns(llm: LLM, first: _Side, second: _Side, repeats: int) -> str:
    """Runs each from an empty cache, and describes their median times."""
    for _ in range(repeats):
        for side in (first, second):
            llm.reset_prefix_cache()
            start = time.perf_counter()
            side.result = side.run()
            side.times.append(time.perf_counter() - start)
    first_s = median(first.times)
    second_s = median(second.times)
    return f"{first_s:.2f} s against {second_s:.2f} s, {second_s / first_s:.2f}x"
