"""When a sequence ends."""

from typing import NamedTuple

from octavo.engine.cache.tokens import Tokens
from octavo.engine.limits import Limits
from octavo.engine.request import FinishReason, Request
from octavo.engine.step import FAILED


class Ending(NamedTuple):
    finish_reason: FinishReason
    stop_reason: int | None = None  # a stop token that the request named


class StopRule:
    """Fixed at arrival, and shared by a request's sequences. Stop strings are found outside."""

    def __init__(self, request: Request, limits: Limits) -> None:
        params = request.params
        self.max_length = len(request.prompt_token_ids) + limits.max_new_tokens(request)
        # The last new token is never run. Nor is the last of a prompt that is only scored, if it
        # lies just past the context.
        last_run = max(self.max_length - 1, len(request.prompt_token_ids))
        self.max_positions = min(last_run, limits.max_model_len)

        self._requested_ids = frozenset(params.stop_token_ids or ())
        self._words = request.stop_word_ids
        self._min_tokens = params.min_tokens
        eos_token_ids = () if params.ignore_eos else limits.eos_token_ids
        self.token_ids = self._requested_ids.union(eos_token_ids)
        # Short of `max_length`, no other token can end a sequence.
        word_endings = [word[-1] for word in self._words]
        self.ids_to_check = self.token_ids.union(word_endings, [FAILED])

    def ending(self, tokens: Tokens, token_id: int | None) -> Ending | None:
        """If this token came next. None is the end of a prompt that is only scored."""
        if token_id in self.token_ids:
            return Ending("stop", token_id if token_id in self._requested_ids else None)
        if self._words and self._completes_word(tokens, token_id):
            return Ending("stop")
        length = len(tokens.ids) if token_id is None else len(tokens.ids) + 1
        return Ending("length") if length == self.max_length else None

    def _completes_word(self, tokens: Tokens, token_id: int | None) -> bool:
        if tokens.num_generated < self._min_tokens:
            return False
        for *stem, last in self._words:
            if last != token_id or len(stem) > tokens.num_generated:
                continue
            if stem == tokens.ids[len(tokens.ids) - len(stem) :]:
                return True
        return False
