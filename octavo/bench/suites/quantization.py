"""What narrower weights and a narrower KV cache gain in speed, and cost in perplexity."""

import json
import math
import shutil
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from pydoc_data.topics import topics
from random import Random
from statistics import fmean, median
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoTokenizer
from transformers.utils import cached_file

from octavo.api.llm import LLM
from octavo.bench.engines import run_octavo
from octavo.bench.workloads import WORKLOADS, Job

_WINDOW = 512  # tokens
_GROUP_SIZE = 64


def quantization(
    model: str = "HuggingFaceTB/SmolLM2-360M", requests: int = 16, repeats: int = 5, seed: int = 0
) -> Iterator[str]:
    """`requests` windows of the text are scored."""
    with ExitStack() as stack:
        four_bit = _save_4_bit(model, Path(stack.enter_context(TemporaryDirectory())))
        variants: dict[str, dict[str, Any]] = {
            "as stored": {"model": model},
            "int8": {"model": model, "quantization": "int8"},
            "fp8": {"model": model, "quantization": "fp8"},
            "4-bit checkpoint": {"model": four_bit},
            "fp8 cache": {"model": model, "kv_cache_dtype": "fp8"},
        }
        llms = {
            name: stack.enter_context(LLM(dtype="float32", device="cpu", **options))
            for name, options in variants.items()
        }
        jobs = WORKLOADS["single"].jobs(Random(seed))
        rounds = [[run_octavo(llm, jobs).seconds for llm in llms.values()] for _ in range(repeats)]
        seconds = dict(zip(llms, map(median, zip(*rounds, strict=True)), strict=True))

        windows = _windows(model, requests)
        perplexities = {}
        for name, llm in llms.items():
            perplexities[name] = _perplexity(llm, windows)
            speed = f"{seconds[name]:.2f} s, {seconds['as stored'] / seconds[name]:.2f}x"
            change = perplexities[name] / perplexities["as stored"] - 1
            yield f"{name}: `single` {speed}; perplexity {perplexities[name]:.3f}, {change:+.2%}"


def _windows(model: str, count: int) -> list[Job]:
    """Evenly spread over the Python Language Reference, which every Python has for `help`."""
    text = "\n".join(dict.fromkeys(topics.values()))
    ids = AutoTokenizer.from_pretrained(model).encode(text, verbose=False)
    stride = (len(ids) - _WINDOW) // count
    return [Job(ids[index * stride :][:_WINDOW], 0) for index in range(count)]


def _perplexity(llm: LLM, windows: list[Job]) -> float:
    logprobs = run_octavo(llm, windows).outputs
    return math.exp(-fmean(map(fmean, logprobs)))


def _save_4_bit(model: str, folder: Path) -> str:
    """A copy in compressed-tensors' W4A16, rounded to nearest. Calibrated ones lose far less."""
    weights = Path(str(cached_file(model, "model.safetensors")))
    for path in weights.parent.glob("*.json"):
        shutil.copy(path, folder)
    tensors = load_file(weights)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors |= {f"{name}_{part}": value for part, value in _pack(tensors.pop(name)).items()}
    save_file(tensors, folder / weights.name)

    config = json.loads((folder / "config.json").read_text())
    scheme = {"type": "int", "num_bits": 4, "group_size": _GROUP_SIZE}
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"projections": {"weights": scheme}},
    }
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def _pack(weight: Tensor) -> dict[str, Tensor]:
    groups = weight.unflatten(1, (-1, _GROUP_SIZE))  # [outputs, groups, size]
    scales = groups.abs().amax(dim=2) / 7.5
    steps = groups.float() / scales[..., None]
    codes = (steps.round().clamp(-8, 7) + 8).to(torch.uint8).flatten(1)
    words = (codes[:, 0::2] | codes[:, 1::2] << 4).view(torch.int32)
    return {"packed": words, "scale": scales, "shape": torch.tensor(weight.shape)}
