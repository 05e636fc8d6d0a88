"""transformers as a baseline: `generate` on static batches, and its continuous batching."""

import time
from functools import partial
from typing import Any

import torch
import transformers

from octavo.bench.timing import Output, Timed, run_in_batches
from octavo.bench.workloads import Job

# transformers 5.17 still calls it block_size.
_PAGE_SIZE = (
    "page_size" if hasattr(transformers.ContinuousBatchingConfig, "page_size") else "block_size"
)
# The fastest settings found on a small CPU.
CPU_CONTINUOUS_BATCHING = {_PAGE_SIZE: 128, "num_blocks": 128, "max_batch_tokens": 256}


def silence_transformers() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def load_transformers(model: str, dtype: str) -> Any:
    silence_transformers()
    if transformers.AutoConfig.from_pretrained(model).is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM.from_pretrained(model, dtype=dtype)
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype)


@torch.inference_mode()
def run_generate(model: Any, jobs: list[Job]) -> Timed:
    run_batch = _generate if jobs[0].new_tokens else _score
    return run_in_batches(partial(run_batch, model), jobs)


def run_continuous_batching(model: Any, jobs: list[Job], settings: dict[str, Any]) -> Timed:
    with model.continuous_batching_context_manager(
        generation_config=transformers.GenerationConfig(do_sample=False, eos_token_id=-1),
        continuous_batching_config=transformers.ContinuousBatchingConfig(**settings),
    ) as manager:
        start = time.perf_counter()
        for index, job in enumerate(jobs):
            manager.add_request(job.prompt, str(index), max_new_tokens=job.new_tokens)
        outputs: dict[int, Output] = {}
        while len(outputs) < len(jobs):
            result = manager.get_result(timeout=1)
            if result is not None and result.is_finished():
                outputs[int(result.request_id)] = result.generated_tokens
                continue
            error = None if result is None else result.error
            if error or not manager.is_running():
                raise RuntimeError(f"transformers' continuous batching failed: {error}")
        seconds = time.perf_counter() - start
    return Timed(seconds, [outputs[index] for index in range(len(jobs))])


def _generate(model: Any, jobs: list[Job]) -> list[Output]:
    longest = max(job.new_tokens for job in jobs)
    inputs = _pad(jobs, "right" if model.config.is_encoder_decoder else "left")
    sequences = model.generate(**inputs, do_sample=False, max_new_tokens=longest, pad_token_id=0)
    rows = sequences[:, -longest:].tolist()
    return [row[: job.new_tokens] for row, job in zip(rows, jobs, strict=True)]


def _score(model: Any, jobs: list[Job]) -> list[Output]:
    inputs = _pad(jobs, "right")
    logprobs = model(**inputs, use_cache=False).logits[:, :-1].log_softmax(dim=-1)
    next_tokens = inputs["input_ids"][:, 1:, None]  # [jobs, positions, 1]
    rows = logprobs.gather(2, next_tokens)[..., 0].tolist()
    return [row[: len(job.prompt) - 1] for row, job in zip(rows, jobs, strict=True)]


def _pad(jobs: list[Job], side: str) -> dict[str, torch.Tensor]:
    prompts = [torch.tensor(job.prompt) for job in jobs]
    padded = torch.nn.utils.rnn.pad_sequence(
        prompts, batch_first=True, padding_value=-1, padding_side=side
    )
    return {"input_ids": padded.clamp(min=0), "attention_mask": (padded >= 0).long()}
