"""A sample's logprobs, a delta at a time."""

from collections.abc import Iterable, Sequence

from octavo.calls.logprobs import MAX_PENDING_TOKENS, Logprobs, Position
from octavo.engine.request import Delta
from octavo.text.tokenizer import Tokenizer


class StreamedLogprobs:
    """Keeps the sample's tokens, since a token's text depends on those before it."""

    def __init__(self, context: Sequence[int], tokenizer: Tokenizer | None) -> None:
        """`context` is the prompt, or its `decoding_context`."""
        self._token_ids = list(context)
        self._tokenizer = tokenizer

    def push(self, delta: Delta) -> Iterable[Position]:
        """An entry for each of the delta's tokens, built when it is read."""
        if delta.scores is None:
            return ()
        start = len(self._token_ids)
        self._token_ids += delta.token_ids
        return Logprobs(delta.scores, self._token_ids, start, self._tokenizer).entries()


def decoding_context(prompt_token_ids: list[int], tokenizer: Tokenizer | None) -> list[int]:
    """As much of a prompt as the text of the next tokens depends on.

    Its last tokens may begin a character. Of the earlier ones it only matters whether any is an
    ordinary token, because some tokenizers drop the space before the first word.
    """
    special_ids = tokenizer.special_ids if tokenizer else set()
    tail = prompt_token_ids[-MAX_PENDING_TOKENS:]
    for token_id in prompt_token_ids[:-MAX_PENDING_TOKENS]:
        if token_id not in special_ids:
            return [token_id, *tail]
    return tail


def most_likely(position: Position, count: int) -> list[int]:
    """The ids of a position's `count` best entries. The actual token need not be among them."""
    return sorted(position, key=lambda token_id: -position[token_id].finite)[:count]
