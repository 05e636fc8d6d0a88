"""Models that mix kinds of layers, on random weights: what they compute, take and hold."""

import json
import tempfile
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from random import Random
from statistics import median
from typing import Any
from unittest.mock import patch

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from octavo.api.llm import LLM
from octavo.bench import baselines, engines
from octavo.bench.workloads import WORKLOADS, Job, warm_up_job
from octavo.engine.request import Request

# The shape of Qwen3.5-0.8B.
QWEN = {
    "model_type": "qwen3_5_text",
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "vocab_size": 248320,
    "tie_word_embeddings": True,
}
# Only the shape of attention counts in these, so the rest is tiny.
_SMALL = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 30_000}
_DENSE = _SMALL | {"model_type": "llama", "num_hidden_layers": 1, "num_attention_heads": 1}
_GEMMA = _SMALL | {"model_type": "gemma4_text", "hidden_size_per_layer_input": 0}
_GEMMAS: dict[str, dict[str, Any]] = {
    "30 layers, window 1,024, KV heads 8 x 256 and 2 x 512": {
        "sliding_window": 1024,
        "num_key_value_heads": 8,
        "num_global_key_value_heads": 2,
        "attention_k_eq_v": True,
    },
    "30 layers, window 512, KV heads 4 x 256 and 4 x 512": {},
    "35 layers of which 20 borrow, window 512, KV heads 1 x 256 and 1 x 512": {
        "num_hidden_layers": 35,
        "num_kv_shared_layers": 20,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
    },
}
_LONG = 8000


def hybrids(model: str | None = None, repeats: int = 1, seed: int = 0) -> Iterator[str]:
    """`model` has recurrent layers, and by default random weights."""
    with tempfile.TemporaryDirectory() as folder:
        yield from _recurrent(model or _save_random(QWEN, folder), repeats, seed)
    for name, shape in _GEMMAS.items():
        saving = saving_of_windows(_GEMMA | shape, _LONG)
        yield f"Gemma 4, {name}: {saving:.2f}x the tokens per byte"


def count_computed(llm: LLM, jobs: list[Job]) -> int:
    runner = llm._engine.runner
    with patch.object(runner, "launch", wraps=runner.launch) as launch:
        engines.run_octavo(llm, jobs)
    return sum(int(call.args[0].spans.lengths.sum()) for call in launch.call_args_list)


def saving_of_windows(config: dict[str, Any], length: int) -> float:
    """The KV of a sequence of that length, over the memory that it holds while it decodes."""
    with _with_dummy_weights(config, num_kv_blocks=length // 8) as llm:
        engine = llm._engine
        engine.scheduler.add(Request("", [1] * (length - 32), engines.greedy(64), seed=0))
        num_generated = 0
        while num_generated <= 32:
            num_generated += sum(len(delta.token_ids) for delta in engine.step())
        runner = engine.runner
        [sequence] = engine.scheduler.running
        assert sequence.allocation is not None
        num_held = sum(map(bool, chain.from_iterable(sequence.allocation.tables)))
        held = num_held * sum(
            pages.keys[0].nbytes + pages.values[0].nbytes for pages in runner.caches
        )
        shapes = runner.cache_layout.kv_shapes.values()
        per_token = sum(2 * shape.kv_heads * shape.head_dim for shape in shapes)
        return length * per_token * runner.cache_dtype.itemsize / held


def _recurrent(model: str, repeats: int, seed: int) -> Iterator[str]:
    with (
        LLM(model, device="cpu", skip_tokenizer_init=True) as llm,
        _with_dummy_weights(_DENSE) as dense,
    ):
        for name in ("choices", "shared_prefix"):
            jobs = WORKLOADS[name].jobs(Random(seed))
            ours = count_computed(llm, jobs)
            least = count_computed(dense, jobs)
            yield f"`{name}`: {ours:,} tokens run, {ours / least:.2f}x a dense model's {least:,}"

        jobs = WORKLOADS["mixed"].jobs(Random(seed))
        runs = [engines.run_octavo(llm, jobs) for _ in range(repeats)]
    seconds = median(run.seconds for run in runs)
    yield f"`mixed`: {seconds:.2f} s"

    baseline = baselines.load_transformers(model, "float32")
    baseline.generation_config.eos_token_id = None
    baselines.run_generate(baseline, [warm_up_job(jobs)])
    theirs = baselines.run_generate(baseline, jobs)
    agreeing = sum(a == b for a, b in zip(runs[0].outputs, theirs.outputs, strict=True))
    times = f"{theirs.seconds:.2f} s, {theirs.seconds / seconds:.1f}x"
    yield f"  transformers' generate: {times}; {agreeing} of {len(jobs)} outputs agree"


def _save_random(config: dict[str, Any], folder: str) -> str:
    """In bfloat16, as such checkpoints are published."""
    baselines.silence_transformers()
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), dtype=torch.bfloat16)
    model.save_pretrained(folder)
    return folder


def _with_dummy_weights(config: dict[str, Any], **options: Any) -> LLM:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        return LLM(folder, load_format="dummy", device="cpu", skip_tokenizer_init=True, **options)
