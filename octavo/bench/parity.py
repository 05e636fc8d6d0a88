"""Compares Octavo's greedy completions and logprobs with transformers'.

The reference is transformers in float32, reading Octavo's own tokens. In half precision both
engines round, so Octavo may be off by twice as much as transformers is in that same dtype.
"""

from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from octavo.api.llm import LLM
from octavo.bench.baselines import load_transformers
from octavo.calls.outputs import RequestOutput
from octavo.engine.errors import EngineError
from octavo.engine.sampling_params import SamplingParams
from octavo.engine.scores import TokenScores

_FLOAT32_TOLERANCE = 1e-3
# The chosen tokens alone are too few, and mostly too certain, to show how much an engine rounds.
_ALTERNATIVES = 20

_TASKS = ("translate English to German: ", "translate English to French: ", "summarize: ")
_SUBJECTS = ("The old baker", "My sister", "A tired pilot", "The committee", "Our neighbour")
_DEEDS = ("painted the door", "sold three horses", "wrote a long letter", "missed the train")
_TIMES = ("last winter", "on Monday", "before sunrise", "in 1987", "after the storm")


@dataclass(frozen=True)
class Comparison:
    prompt: str
    ours: str
    theirs: str
    difference: float  # the largest between the two engines' logprobs, in the same dtype
    our_error: float  # the largest against float32
    their_error: float
    shortfall: float  # how far below float32's best token one of Octavo's choices ever was
    same_tokens: bool

    def outcome(self, tolerance: float) -> str:
        # Each of two tokens may be off by the tolerance, in opposite directions.
        if not (self.our_error <= tolerance and self.shortfall <= 2 * tolerance):
            return "MISMATCH"
        return "same" if self.same_tokens else "near tie"


class _Scores(NamedTuple):
    """transformers' view of one of Octavo's outputs."""

    logprobs: Tensor  # [positions, 1 + alternatives], of the tokens that Octavo scored
    shortfalls: Tensor  # [positions], from the actual token's logprob up to the best one


def tolerance_for(comparisons: list[Comparison]) -> float:
    return max(_FLOAT32_TOLERANCE, *(2 * each.their_error for each in comparisons))


def sample_prompts(count: int, for_encoder: bool) -> list[str]:
    rng = Random(0)

    def sentence() -> str:
        return f"{rng.choice(_SUBJECTS)} {rng.choice(_DEEDS)} {rng.choice(_TIMES)}."

    prompts = []
    for index in range(count):
        task = _TASKS[index % len(_TASKS)] if for_encoder else ""
        sentences = [sentence() for _ in range(1 + index % 4)]
        prompts.append(task + " ".join(sentences))
    return prompts


def compare(
    model: str, dtype: str, device: str, prompts: list[str] | int, max_tokens: int
) -> list[Comparison]:
    """`prompts` may be a number of built-in ones. Only one model is in memory at a time."""
    with LLM(model, dtype=dtype, device=device) as llm:
        if isinstance(prompts, int):
            prompts = sample_prompts(prompts, llm.is_encoder_decoder)
        params = SamplingParams(
            temperature=0,
            max_tokens=max_tokens,
            logprobs=_ALTERNATIVES,
            prompt_logprobs=_ALTERNATIVES,
        )
        outputs = llm.generate(prompts, params, use_tqdm=False)
        tokenizer = llm.get_tokenizer()
    for output in outputs:
        if output.error:
            raise EngineError(output.error)

    baseline = load_transformers(model, dtype).to(device)
    completions = [_complete(baseline, output, max_tokens) for output in outputs]
    in_dtype = [_score(baseline, output) for output in outputs]
    in_float32 = in_dtype
    if dtype != "float32":
        del baseline
        baseline = load_transformers(model, "float32").to(device)
        in_float32 = [_score(baseline, output) for output in outputs]
    return list(map(partial(_compare_one, tokenizer), outputs, completions, in_dtype, in_float32))


def _compare_one(
    tokenizer: Any, output: RequestOutput, completion: list[int], theirs: _Scores, exact: _Scores
) -> Comparison:
    token_ids = output.outputs[0].token_ids
    ours = torch.from_numpy(_our_scores(output).logprobs)
    # An overflow in transformers must not widen the tolerance.
    their_errors = (theirs.logprobs - exact.logprobs).abs().nan_to_num(0, posinf=0)
    return Comparison(
        prompt=output.prompt or "",
        ours=tokenizer.decode(token_ids, skip_special_tokens=True),
        theirs=tokenizer.decode(completion, skip_special_tokens=True),
        difference=(ours - theirs.logprobs).abs().max().item(),
        our_error=(ours - exact.logprobs).abs().max().item(),
        their_error=their_errors.max().item(),
        shortfall=exact.shortfalls[-len(token_ids) :].max().item(),
        same_tokens=token_ids == completion,
    )


def _our_scores(output: RequestOutput) -> TokenScores:
    """For every token but the first."""
    prompt = output.prompt_logprobs
    new = output.outputs[0].logprobs
    assert prompt is not None
    assert new is not None
    return TokenScores.join([prompt.arrays.view(1, len(prompt), _ALTERNATIVES), new.arrays])


@torch.inference_mode()
def _complete(baseline: Any, output: RequestOutput, max_tokens: int) -> list[int]:
    stored = baseline.generation_config  # its penalties and beams are not part of plain greedy
    special = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")
    baseline.generation_config = transformers.GenerationConfig(
        **{name: getattr(stored, name) for name in special}
    )
    inputs = torch.tensor([output.prompt_token_ids], device=baseline.device)
    tokens = baseline.generate(
        inputs, attention_mask=torch.ones_like(inputs), max_new_tokens=max_tokens
    )
    prompt = output.decoder_prompt_token_ids or output.prompt_token_ids
    return list(tokens[0, len(prompt) :].tolist())


@torch.inference_mode()
def _score(baseline: Any, output: RequestOutput) -> _Scores:
    prompt = output.decoder_prompt_token_ids or output.prompt_token_ids
    token_ids = torch.tensor([prompt + output.outputs[0].token_ids], device=baseline.device)
    if output.decoder_prompt_token_ids:
        source = torch.tensor([output.prompt_token_ids], device=baseline.device)
        logits = baseline(source, decoder_input_ids=token_ids[:, :-1]).logits
    else:
        logits = baseline(token_ids[:, :-1]).logits
    logprobs = logits[0].float().log_softmax(dim=-1).cpu()  # [positions, vocab]
    scored = logprobs.gather(1, torch.from_numpy(_our_scores(output).token_ids).long())
    return _Scores(scored, logprobs.amax(dim=-1) - scored[:, 0])
