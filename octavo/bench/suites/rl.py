"""What an update of the weights costs beside a restart, and what sleep gives back."""

import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from random import Random
from statistics import median
from tempfile import TemporaryDirectory

from octavo.api.llm import LLM
from octavo.bench.baselines import load_transformers
from octavo.bench.engines import greedy
from octavo.bench.timing import seconds_of
from octavo.bench.workloads import DECODER

_KV_BLOCKS = 256
_PROMPT_TOKENS = 128
_RESTART = (
    "import os, sys, octavo; octavo.LLM(sys.argv[1], device='cpu');"
    " os._exit(0)"  # ready is what counts, not Python's shutdown
)


def updates(model: str = DECODER, repeats: int = 5, seed: int = 0) -> Iterator[str]:
    restart = partial(subprocess.run, [sys.executable, "-c", _RESTART, model], check=True)
    restart_s = median(seconds_of(restart) for _ in range(repeats))
    yield f"A new process until its engine is ready: {restart_s:.2f} s"

    trainer = load_transformers(model, "float32")
    one_copy = sum(parameter.nbytes for parameter in trainer.parameters())
    with LLM(model, device="cpu", num_kv_blocks=_KV_BLOCKS) as llm, TemporaryDirectory() as folder:
        trainer.save_pretrained(folder)
        sources = {
            "The first float32 update, from named_parameters()": (trainer.named_parameters, 1),
            "From named_parameters()": (trainer.named_parameters, repeats),
            "From another generator": (lambda: iter(trainer.state_dict().items()), repeats),
            "From a folder": (lambda: folder, repeats),
        }
        for name, (source, count) in sources.items():
            runs = [_measure(partial(llm.update_weights, source())) for _ in range(count)]
            seconds = median(seconds for seconds, _ in runs)
            copies = max(growth for _, growth in runs) / one_copy
            share = seconds / restart_s
            yield f"{name}: {seconds:.2f} s, {share:.0%} of that; peak +{copies:.2f} copies"
        yield _sleep(llm, Random(seed))


def _measure(action: Callable[[], object]) -> tuple[float, int]:
    """Its seconds, and the bytes by which it raises the peak of resident memory."""
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    before = _memory("VmRSS")
    seconds = seconds_of(action)
    return seconds, _memory("VmHWM") - before


def _sleep(llm: LLM, rng: Random) -> str:
    """A CPU's KV takes memory only once it is used, so it is filled first."""
    runner = llm._engine.runner
    count = _KV_BLOCKS * llm.config.block_size // _PROMPT_TOKENS + 1
    prompts = [rng.choices(range(runner.vocab_size), k=_PROMPT_TOKENS) for _ in range(count)]
    llm.generate(prompts, greedy(1), use_tqdm=False)
    held = sum(tensor.nbytes for tensor in runner.weights.storage())
    held += sum(cache.keys.nbytes + cache.values.nbytes for cache in runner.caches)
    before = _memory("VmRSS")
    seconds = seconds_of(partial(llm.sleep, 2))
    freed = before - _memory("VmRSS")
    sizes = f"{freed / 1e6:.0f} MB, of {held / 1e6:.0f} MB of weights and KV"
    return f"Level 2 sleep takes {seconds:.2f} s and frees {sizes}"


def _memory(field: str) -> int:
    [kilobytes] = re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)
