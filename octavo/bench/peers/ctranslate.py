"""CTranslate2 as a baseline."""

import tempfile

import ctranslate2
import torch
import transformers

from octavo.bench.baselines import silence_transformers
from octavo.bench.timing import Output, Timed, run_in_batches
from octavo.bench.workloads import Job


class CTranslate2:
    def __init__(self, model: str, precision: str) -> None:
        silence_transformers()
        self._translates = transformers.AutoConfig.from_pretrained(model).is_encoder_decoder
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        kind = ctranslate2.Translator if self._translates else ctranslate2.Generator
        with tempfile.TemporaryDirectory() as folder:
            ctranslate2.converters.TransformersConverter(model).convert(folder, force=True)
            self._engine = kind(
                folder, compute_type=precision, intra_threads=torch.get_num_threads()
            )

    def run(self, jobs: list[Job]) -> Timed:
        return run_in_batches(self._generate if jobs[0].new_tokens else self._score, jobs)

    def _generate(self, jobs: list[Job]) -> list[Output]:
        longest = max(job.new_tokens for job in jobs)
        if self._translates:
            results = self._engine.translate_batch(
                self._prompts(jobs), beam_size=1, max_decoding_length=longest, end_token=[]
            )
            rows = [self._tokenizer.convert_tokens_to_ids(each.hypotheses[0]) for each in results]
        else:
            results = self._engine.generate_batch(
                self._prompts(jobs),
                max_length=longest,
                include_prompt_in_result=False,
                end_token=[],
            )
            rows = [each.sequences_ids[0] for each in results]
        return [row[: job.new_tokens] for row, job in zip(rows, jobs, strict=True)]

    def _score(self, jobs: list[Job]) -> list[Output]:
        return [each.log_probs for each in self._engine.score_batch(self._prompts(jobs))]

    def _prompts(self, jobs: list[Job]) -> list[list[str]]:
        return [self._tokenizer.convert_ids_to_tokens(job.prompt) for job in jobs]
