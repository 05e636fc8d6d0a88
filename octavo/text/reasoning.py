"""Where a sample stands in its reasoning, token by token."""

from dataclasses import dataclass, field

from octavo.engine.structured import Phase, ReasoningBlock
from octavo.text.markup import HARMONY, Tags
from octavo.text.tokenizer import Tokenizer


def block_after(tags: Tags, turn: str) -> ReasoningBlock:
    """`turn` is what a prompt has of the reply. Tags before it do not count."""
    opened = turn.rfind(tags.opener)
    closed = turn.rfind(tags.closer)
    repeats = tags == HARMONY  # whose closer begins a new message
    phase: Phase = "undecided"
    if opened > closed:
        phase = "reasoning"
    elif closed >= 0 and not repeats:
        phase = "answer"
    return ReasoningBlock(tags.opener, tags.closer, phase, repeats)


def block_in_prompt(tags: Tags, token_ids: list[int], tokenizer: Tokenizer) -> ReasoningBlock:
    """Without messages, the reply is taken to begin at the last special token that is no tag."""
    boundaries = tokenizer.special_ids - tokenizer.special_tokens_in("".join(tags)).keys()
    start = len(token_ids)
    while start and token_ids[start - 1] not in boundaries:
        start -= 1
    turn = tokenizer.decode(token_ids[start:]).rstrip()
    if not turn.endswith(tags.closer):  # a pair further back may be an example
        turn = turn.rpartition(tags.closer)[2]
    return block_after(tags, turn)


@dataclass(slots=True)
class Thinking:
    """It follows bytes, because a model may spell a tag with any tokens."""

    opener: bytes
    closer: bytes
    phase: Phase
    repeats: bool
    num_tokens: int = 0  # between the tags
    _recent: tuple[bytes, ...] = field(default=(), init=False)  # that may hold the next tag's start

    @staticmethod
    def at_start(block: ReasoningBlock) -> "Thinking":
        return Thinking(block.opener.encode(), block.closer.encode(), block.phase, block.repeats)

    @property
    def rest_of_tag(self) -> bytes:
        """What is missing of the next one."""
        text = b"".join(self._recent)
        tag = self.closer if self.phase == "reasoning" else self.opener
        length = next(n for n in reversed(range(len(tag))) if text.endswith(tag[:n]))
        return tag[length:]

    def advance(self, piece: bytes) -> None:
        if self.phase == "undecided":
            self._look_for_opener(piece)
        elif self.phase == "reasoning":
            self.num_tokens += 1
            self._look_for_closer(piece)

    def _look_for_opener(self, piece: bytes) -> None:
        text = b"".join([*self._recent, piece]).lstrip()
        self._recent = (text,)
        if text.startswith(self.opener):
            self.phase = "reasoning"
            self._recent = ()
        elif not self.opener.startswith(text):
            self.phase = "answer"

    def _look_for_closer(self, piece: bytes) -> None:
        self._recent = (*self._recent[-len(self.closer) :], piece)
        text = b"".join(self._recent)
        if self.closer not in text:
            return
        self.phase = "undecided" if self.repeats else "answer"
        # The tokens from the tag's start on were counted too, but are no reasoning.
        bytes_left = len(text) - text.index(self.closer)
        for token in reversed(self._recent):
            bytes_left -= len(token)
            if bytes_left >= 0:
                self.num_tokens -= 1
        self._recent = ()
