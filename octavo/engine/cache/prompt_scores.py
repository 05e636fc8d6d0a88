"""A prompt's scores, kept block by block so that the prefix cache can share them."""

from octavo.engine.scores import TokenScores


class PromptScores:
    """Position i yields the score of token i + 1, so a block's key determines its tokens' scores.

    A block's scores are published when they are planned, and filled in when that step retires.
    Results retire in the order they were planned, so whoever shares them reads them filled.
    """

    def __init__(
        self,
        first_block: int,
        cached: list[TokenScores],
        partial: TokenScores | None,
        length: int,
        top_k: int,
        block_size: int,
    ) -> None:
        """Blocks before `first_block` are not scored. `cached` follow, and then `partial`."""
        self.top_k = top_k
        self._block_size = block_size
        self._first_block = first_block
        self._partial = partial
        first_own = (first_block + len(cached)) * block_size
        self.first_missing = first_own + len(partial or ())  # a token's index
        self._blocks = cached + [
            TokenScores.zeros(min(block_size, length - start), top_k)
            for start in range(first_own, length, block_size)
        ]

    def of_block(self, index: int) -> TokenScores | None:
        if index < self._first_block:
            return None
        return self._blocks[index - self._first_block]

    def copy_partial(self) -> None:
        """When the first span retires: they may have been only planned at admission."""
        if self._partial is not None:
            self.write(self.first_missing - len(self._partial), self._partial)
            self._partial = None

    def write(self, first_token: int, scores: TokenScores) -> None:
        done = 0
        while done < len(scores):
            index, offset = divmod(first_token + done, self._block_size)
            part = scores.view(done, done + self._block_size - offset, self.top_k)
            self._blocks[index - self._first_block].write(offset, part)
            done += len(part)

    def joined(self) -> TokenScores:
        """One row per prompt token; zeros for those that were not scored."""
        skipped = TokenScores.zeros(self._first_block * self._block_size, self.top_k)
        scored = (block.view(0, len(block), self.top_k) for block in self._blocks)
        return TokenScores.join([skipped, *scored])
