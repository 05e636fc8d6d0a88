"""A model with experts, beside each way in which transformers can run it on a CPU."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from random import Random
from statistics import median

from transformers import AutoConfig

from octavo.bench import baselines, engines
from octavo.bench.comparison import fresh_process, peak_resident_bytes
from octavo.bench.setting import Setting
from octavo.bench.timing import Timed
from octavo.bench.workloads import WORKLOADS, Job
from octavo.engine.loading.files import ModelFiles

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"

_IMPLEMENTATIONS = ("eager", "grouped_mm", "batched_mm")
_WARM_UP = [Job(list(range(100, 116)), 4)]


def experts(
    model: str = GRANITE,
    workload: Sequence[str] = ("single", "mixed"),
    repeats: int = 1,
    seed: int = 0,
) -> Iterator[str]:
    with fresh_process() as octavo:
        bare_bytes = octavo.submit(_bare_bytes).result()
        runners = {"Octavo": lambda jobs: octavo.submit(_run_octavo, model, jobs).result()}
        runners |= _baselines(model)
        for run in runners.values():
            run(_WARM_UP)
        most_tokens = 0
        for name in workload:
            jobs = WORKLOADS[name].jobs(Random(seed))
            # batched_mm copies an expert for every token, which no memory holds for many prompts.
            lean = {key: run for key, run in runners.items() if "batched_mm" not in key}
            yield from _compare(name, lean if len(jobs) > 1 else runners, jobs, repeats)
            most_tokens = max(most_tokens, sum(len(job.prompt) + job.new_tokens for job in jobs))
        peak_bytes = octavo.submit(peak_resident_bytes).result()
    yield _memory(model, peak_bytes, bare_bytes, most_tokens)


def _memory(model: str, peak_bytes: int, bare_bytes: int, num_tokens: int) -> str:
    config = AutoConfig.from_pretrained(model)
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    values_per_token = 2 * config.num_hidden_layers * config.num_key_value_heads * head_dim
    kv_bytes = num_tokens * values_per_token * 4  # float32
    stored_bytes = sum(path.stat().st_size for path in ModelFiles(model).weights())
    ratio = (peak_bytes - bare_bytes - kv_bytes) / stored_bytes
    return (
        f"Peak memory: {peak_bytes / 1e9:.2f} GB. Less {bare_bytes / 1e9:.2f} of imports and"
        f" {kv_bytes / 1e9:.2f} of KV, that is {ratio:.2f}x the checkpoint"
    )


def _baselines(model: str) -> dict[str, Callable[[list[Job]], Timed]]:
    baseline = baselines.load_transformers(model, "float32")
    baseline.generation_config.eos_token_id = None
    settings = baselines.CPU_CONTINUOUS_BATCHING
    batchings: dict[str, Callable[..., Timed]] = {
        "generate": baselines.run_generate,
        "continuous batching": partial(baselines.run_continuous_batching, settings=settings),
    }

    def run(batching: str, implementation: str, jobs: list[Job]) -> Timed:
        baseline.set_experts_implementation(implementation)
        return batchings[batching](baseline, jobs)

    return {
        f"{batching}, {implementation}": partial(run, batching, implementation)
        for batching in batchings
        for implementation in _IMPLEMENTATIONS
    }


def _compare(
    workload: str, runners: dict[str, Callable[[list[Job]], Timed]], jobs: list[Job], repeats: int
) -> Iterator[str]:
    runs: dict[str, list[Timed]] = defaultdict(list)
    for _ in range(repeats):
        for name, run in runners.items():
            runs[name].append(run(jobs))
    ours = runs.pop("Octavo")
    our_seconds = median(run.seconds for run in ours)
    yield f"`{workload}`: {our_seconds:.2f} s"
    for name, theirs in runs.items():
        seconds = median(run.seconds for run in theirs)
        agreeing = sum(a == b for a, b in zip(ours[0].outputs, theirs[0].outputs, strict=True))
        times = f"{seconds:.2f} s, {seconds / our_seconds:.1f}x"
        yield f"  {name}: {times}; {agreeing} of {len(jobs)} outputs agree"


# The rest runs in Octavo's process.


def _bare_bytes() -> int:
    """Unpickling this function has imported torch, transformers and Octavo."""
    return peak_resident_bytes()


def _run_octavo(model: str, jobs: list[Job]) -> Timed:
    return _load_octavo(model)(jobs)


@cache
def _load_octavo(model: str) -> Callable[[list[Job]], Timed]:
    return engines.load("octavo", model, Setting())
