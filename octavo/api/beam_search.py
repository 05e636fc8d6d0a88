"""vLLM's types for `LLM.beam_search`, over `SamplingParams.beam_width`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from octavo.calls.logprobs import Logprobs
from octavo.calls.outputs import RequestOutput
from octavo.engine.request import FinishReason
from octavo.engine.sampling_params import SamplingParams
from octavo.text.tokenizer import Tokenizer


@dataclass
class BeamSearchParams:
    beam_width: int
    max_tokens: int = 16
    ignore_eos: bool = False
    temperature: float = 0.0
    length_penalty: float = 1.0
    include_stop_str_in_output: bool = False
    early_stopping: bool | Literal["never"] = field(default=False, kw_only=True)
    min_tokens: int = field(default=0, kw_only=True)
    repetition_penalty: float = field(default=1.0, kw_only=True)
    stop: str | Sequence[str] | None = field(default=None, kw_only=True)
    stop_token_ids: Sequence[int] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        self.sampling_params()  # checks every field

    def sampling_params(self) -> SamplingParams:
        SamplingParams(beam_width=self.beam_width or 0)  # or a bad width would be blamed on `n`
        return SamplingParams(**vars(self), n=self.beam_width, logprobs=0)


@dataclass
class BeamSearchSequence:
    tokens: list[int]  # like `text`, with the prompt unless an encoder took it
    cum_logprob: float
    text: str | None
    logprobs: Logprobs | None  # of the new tokens
    finish_reason: FinishReason | None
    stop_reason: int | str | None


@dataclass
class BeamSearchOutput:
    sequences: list[BeamSearchSequence]  # best first

    @staticmethod
    def of(output: RequestOutput, tokenizer: Tokenizer | None) -> "BeamSearchOutput":
        prompt = [] if output.decoder_prompt_token_ids else output.prompt_token_ids
        prompt_text = None
        if tokenizer is not None:
            prompt_text = tokenizer.decode(prompt, skip_special_tokens=True)
        sequences = [
            BeamSearchSequence(
                tokens=prompt + beam.token_ids,
                cum_logprob=beam.cumulative_logprob or 0.0,
                text=None if prompt_text is None else prompt_text + beam.text,
                logprobs=beam.logprobs,
                finish_reason=beam.finish_reason,
                stop_reason=beam.stop_reason,
            )
            for beam in output.outputs
        ]
        return BeamSearchOutput(sequences)
