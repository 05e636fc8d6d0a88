"""One text or a pair as a pooling model takes it: cut to fit, and then given its special tokens."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

from octavo.engine.errors import InvalidRequestError
from octavo.text.tokenizer import Tokenizer

Side = Literal["left", "right"]


class Segments(NamedTuple):
    token_ids: list[int]
    second_start: int = 0  # of token type 1, if there is any


def join_segments(
    tokenizer: Tokenizer, parts: Sequence[list[int]], limit: int | None, side: Side
) -> Segments:
    """`parts` have no special tokens. The backend's own truncation is state that threads share."""
    frame, type_offset = _frame(tokenizer, len(parts))
    if limit is not None:
        room = limit - sum(map(len, frame))
        if room < len(parts):
            problem = f"is {limit}, which the special tokens leave no room in"
            raise InvalidRequestError("truncate_prompt_tokens", problem)
        lengths = _longest_first(list(map(len, parts)), room)
        parts = [cut(part, length, side) for part, length in zip(parts, lengths, strict=True)]

    token_ids = list(frame[0])
    second_start = 0
    for index, (part, after) in enumerate(zip(parts, frame[1:], strict=True)):
        if index == 1 and type_offset is not None:
            second_start = len(token_ids) + type_offset
        token_ids += part + after
    return Segments(token_ids, second_start)


def cut(token_ids: list[int], length: int, side: Side) -> list[int]:
    """`side` is the one that is lost."""
    return token_ids[:length] if side == "right" else token_ids[max(len(token_ids) - length, 0) :]


def _longest_first(lengths: list[int], room: int) -> list[int]:
    """As tokenizers divides the room: the longer text gives way first, and gets an odd token."""
    if len(lengths) == 1 or sum(lengths) <= room:
        return [min(length, room) for length in lengths]
    shorter = min(*lengths, room // 2)
    return [shorter, room - shorter] if lengths[0] <= lengths[1] else [room - shorter, shorter]


@lru_cache(maxsize=16)
def _frame(tokenizer: Tokenizer, num_texts: int) -> tuple[list[list[int]], int | None]:
    """The special tokens around the texts, and where type 1 begins relative to the second."""
    probe = tokenizer.pretrained.backend_tokenizer.encode(*["a"] * num_texts)
    frame: list[list[int]] = [[] for _ in range(num_texts + 1)]
    num_begun = 0
    for token_id, text in zip(probe.ids, probe.sequence_ids, strict=True):
        if text is None:
            frame[num_begun].append(token_id)
        else:
            num_begun = text + 1
    if num_texts == 1 or 1 not in probe.type_ids:
        return frame, None
    return frame, probe.type_ids.index(1) - probe.sequence_ids.index(1)
