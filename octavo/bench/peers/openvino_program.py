"""Runs in OpenVINO's environment, which has no Octavo: JSON of a task in, and of `Timed` out."""

import json
import sys
import time
from typing import Any

import numpy as np
import openvino
import openvino_genai as genai


def _load(folder: str, precision: str, prefix_caching: bool) -> Any:
    scheduler = genai.SchedulerConfig()
    scheduler.max_num_batched_tokens = 256
    scheduler.cache_size = 2  # GB
    scheduler.enable_prefix_caching = prefix_caching
    if "BF16" not in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        precision = "f32"  # it would widen its arithmetic, and then refuse a 16-bit cache
    # Left alone, it would lower both.
    properties = {"INFERENCE_PRECISION_HINT": precision, "KV_CACHE_PRECISION": precision}
    return genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", properties)


def _run(pipeline: Any, jobs: list[tuple[list[int], int]]) -> list[list[float]]:
    handles = []
    for index, (prompt, new_tokens) in enumerate(jobs):
        config = genai.GenerationConfig()
        config.max_new_tokens = new_tokens
        config.ignore_eos = True
        config.echo = new_tokens == 0
        token_ids = openvino.Tensor(np.array([prompt], np.int64))
        handles.append(pipeline.add_request(index, token_ids, config))
    while pipeline.has_non_finished_requests():
        pipeline.step()

    outputs = []
    for handle, (_, new_tokens) in zip(handles, jobs, strict=True):
        [output] = handle.read_all()
        outputs.append(output.generated_ids if new_tokens else output.generated_log_probs[1:])
    return outputs


def main() -> None:
    task = json.load(sys.stdin)
    pipeline = _load(task["folder"], task["precision"], task["prefix_caching"])
    _run(pipeline, [task["warm_up"]])

    start = time.perf_counter()
    outputs = _run(pipeline, task["jobs"])
    print(json.dumps({"seconds": time.perf_counter() - start, "outputs": outputs}))


if __name__ == "__main__":
    main()
