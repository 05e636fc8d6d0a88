"""The engine's costs besides the model's arithmetic."""

import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from random import Random
from statistics import median
from typing import Any

import psutil

from octavo.bench.comparison import fresh_process, peak_resident_bytes
from octavo.bench.setting import Setting
from octavo.bench.timing import seconds_of
from octavo.bench.workloads import DECODER, WORKLOADS, Job
from octavo.engine.errors import EngineError
from octavo.engine.limits import Limits
from octavo.engine.request import Request
from octavo.engine.sampling_params import SamplingParams
from octavo.engine.scheduling.scheduler import Scheduler
from octavo.engine.step import StepResult

_BLOCK_SIZE = 16
_VOCAB_SIZE = 50_000
_NUM_DECODING = 256
_BACKLOGS = [(1000, 20_000), (10_000, 20_000), (1000, 200_000)]  # waiting requests, cached blocks
_GROWTH = [(48, 32), (480, 32), (1, 800), (1, 8000)]  # prompts, and the tokens of each
_SAMPLING: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0, "detokenize": False},
    "sampled": {"top_p": 0.9, "logprobs": 5},
}
# Each exits at its first token, without the time that a clean exit takes.
_FIRST_TOKEN_PROGRAMS = {
    "octavo": """
import os, sys
from octavo import LLM, SamplingParams
LLM(sys.argv[1]).generate("Hi", SamplingParams(max_tokens=1), use_tqdm=False)
os._exit(0)
""",
    "transformers": """
import os, sys
from transformers import AutoModelForCausalLM, AutoTokenizer
inputs = AutoTokenizer.from_pretrained(sys.argv[1])("Hi", return_tensors="pt")
AutoModelForCausalLM.from_pretrained(sys.argv[1]).generate(**inputs, max_new_tokens=1)
os._exit(0)
""",
}


def scheduler(repeats: int = 40) -> Iterator[str]:
    """A step without a model. Each time spans a block, so that taking and publishing is in it."""
    schedulers = {backlog: _decoding_scheduler(*backlog) for backlog in _BACKLOGS}
    times = defaultdict(list)
    for _ in range(repeats):
        for backlog, each in schedulers.items():
            start = time.perf_counter()
            for _ in range(_BLOCK_SIZE):
                _step(each)
            times[backlog].append((time.perf_counter() - start) / _BLOCK_SIZE)
    for (num_waiting, num_cached), seconds in times.items():
        step_ms = 1000 * median(seconds)
        yield f"{num_waiting:,} waiting, {num_cached:,} cached blocks: {step_ms:.2f} ms a step"


def sampling(model: str = DECODER, repeats: int = 4, seed: int = 1) -> Iterator[str]:
    """`mixed` with top-p, logprobs and text, against greedy ids."""
    from octavo.api.llm import LLM

    jobs = WORKLOADS["mixed"].jobs(Random(seed))
    prompts = [job.prompt for job in jobs]
    kinds = list(_SAMPLING)
    times = defaultdict(list)
    with LLM(model) as llm:
        for _ in range(repeats):
            for kind in kinds:
                params = [
                    SamplingParams(max_tokens=job.new_tokens, ignore_eos=True, **_SAMPLING[kind])
                    for job in jobs
                ]
                generate = partial(llm.generate, prompts, params, use_tqdm=False)
                llm.reset_prefix_cache()
                times[kind].append(seconds_of(generate))
            kinds.reverse()  # so that a drift in the machine's speed favours neither
    greedy_s = median(times["greedy"])
    sampled_s = median(times["sampled"])
    yield f"greedy ids {greedy_s:.2f} s, sampled {sampled_s:.2f} s: {sampled_s / greedy_s - 1:+.1%}"


def growth(model: str = DECODER, seed: int = 1) -> Iterator[str]:
    """Time and memory for ten times the prompts, and for a prompt ten times as long."""
    rng = Random(seed)
    for count, length in _GROWTH:
        jobs = [Job(rng.choices(range(100, 30_000), k=length), 8) for _ in range(count)]
        with fresh_process() as process:
            seconds, added_bytes = process.submit(_seconds_and_added_bytes, model, jobs).result()
        added = f"{added_bytes / 1e6:.0f} MB more"
        yield f"{count} prompts of {length:,} tokens: {seconds:.1f} s, {added}"


def startup(model: str = "openai-community/gpt2", repeats: int = 3) -> Iterator[str]:
    """From the start of a process to its first token."""
    times = defaultdict(list)
    for _ in range(repeats):
        for name, program in _FIRST_TOKEN_PROGRAMS.items():
            times[name].append(seconds_of(partial(_run_program, program, model)))
    for name, seconds in times.items():
        yield f"{name}: {median(seconds):.2f} s"


def _decoding_scheduler(num_waiting: int, num_cached: int) -> Scheduler:
    """Its sequences decode in a full cache, so that each new block evicts one."""
    limits = Limits(
        vocab_size=_VOCAB_SIZE,
        max_model_len=4096,
        max_logprobs=20,
        block_size=_BLOCK_SIZE,
        num_kv_blocks=num_cached + 8 * _NUM_DECODING,
        eos_token_ids=[0],
    )
    new = Scheduler(limits, max_num_seqs=_NUM_DECODING, token_budget=2**16, prefix_caching=True)
    rng = Random(0)

    def add(request_id: str, length: int, max_tokens: int) -> None:
        prompt = rng.choices(range(1, _VOCAB_SIZE), k=length)
        new.add(Request(request_id, prompt, SamplingParams(max_tokens=max_tokens), seed=0))

    blocks_per_prompt = 64
    for index in range(limits.num_kv_blocks // blocks_per_prompt):
        add(f"cached {index}", blocks_per_prompt * _BLOCK_SIZE, max_tokens=1)
    while new.has_work:
        _step(new)
    for index in range(_NUM_DECODING + num_waiting):
        add(str(index), rng.randint(16, 64), max_tokens=2000)
    _step(new)
    return new


def _step(scheduler: Scheduler) -> None:
    plan = scheduler.plan()
    assert plan is not None
    num_samples = int(plan.spans.samples.sum())
    scheduler.retire(StepResult([1] * num_samples, None, None))


def _seconds_and_added_bytes(model: str, jobs: list[Job]) -> tuple[float, int]:
    from octavo.bench.engines import load

    run = load("octavo", model, Setting())
    before = psutil.Process().memory_info().rss
    seconds = run(jobs).seconds
    return seconds, peak_resident_bytes() - before


def _run_program(program: str, model: str) -> None:
    result = subprocess.run([sys.executable, "-c", program, model], capture_output=True, text=True)
    if result.returncode != 0:
        last_line = result.stderr.strip().rpartition("\n")[2]
        raise EngineError(f"{model} gave no first token: {last_line}")
