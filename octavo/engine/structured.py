"""What a request's output must look like, and what the engine needs to hold it to that."""

import json
import reprlib
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, Self, TypedDict

import numpy as np

from octavo.engine.errors import InvalidRequestError

MAX_GRAMMAR_LENGTH = 2**18
MAX_NESTING = 64

_PARAM = "structured_outputs"


class StructuredOutputsParams(TypedDict, total=False):
    """Exactly one of these."""

    json: Mapping[str, Any] | str  # a JSON schema
    json_object: bool
    regex: str
    choice: Sequence[str]
    grammar: str  # Lark or GBNF


Phase = Literal["undecided", "reasoning", "answer"]  # undecided: only a leading tag opens


@dataclass(frozen=True, slots=True)
class ReasoningBlock:
    """The tags around a reply's reasoning, and where its output begins."""

    opener: str
    closer: str
    phase: Phase
    repeats: bool = False  # another block may follow the first at once


class Guide(Protocol):
    """One sequence's place in a grammar, or in its reasoning."""

    @property
    def error(self) -> str:
        """If set, no token is allowed any more."""

    def masks(self, draft: list[int], /) -> np.ndarray:
        """Bitmasks of allowed tokens: for the next position, then after each valid draft token."""

    def next_mask(self) -> np.ndarray: ...

    def advance(self, token_id: int) -> None: ...

    def copy(self) -> Self: ...


def draft_masks(guide: Guide, draft: list[int], end_token_ids: Container[int]) -> np.ndarray:
    """[positions, bytes]: the next token's mask, and one after each allowed draft token."""
    lookahead = guide.copy() if draft else guide
    masks = [lookahead.next_mask()]
    for token_id in draft:
        if token_id in end_token_ids or not allows(masks[-1], token_id):
            break
        lookahead.advance(token_id)
        masks.append(lookahead.next_mask())
    return np.stack(masks)


def allows(mask: np.ndarray, token_id: int) -> bool:
    byte, bit = divmod(token_id, 8)
    return bool(mask[byte] & (1 << bit))


def checked_structure(given: Any) -> dict[str, str]:
    """One kind and its source as text, which can be compared, stored and sent."""
    kinds = list(StructuredOutputsParams.__annotations__)
    if not isinstance(given, Mapping):
        given = {"": given}
    chosen = [(kind, value) for kind, value in given.items() if value not in (None, False)]
    if len(chosen) != 1 or chosen[0][0] not in kinds:
        found = reprlib.repr([kind for kind, _ in chosen])
        raise InvalidRequestError(_PARAM, f"must have one of {', '.join(kinds)}, got {found}")
    [(kind, source)] = chosen
    if kind == "json_object":
        kind = "json"
        source = {"type": "object"}
    if kind in ("json", "choice"):
        source = _as_json(kind, source)
    if not isinstance(source, str):
        raise InvalidRequestError(_PARAM, f"needs text as its {kind}, got {reprlib.repr(source)}")
    if len(source) > MAX_GRAMMAR_LENGTH:
        raise InvalidRequestError(
            _PARAM, f"has {len(source):,} characters; the limit is {MAX_GRAMMAR_LENGTH:,}"
        )
    return {kind: source}


def check_nesting(param: str, value: Any) -> None:
    """Level by level, since recursion would overflow on the very input that this refuses."""
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [each for each in level if isinstance(each, Mapping | list | tuple)]
        if not containers:
            return
        level = []
        for container in containers:
            level.extend(container.values() if isinstance(container, Mapping) else container)
    raise InvalidRequestError(param, f"is nested more than {MAX_NESTING} levels deep")


def _as_json(kind: str, source: Any) -> str:
    if isinstance(source, str) and len(source) > 4 * MAX_GRAMMAR_LENGTH:
        return source  # too long whatever its indentation, and slow to parse
    try:
        value = json.loads(source) if isinstance(source, str) else source
        text = json.dumps(value, allow_nan=False, separators=(",", ":"))
    except (ValueError, TypeError, RecursionError) as error:
        raise InvalidRequestError(_PARAM, f"has a {kind} that is not JSON: {error}") from None
    check_nesting(_PARAM, value)
    if kind == "json" and not isinstance(value, Mapping):
        raise InvalidRequestError(_PARAM, "needs an object as its JSON schema")
    is_list_of_strings = isinstance(value, list | tuple) and set(map(type, value)) == {str}
    if kind == "choice" and not is_list_of_strings:
        raise InvalidRequestError(_PARAM, "needs a list of strings as its choice")
    return text
