"""Structured output, through llguidance. It releases the interpreter lock while it compiles."""

import copy
import json
import time
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Self

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from

from octavo.engine.limits import Limits
from octavo.engine.sampling_params import SamplingParams
from octavo.text.sandbox import Sandbox

# With free whitespace, a model may write it for ever. Leniency would let invalid JSON through.
JSON_OPTIONS: Any = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "lenient": False,
    "coerce_one_of": False,
}

# Every request in a step waits for its masks. Most take a tenth of a millisecond.
_CREDIT_S, _PER_REQUEST_S, _PER_SAMPLE_S = 0.5, 0.02, 0.002
_SANDBOX = Sandbox("structured_outputs")
_LIMITS = LLParserLimits(verbose_errors=False)  # errors are logged, and must hold no output


class _Credit:
    """The time that all sequences of one request may still spend on masks."""

    def __init__(self, num_sequences: int) -> None:
        self.seconds = _CREDIT_S
        self._allowance = max(_PER_REQUEST_S / num_sequences, _PER_SAMPLE_S)

    def spend(self, seconds: float) -> None:
        if self.seconds >= 0:
            self.seconds = min(self.seconds + self._allowance - seconds, _CREDIT_S)


class Matcher:
    """Implements `Guide`."""

    def __init__(self, matcher: LLMatcher, end_token_ids: list[int], mask_bytes: int) -> None:
        self._matcher = matcher
        self._mask_bytes = mask_bytes
        self.credit = _Credit(1)
        self._end_token_ids = end_token_ids

    @property
    def error(self) -> str:
        return "it is too complex" if self.credit.seconds < 0 else self._matcher.get_error()

    def masks(self, guesses: list[int]) -> np.ndarray:
        ahead = self.copy() if guesses else self
        masks = [ahead._mask()]
        for guess in guesses:
            if guess in self._end_token_ids or not masks[-1][guess // 8] >> guess % 8 & 1:
                break
            ahead.advance(guess)
            masks.append(ahead._mask())
        return np.stack(masks)

    def advance(self, token_id: int) -> None:
        self._matcher.consume_token(token_id)

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._matcher = self._matcher.deep_copy()
        return twin

    def _mask(self) -> np.ndarray:
        """The model's vocabulary may be larger or smaller than the tokenizer's."""
        start = time.thread_time()
        bits = b"" if self.error else self._matcher.compute_bitmask()
        self.credit.spend(time.thread_time() - start)
        if self.error:  # llguidance would just let it end
            bits = b""
        return np.frombuffer(bits[: self._mask_bytes].ljust(self._mask_bytes, b"\0"), np.uint8)


class Grammars:
    """Compiles for one vocabulary. Indexing that holds the interpreter lock for about a second."""

    def __init__(self, tokenizer_json: str, limits: Limits) -> None:
        self._end_token_ids = limits.eos_token_ids
        self._vocabulary = LLTokenizer(tokenizer_json, None, limits.eos_token_ids)
        self._mask_bytes = -(-limits.vocab_size // 8)
        self._compiled = lru_cache(maxsize=64)(self._compile)

    def guide(self, params: SamplingParams) -> Matcher:
        """After `check_structure`."""
        [(kind, source)] = (params.structured_outputs or {}).items()
        compiled = self._compiled(kind, source)
        guide = compiled.copy()
        if not compiled.error:
            guide.credit = _Credit(params.beam_width or params.n)
        return guide

    def _compile(self, kind: str, source: str) -> Matcher:
        matcher = LLMatcher(self._vocabulary, _grammar(kind, source), log_level=0, limits=_LIMITS)
        guide = Matcher(matcher, self._end_token_ids, self._mask_bytes)
        guide.masks([])  # the first is the slowest, and here it holds nobody up
        return guide


def check_structure(structure: Mapping[str, str]) -> None:
    """Refuse what does not compile, or could bring down the process that tries."""
    _check(*next(iter(structure.items())))


@lru_cache(maxsize=256)
def _check(kind: str, source: str) -> None:
    _SANDBOX.run({"kind": kind, "source": source})


def validate(kind: str, source: str) -> str:
    """The sandbox's side of `check_structure`."""
    failed, messages = LLMatcher.validate_grammar_with_warnings(_grammar(kind, source))
    if failed:
        raise ValueError(messages[0])
    return ""


def _grammar(kind: Any, source: str) -> str:
    if kind == "json":
        return LLMatcher.grammar_from_json_schema(
            _with_required_tags(json.loads(source)), overrides=JSON_OPTIONS
        )
    return grammar_from(kind, source)


def json_rule(schema: Mapping[str, Any]) -> str:
    """The right-hand side of a Lark rule that matches a schema."""
    return f"%json {json.dumps({**_with_required_tags(schema), 'x-guidance': JSON_OPTIONS})}"


def _with_required_tags(schema: Any) -> Any:
    """llguidance needs a `oneOf`'s branches to be disjoint, but pydantic's tags may be optional."""
    if isinstance(schema, list):
        return list(map(_with_required_tags, schema))
    if not isinstance(schema, Mapping):
        return schema
    result = {key: _with_required_tags(value) for key, value in schema.items()}
    match result:
        case {"oneOf": [*branches], "discriminator": {"propertyName": str(tag)}}:
            result["oneOf"] = [{"allOf": [branch, {"required": [tag]}]} for branch in branches]
            del result["discriminator"]
    return result
