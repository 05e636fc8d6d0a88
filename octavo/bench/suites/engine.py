"""The engine's costs besides the model's arithmetic, for docs/performance.md.

python scripts/measure_engine.py host | sampling | growth | start
"""

import multiprocessing
import resource
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from random import Random
from statistics import median
from typing import Any

import psutil

from octavo import SamplingParams
from octavo.bench.workloads import WORKLOADS, Job
from octavo.engine.limits import Limits
from octavo.engine.request import Request
from octavo.engine.scheduling.scheduler import Scheduler
from octavo.engine.step import StepResult

MODEL = WORKLOADS["mixed"].model
FIRST_TOKEN = {
    "octavo": "from octavo import LLM, SamplingParams\n"
    "LLM('openai-community/gpt2').generate('Hi', SamplingParams(max_tokens=1), use_tqdm=False)",
    "transformers": "from transformers import AutoModelForCausalLM as M, AutoTokenizer as T\n"
    "inputs = T.from_pretrained('openai-community/gpt2')('Hi', return_tensors='pt')\n"
    "M.from_pretrained('openai-community/gpt2').generate(**inputs, max_new_tokens=1)",
}


def decoding_scheduler(num_waiting: int, num_cached: int) -> Scheduler:
    """256 sequences that decode in a full cache, so that each new block evicts one."""
    limits = Limits(50_000, 4096, 20, 16, num_cached + 256 * 8, [0])
    scheduler, rng = (
        Scheduler(limits, max_num_seqs=256, token_budget=2**16, prefix_caching=True),
        Random(0),
    )

    def add(name: str, length: int, max_tokens: int) -> None:
        prompt = rng.choices(range(1, 50_000), k=length)
        scheduler.add(Request(name, prompt, SamplingParams(max_tokens=max_tokens), 0))

    for index in range(limits.num_kv_blocks // 64):
        add(f"cached {index}", 1024, 1)
    while scheduler.has_work:
        step(scheduler)
    for index in range(256 + num_waiting):
        add(str(index), rng.randint(16, 64), 2000)
    step(scheduler)
    return scheduler


def step(scheduler: Scheduler) -> None:
    plan = scheduler.plan()
    assert plan is not None
    scheduler.retire(StepResult([1] * int(plan.spans.samples.sum()), None, None))


def host() -> None:
    """The mean of 16 steps, so that taking and publishing blocks is in it."""
    sizes = [(1000, 20_000), (10_000, 20_000), (1000, 200_000)]
    schedulers = {size: decoding_scheduler(*size) for size in sizes}
    times: dict[Any, list[float]] = {size: [] for size in sizes}
    for _ in range(40):
        for size, scheduler in schedulers.items():
            start = time.perf_counter()
            for _ in range(16):
                step(scheduler)
            times[size].append((time.perf_counter() - start) / 16)
    for (waiting, cached), own in times.items():
        print(f"{waiting:,} waiting, {cached:,} cached blocks: {1000 * median(own):.2f} ms a step")


def sampling() -> None:
    from octavo import LLM

    llm, jobs = LLM(MODEL), WORKLOADS["mixed"].jobs(Random(1))
    kinds: list[dict[str, Any]] = [
        {"temperature": 0, "detokenize": False},
        {"top_p": 0.9, "logprobs": 5},
    ]
    times: list[list[float]] = [[], []]
    for index in (0, 1, 1, 0) * 2:
        params = [
            SamplingParams(max_tokens=j.new_tokens, ignore_eos=True, **kinds[index]) for j in jobs
        ]
        llm.reset_prefix_cache()
        start = time.perf_counter()
        llm.generate([job.prompt for job in jobs], params, use_tqdm=False)
        times[index].append(time.perf_counter() - start)
    greedy, sampled = map(median, times)
    print(f"greedy ids {greedy:.2f} s, sampled {sampled:.2f} s: {sampled / greedy - 1:+.1%}")


def timed_jobs(jobs: list[Job]) -> tuple[float, float]:
    """Seconds, and the megabytes that they add."""
    from octavo.bench.baselines import load

    run = load("octavo", MODEL)
    before = psutil.Process().memory_info().rss
    seconds = run(jobs)[0]
    return seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before) / 1e6


def growth() -> None:
    rng = Random(1)
    for count, length in [(48, 32), (480, 32), (1, 800), (1, 8000)]:
        jobs = [Job(rng.choices(range(100, 30_000), k=length), 8) for _ in range(count)]
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            seconds, megabytes = pool.submit(timed_jobs, jobs).result()
        print(f"{count} prompts of {length:,} tokens: {seconds:.1f} s, {megabytes:.0f} MB more")


def start() -> None:
    times: dict[str, list[float]] = {name: [] for name in FIRST_TOKEN}
    for _ in range(3):
        for name, program in FIRST_TOKEN.items():
            began = time.perf_counter()
            command = [sys.executable, "-c", f"{program}\nimport os; os._exit(0)"]
            subprocess.run(command, check=True, capture_output=True)
            times[name].append(time.perf_counter() - began)
    print({name: f"{median(own):.2f} s" for name, own in times.items()})


if __name__ == "__main__":
    {"host": host, "sampling": sampling, "growth": growth, "start": start}[sys.argv[1]]()
