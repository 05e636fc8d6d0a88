"""Structured output, through llguidance. It releases the GIL while it compiles."""

import copy
import json
import math
import time
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Self

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from

from octavo.engine.limits import Limits
from octavo.engine.request import Request
from octavo.engine.sampling_params import SamplingParams
from octavo.engine.structured import Guide, draft_masks
from octavo.text.reasoning_guide import ReasoningGuide, TokenMasks
from octavo.text.sandbox import Sandbox

# With free whitespace, a model may write it for ever. Leniency would let invalid JSON through.
JSON_OPTIONS: Any = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "lenient": False,
    "coerce_one_of": False,
}

# Every request in a step waits for its masks, so their time is limited. Most take 0.1 ms.
_MAX_BUDGET_S = 0.5
_REFILL_PER_STEP_S = 0.02  # shared by a request's sequences
_MIN_REFILL_PER_MASK_S = 0.002

_SANDBOX = Sandbox(f"{__name__}:validate", param="structured_outputs")
_LIMITS = LLParserLimits(verbose_errors=False)  # errors are logged, and must hold no output


class _TimeBudget:
    """A token bucket of the time that one request's sequences may spend on masks."""

    def __init__(self, num_sequences: int) -> None:
        self.is_exhausted = False  # for good: it does not refill after that
        self._seconds = _MAX_BUDGET_S
        self._refill_s = max(_REFILL_PER_STEP_S / num_sequences, _MIN_REFILL_PER_MASK_S)

    def spend(self, seconds: float) -> None:
        self._seconds = min(self._seconds + self._refill_s - seconds, _MAX_BUDGET_S)
        if self._seconds < 0:
            self.is_exhausted = True


class Matcher:
    """One sequence's position in a grammar. Implements `Guide`."""

    def __init__(self, matcher: LLMatcher, end_token_ids: list[int], mask_bytes: int) -> None:
        self.budget = _TimeBudget(1)  # copies share it
        self._matcher = matcher
        self._mask_bytes = mask_bytes
        self._end_token_ids = end_token_ids

    @property
    def error(self) -> str:
        return "it is too complex" if self.budget.is_exhausted else self._matcher.get_error()

    def masks(self, draft_token_ids: list[int]) -> np.ndarray:
        return draft_masks(self, draft_token_ids, self._end_token_ids)

    def advance(self, token_id: int) -> None:
        self._matcher.consume_token(token_id)

    def copy(self) -> Self:
        clone = copy.copy(self)
        clone._matcher = self._matcher.deep_copy()
        return clone

    def next_mask(self) -> np.ndarray:
        start = time.thread_time()
        bits = b"" if self.error else self._matcher.compute_bitmask()
        self.budget.spend(time.thread_time() - start)
        if self.error:  # llguidance would allow the end token, which would look like success
            bits = b""
        # The model's vocabulary may be larger or smaller than the tokenizer's.
        bits = bits[: self._mask_bytes].ljust(self._mask_bytes, b"\0")
        return np.frombuffer(bits, np.uint8)


class Grammars:
    """Compiles grammars for one vocabulary. Creating it holds the GIL for about a second."""

    def __init__(self, tokenizer_json: str, limits: Limits) -> None:
        self._end_token_ids = limits.eos_token_ids
        self._vocabulary = LLTokenizer(tokenizer_json, None, limits.eos_token_ids)
        self._mask_bytes = math.ceil(limits.vocab_size / 8)
        self._tokens = TokenMasks(self._vocabulary, self._mask_bytes, limits.eos_token_ids)
        self._compiled = lru_cache(maxsize=64)(self._compile)

    def guide(self, request: Request) -> Guide:
        """For a guided request that has passed `check_structure`."""
        params = request.params
        grammar = self._matcher(params) if params.structured_outputs else None
        if request.reasoning is not None:
            budget = params.thinking_token_budget
            return ReasoningGuide(request.reasoning, budget, grammar, self._tokens)
        assert grammar is not None
        return grammar

    def _matcher(self, params: SamplingParams) -> Matcher:
        [(kind, source)] = (params.structured_outputs or {}).items()
        compiled = self._compiled(kind, source)
        guide = compiled.copy()
        if not compiled.error:
            guide.budget = _TimeBudget(params.beam_width or params.n)
        return guide

    def _compile(self, kind: str, source: str) -> Matcher:
        matcher = LLMatcher(self._vocabulary, _grammar(kind, source), log_level=0, limits=_LIMITS)
        guide = Matcher(matcher, self._end_token_ids, self._mask_bytes)
        guide.masks([])  # the first mask is the slowest, and here no step waits for it
        return guide


def check_structure(structure: Mapping[str, str]) -> None:
    """Refuse what does not compile, or could bring down the process that tries."""
    [(kind, source)] = structure.items()
    _check_in_sandbox(kind, source)


@lru_cache(maxsize=256)
def _check_in_sandbox(kind: str, source: str) -> None:
    _SANDBOX.run({"kind": kind, "source": source})


def validate(kind: str, source: str) -> str:
    """The sandbox's job for `check_structure`."""
    failed, messages = LLMatcher.validate_grammar_with_warnings(_grammar(kind, source))
    if failed:
        raise ValueError(messages[0])
    return ""


def _grammar(kind: Any, source: str) -> str:
    if kind == "json":
        schema = _with_required_tags(json.loads(source))
        return LLMatcher.grammar_from_json_schema(schema, overrides=JSON_OPTIONS)
    return grammar_from(kind, source)


def structure_rule(structure: Mapping[str, str]) -> str:
    """The right-hand side of a Lark rule that matches what has passed `check_structure`."""
    [(kind, source)] = structure.items()
    if kind == "json":
        return json_rule(json.loads(source))
    lark = _grammar(kind, source)
    if kind == "regex":
        lark = json.loads(lark)["grammars"][0]["lark_grammar"]
    return f"%lark {{\n{lark}\n}}"


def json_rule(schema: Mapping[str, Any]) -> str:
    """The right-hand side of a Lark rule that matches a schema."""
    with_options = _with_required_tags(schema) | {"x-guidance": JSON_OPTIONS}
    return f"%json {json.dumps(with_options)}"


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
