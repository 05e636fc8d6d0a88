"""The parts of the check, in order. Each raises on a fault, and otherwise says what it saw."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from octavo.bench.gpu import correctness, kernel_speed, memory, ranks, speed, tuning

Part = Callable[[], str]


class Needs(NamedTuple):
    """Stands for a part that this machine cannot run."""

    what: str


def list_parts(device: torch.device, tune: bool) -> dict[str, Part | Needs]:
    """Tuning comes first, so that the others check and time its tiles."""
    is_gpu = device.type == "cuda"
    parts: dict[str, Part | Needs] = {}
    if tune:
        parts |= {f"tune {name}": partial(tuning.tune, device, name) for name in tuning.TUNED}
    # The interpreter's bfloat16 is wrong.
    dtypes = ("float32", "bfloat16") if is_gpu else ("float32",)
    for dtype in (*dtypes, "float16"):
        parts[f"kernels {dtype}"] = partial(correctness.check_kernels, device, dtype)
    for dtype in dtypes:
        # In 16 bits, a near tie between experts may flip, and then logits differ by any amount.
        for shape in ("llama", "gpt2", "t5", "qwen3.5", *["int8 experts"] * (dtype == "float32")):
            parts[f"model {shape} {dtype}"] = partial(correctness.check_model, device, shape, dtype)
            graphs = partial(correctness.check_graphs, device, shape, dtype)
            parts[f"graphs {shape} {dtype}"] = graphs
        parts[f"batch invariance {dtype}"] = partial(correctness.check_invariance, device, dtype)
    parts["sleep and update"] = partial(correctness.check_sleep, device)
    parts["memory"] = partial(memory.check_peak, device) if is_gpu else Needs("a GPU")

    has_two = not is_gpu or torch.cuda.device_count() >= (device.index or 0) + 2
    for name, check in ranks.CHECKS.items():
        parts[f"ranks: {name}"] = partial(check, device) if has_two else Needs("two GPUs")
    for name, measure in (kernel_speed.MEASURES | speed.MEASURES).items():
        parts[f"speed: {name}"] = partial(measure, device)
    if is_gpu and torch.cuda.get_device_properties(device).total_memory < 20e9:
        parts["speed: decode 8B"] = Needs("20 GB")
    return parts
