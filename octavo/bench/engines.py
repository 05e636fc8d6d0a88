"""Octavo and its baselines, each as a function that runs and times a list of jobs."""

import time
from collections.abc import Callable
from functools import partial

from octavo.api.llm import LLM
from octavo.bench import baselines
from octavo.bench.setting import Setting
from octavo.bench.timing import Output, Timed
from octavo.bench.workloads import Job
from octavo.calls.outputs import RequestOutput
from octavo.engine.sampling_params import SamplingParams


def load(engine: str, model: str, setting: Setting) -> Callable[[list[Job]], Timed]:
    """One of those that run in this process, on the CPU."""
    if engine == "octavo":
        options = {"dtype": setting.dtype, "quantization": setting.quantization}
        llm = LLM(model, device="cpu", skip_tokenizer_init=True, **options)
        return partial(run_octavo, llm)
    if engine == "ctranslate2":
        from octavo.bench.peers.ctranslate import CTranslate2  # an optional dependency

        return CTranslate2(model, setting.precision).run
    baseline = baselines.load_transformers(model, setting.dtype)
    baseline.generation_config.eos_token_id = None
    if engine == "transformers generate":
        return partial(baselines.run_generate, baseline)
    settings = baselines.CPU_CONTINUOUS_BATCHING
    return partial(baselines.run_continuous_batching, baseline, settings=settings)


def greedy(new_tokens: int) -> SamplingParams:
    """Exactly so many token ids. With none, the prompt is scored."""
    return SamplingParams(
        temperature=0,
        max_tokens=new_tokens,
        ignore_eos=True,
        detokenize=False,
        prompt_logprobs=None if new_tokens else 0,
    )


def run_octavo(llm: LLM, jobs: list[Job]) -> Timed:
    params = [greedy(job.new_tokens) for job in jobs]
    llm.reset_prefix_cache()
    start = time.perf_counter()
    results = llm.generate([job.prompt for job in jobs], params, use_tqdm=False)
    seconds = time.perf_counter() - start
    return Timed(seconds, [_output_of(result) for result in results])


def _output_of(result: RequestOutput) -> Output:
    if result.prompt_logprobs:
        return list(result.prompt_logprobs.arrays.logprobs[1:, 0].tolist())
    return result.outputs[0].token_ids
