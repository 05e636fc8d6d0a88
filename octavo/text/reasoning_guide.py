"""Ends reasoning at its budget, and lets a grammar begin only after it."""

import copy
from collections.abc import Iterable
from functools import lru_cache
from typing import Self

import numpy as np
from llguidance import LLTokenizer

from octavo.engine.structured import Guide, ReasoningBlock, allows, draft_masks
from octavo.text.reasoning import Thinking


class TokenMasks:
    """What all guides of one vocabulary share."""

    def __init__(self, vocabulary: LLTokenizer, mask_bytes: int, end_token_ids: list[int]) -> None:
        self.vocabulary = vocabulary
        self.end_token_ids = end_token_ids
        self.any_token = np.full(mask_bytes, 0xFF, np.uint8)
        self.any_but_the_end = ~self._of(end_token_ids)
        self.first_token_of = lru_cache(maxsize=256)(self._first_token_of)

    def _first_token_of(self, text: bytes) -> np.ndarray:
        return self._of(self.vocabulary.tokenize_bytes(text, parse_special=True)[:1])

    def _of(self, token_ids: Iterable[int]) -> np.ndarray:
        bits = np.zeros(8 * len(self.any_token), np.bool_)
        bits[[token_id for token_id in token_ids if token_id < len(bits)]] = True
        return np.packbits(bits, bitorder="little")


class ReasoningGuide:
    """Implements `Guide`."""

    def __init__(
        self, block: ReasoningBlock, budget: int | None, grammar: Guide | None, tokens: TokenMasks
    ) -> None:
        self._thinking = Thinking.at_start(block)
        self._budget = budget
        self._tokens = tokens
        self._initial_grammar = grammar  # shared, so it never advances
        # An answer may begin like the opening tag, so it is followed for as long as it fits.
        self._grammar = _copy_of(grammar)

    @property
    def error(self) -> str:
        return "" if self._grammar is None else self._grammar.error

    def masks(self, draft: list[int]) -> np.ndarray:
        return draft_masks(self, draft, self._tokens.end_token_ids)

    def next_mask(self) -> np.ndarray:
        thinking = self._thinking
        tokens = self._tokens
        if thinking.phase == "reasoning":
            return self._while_reasoning()
        if self._initial_grammar is None:
            return tokens.any_token
        if self._grammar is None:
            return tokens.first_token_of(thinking.rest_of_tag)
        mask = self._grammar.next_mask()
        if thinking.phase == "answer" or self._grammar.error:
            return mask
        return mask | tokens.first_token_of(thinking.rest_of_tag)

    def advance(self, token_id: int) -> None:
        thinking = self._thinking
        before = thinking.phase
        if before != "answer":
            thinking.advance(self._tokens.vocabulary.decode_bytes([token_id]))

        if thinking.phase == "reasoning":
            self._grammar = None
        elif before == "reasoning":
            self._grammar = _copy_of(self._initial_grammar)
        elif self._grammar is not None:
            if thinking.phase == "answer" or allows(self._grammar.next_mask(), token_id):
                self._grammar.advance(token_id)
            else:
                self._grammar = None

    def copy(self) -> Self:
        clone = copy.copy(self)
        clone._thinking = copy.copy(self._thinking)
        clone._grammar = _copy_of(self._grammar)
        return clone

    def _while_reasoning(self) -> np.ndarray:
        rest = self._thinking.rest_of_tag
        has_grammar = self._initial_grammar is not None
        is_spent = self._budget is not None and self._thinking.num_tokens >= self._budget
        # A token such as `>{` would end the tag, and begin the answer behind the grammar's back.
        if is_spent or (has_grammar and len(rest) == 1):
            return self._tokens.first_token_of(rest)
        return self._tokens.any_but_the_end if has_grammar else self._tokens.any_token


def _copy_of(guide: Guide | None) -> Guide | None:
    return None if guide is None else guide.copy()
