"""Each engine's way to run a list of jobs: new token ids, or the prompt's logprobs."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import transformers

from octavo.api.llm import LLM
from octavo.bench.workloads import Job
from octavo.engine.sampling_params import SamplingParams

Output = Sequence[float]
Timed = tuple[float, list[Output]]  # seconds, without set-up, and one output per job

# The fastest settings found for the peers on a small CPU.
_GENERATION_BATCH = 16
_SCORING_BATCH = 4
CPU_CONTINUOUS_BATCHING = {"page_size": 128, "num_blocks": 128, "max_batch_tokens": 256}


def run_octavo(llm: LLM, jobs: list[Job]) -> Timed:
    params = [
        SamplingParams(
            temperature=0,
            max_tokens=job.new_tokens,
            ignore_eos=True,
            detokenize=False,
            prompt_logprobs=None if job.new_tokens else 0,
        )
        for job in jobs
    ]
    llm.reset_prefix_cache()
    start = time.perf_counter()
    outputs = llm.generate([job.prompt for job in jobs], params, use_tqdm=False)
    return time.perf_counter() - start, [
        output.prompt_logprobs.arrays.logprobs[1:, 0].tolist()
        if output.prompt_logprobs
        else output.outputs[0].token_ids
        for output in outputs
    ]


@torch.inference_mode()
def run_generate(model: Any, jobs: list[Job]) -> Timed:
    return run_in_batches(partial(_generate if jobs[0].new_tokens else _score, model), jobs)


def run_in_batches(run: Callable[[list[Job]], list[Output]], jobs: list[Job]) -> Timed:
    """Of jobs with similar output lengths."""
    size = _GENERATION_BATCH if jobs[0].new_tokens else _SCORING_BATCH
    order = sorted(range(len(jobs)), key=lambda index: jobs[index].new_tokens)
    outputs: dict[int, Output] = {}
    start = time.perf_counter()
    for first in range(0, len(order), size):
        batch = order[first : first + size]
        outputs.update(zip(batch, run([jobs[index] for index in batch]), strict=True))
    return time.perf_counter() - start, [outputs[index] for index in range(len(jobs))]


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
            elif (result is not None and result.error) or not manager.is_running():
                raise RuntimeError(
                    f"transformers' continuous batching failed: {result and result.error}"
                )
        return time.perf_counter() - start, [outputs[index] for index in range(len(jobs))]


def load(baseline: str, model: str) -> Callable[[list[Job]], Timed]:
    """A baseline on the CPU, in float32."""
    if baseline == "octavo":
        llm = LLM(model, dtype="float32", device="cpu", skip_tokenizer_init=True)
        return lambda jobs: run_octavo(llm, jobs)
    if baseline == "ctranslate2":
        from octavo.bench.ctranslate import CTranslate2

        return CTranslate2(model).run
    peer = load_peer(model, "float32")
    peer.generation_config.eos_token_id = None
    if baseline == "transformers generate":
        return lambda jobs: run_generate(peer, jobs)
    return lambda jobs: run_continuous_batching(peer, jobs, CPU_CONTINUOUS_BATCHING)


def load_peer(model: str, dtype: str) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    seq2seq = transformers.AutoConfig.from_pretrained(model).is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM
    return kind.from_pretrained(model, dtype=dtype)


def _generate(model: Any, jobs: list[Job]) -> list[Output]:
    longest = max(job.new_tokens for job in jobs)
    inputs = _pad(jobs, "right" if model.config.is_encoder_decoder else "left")
    generated = model.generate(**inputs, do_sample=False, max_new_tokens=longest, pad_token_id=0)
    return [
        row[-longest:][: job.new_tokens] for row, job in zip(generated.tolist(), jobs, strict=True)
    ]


def _score(model: Any, jobs: list[Job]) -> list[Output]:
    inputs = _pad(jobs, "right")
    logprobs = model(**inputs, use_cache=False).logits[:, :-1].log_softmax(dim=-1)
    chosen = logprobs.gather(2, inputs["input_ids"][:, 1:, None])[..., 0].tolist()
    return [row[: len(job.prompt) - 1] for row, job in zip(chosen, jobs, strict=True)]


def _pad(jobs: list[Job], side: str) -> dict[str, torch.Tensor]:
    prompts = [torch.tensor(job.prompt) for job in jobs]
    padded = torch.nn.utils.rnn.pad_sequence(
        prompts, batch_first=True, padding_value=-1, padding_side=side
    )
    return {"input_ids": padded.clamp(min=0), "attention_mask": (padded >= 0).long()}
