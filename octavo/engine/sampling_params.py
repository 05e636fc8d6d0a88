"""How to choose tokens, when to stop and what to report."""

import math
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import wraps
from numbers import Integral, Real
from typing import Any, Literal, TypeVar, get_args

from octavo.engine.errors import InvalidRequestError
from octavo.engine.structured import checked_structure

T = TypeVar("T")

LogprobsMode = Literal["raw_logprobs", "processed_logprobs"]

MAX_SAMPLES = 1024
MAX_BEAMS = 256
MAX_PHRASES = 256  # stop strings, or bad words
MAX_PHRASE_LENGTH = 1024
_MAX_COUNT = 2**31 - 1

_FLOAT_RANGES = {
    "temperature": (0, math.inf),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.001, 1000),
    "length_penalty": (-5, 5),
}
_INTEGER_RANGES = {"n": (1, MAX_SAMPLES), "top_k": (-1, _MAX_COUNT), "min_tokens": (0, _MAX_COUNT)}
_OPTIONAL_INTEGER_RANGES = {
    "beam_width": (1, MAX_BEAMS),
    "seed": (-(2**63), 2**64 - 1),
    "max_tokens": (0, _MAX_COUNT),
    "logprobs": (0, _MAX_COUNT),
    "prompt_logprobs": (0, _MAX_COUNT),
    "truncate_prompt_tokens": (1, _MAX_COUNT),
    "thinking_token_budget": (-1, _MAX_COUNT),
}
_FLAGS = (
    "ignore_eos",
    "return_logits",
    "return_prompt_logits",
    "detokenize",
    "skip_special_tokens",
    "include_stop_str_in_output",
)
# Fields of one kind of decoding, each with the values at which it has no effect.
_ONLY_FOR_BEAMS: dict[str, tuple[Any, ...]] = {"length_penalty": (1,), "early_stopping": (False,)}
ONLY_FOR_SAMPLING: dict[str, tuple[Any, ...]] = {
    "temperature": (0, 1),
    "top_k": (0, -1),
    "top_p": (1,),
    "min_p": (0,),
    "logprobs_mode": ("raw_logprobs",),
}
# vLLM's arguments that have no field here, with the values at which they do nothing.
VLLM_ONLY: dict[str, tuple[Any, ...]] = {
    "allowed_token_ids": (),
    "best_of": (),  # or n
    "extra_args": ({},),
    "flat_logprobs": (False,),
    "guided_decoding": (),
    "logits_processors": ([],),
    "spaces_between_special_tokens": (True,),
    "use_beam_search": (False,),
}


def _accepting_vllm_arguments(cls: type[T]) -> type[T]:
    """`InitVar`s would do this too, but would break a subclass's own `__post_init__`."""
    initialize: Any = cls.__init__

    @wraps(initialize)
    def checking(self: T, **arguments: Any) -> None:
        for name in VLLM_ONLY.keys() & arguments.keys():
            value = arguments.pop(name)
            neutral = (arguments.get("n", 1),) if name == "best_of" else VLLM_ONLY[name]
            if value is not None and value not in neutral:
                raise InvalidRequestError(name, f"is not supported with {reprlib.repr(value)}")
        initialize(self, **arguments)

    cls.__init__ = checking  # type: ignore[assignment,method-assign]
    return cls


@_accepting_vllm_arguments
@dataclass(kw_only=True)
class SamplingParams:
    """The settings of one request, described in docs/python.md.

    Logits pass in turn through bias and bans, penalties, temperature, top-k, top-p and min-p.
    """

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None
    bad_words: Sequence[str] | None = None
    max_tokens: int | None = 16
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logprobs_mode: LogprobsMode = "raw_logprobs"
    return_logits: bool = False
    return_prompt_logits: bool = False
    detokenize: bool = True
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    truncate_prompt_tokens: int | None = None
    structured_outputs: Mapping[str, Any] | None = None
    beam_width: int | None = None
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False
    thinking_token_budget: int | None = None

    def __post_init__(self) -> None:
        """Check every field, and copy it into plain Python values."""
        self._normalize_scalars()
        if self.thinking_token_budget == -1:  # vLLM's word for none
            self.thinking_token_budget = None
        self.stop = _phrases("stop", self.stop)
        self.bad_words = _phrases("bad_words", self.bad_words)
        stop_ids = () if self.stop_token_ids is None else self.stop_token_ids
        self.stop_token_ids = as_token_ids("stop_token_ids", stop_ids)
        if self.logit_bias is not None:
            self.logit_bias = _biases(self.logit_bias)
        if self.logprobs_mode not in get_args(LogprobsMode):
            raise _refusal("logprobs_mode", " or ".join(get_args(LogprobsMode)), self.logprobs_mode)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise _refusal("min_tokens", f"at most max_tokens ({self.max_tokens})", self.min_tokens)
        self._check_beams()
        if self.structured_outputs is not None:
            self.structured_outputs = checked_structure(self.structured_outputs)
            for name in ("min_tokens", "ignore_eos"):
                if getattr(self, name):
                    raise InvalidRequestError(name, "is not supported with structured output")

    def _normalize_scalars(self) -> None:
        for name, bounds in _FLOAT_RANGES.items():
            setattr(self, name, _number(name, getattr(self, name), *bounds))
        for name, limits in _INTEGER_RANGES.items():
            setattr(self, name, _integer(name, getattr(self, name), *limits))
        for name, limits in _OPTIONAL_INTEGER_RANGES.items():
            value = getattr(self, name)
            if value is not None:
                setattr(self, name, _integer(name, value, *limits))
        for name in _FLAGS:
            value = getattr(self, name)
            if value not in (True, False):
                raise _refusal(name, "true or false", value)
            setattr(self, name, bool(value))

    def _check_beams(self) -> None:
        if self.early_stopping not in (True, False, "never"):
            raise _refusal("early_stopping", "true, false or 'never'", self.early_stopping)
        if self.early_stopping != "never":
            self.early_stopping = bool(self.early_stopping)
        without_effect = ONLY_FOR_SAMPLING if self.beam_width else _ONLY_FOR_BEAMS
        for name, neutral in without_effect.items():
            if getattr(self, name) not in neutral:
                problem = "is not supported in" if self.beam_width else "needs"
                raise InvalidRequestError(name, f"{problem} a beam search")
        if self.beam_width and self.n > self.beam_width:
            raise _refusal("n", f"at most beam_width ({self.beam_width})", self.n)


def as_token_ids(param: str, values: Any) -> list[int]:
    """A new list of plain integers from a list, an array or a tensor."""
    if hasattr(values, "tolist"):
        values = values.tolist()
    if not isinstance(values, Iterable) or isinstance(values, str | bytes):
        raise _refusal(param, "a list of token ids", values)
    ids = list(values)
    if set(map(type, ids)) <= {int}:  # the usual case, without a Python call per token
        return ids
    return [_integer(param, value, 0, _MAX_COUNT) for value in ids]


def _number(param: str, value: Any, low: float, high: float) -> float:
    finite_high = min(high, 1e300)
    if not isinstance(value, Real) or value < low or not value <= finite_high:  # NaN fails the last
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise _refusal(param, f"a finite number {bounds}", value)
    return float(value)


def _integer(param: str, value: Any, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise _refusal(param, f"an integer from {low} to {high}", value)
    return int(value)


def _biases(given: Any) -> dict[int, float]:
    if not isinstance(given, Mapping):
        raise _refusal("logit_bias", "a mapping of token id to bias", given)
    token_ids = as_token_ids("logit_bias", given)
    biases = [_number("logit_bias", bias, -100, 100) for bias in given.values()]
    return dict(zip(token_ids, biases, strict=True))


def _phrases(param: str, value: Any) -> list[str]:
    if value is None:
        return []
    is_several = isinstance(value, Iterable) and not isinstance(value, str)
    phrases = list(value) if is_several else [value]
    if len(phrases) > MAX_PHRASES:
        raise InvalidRequestError(param, f"has {len(phrases)} entries; the limit is {MAX_PHRASES}")
    for phrase in phrases:
        if not isinstance(phrase, str) or not 0 < len(phrase) <= MAX_PHRASE_LENGTH:
            raise _refusal(param, f"strings of 1 to {MAX_PHRASE_LENGTH} characters", phrase)
    return phrases


def _refusal(param: str, expected: str, value: Any) -> InvalidRequestError:
    return InvalidRequestError(param, f"must be {expected}, got {reprlib.repr(value)}")
