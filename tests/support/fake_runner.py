"""A runner whose "KV" for a token is the whole history that led to it."""

import zlib

import numpy as np

from octavo.engine.scores import TokenScores
from octavo.engine.step import FAILED, NULL_BLOCK, Span, StepResult

VOCAB_SIZE = 4
EOS = 3
POISON = 9999  # a seed whose sequence gets non-finite logits


def context(request):
    return request.cache_salt, tuple(request.encoder_token_ids)


def next_token(request, seed, history):
    return zlib.crc32(repr((context(request), seed, tuple(history))).encode()) % VOCAB_SIZE


def scores_of(request, histories, top_k):
    """Numbers that depend on nothing but each history, the scored token included."""
    values = [zlib.crc32(repr((context(request), tuple(h))).encode()) % 10_000 for h in histories]
    table = np.array(values, np.int32).reshape(-1, 1) + np.arange(1 + top_k, dtype=np.int32)
    return TokenScores(table, -table.astype(np.float32), table[:, 0])


def logits_of(request, token_ids, positions):
    histories = [token_ids[: position + 1] for position in positions]
    return scores_of(request, histories, VOCAB_SIZE - 1).logprobs.tolist()


class FakeRunner:
    def __init__(self, block_size):
        self.block_size = block_size
        self.slots = {}
        self.rows = {}  # row: (setup, token ids, blocks)
        self.num_tokens_run = 0

    def run(self, plan):
        for setup in plan.setups:
            self.rows[setup.row] = setup, list(setup.token_ids), list(setup.blocks)
            for position in range(len(setup.request.encoder_token_ids) * setup.encode):
                self._write(setup.encoder_blocks, position, (context(setup.request), position))
        for row, index, block in plan.new_blocks:
            assert index == len(self.rows[row][2])
            self.rows[row][2].append(block)

        spans = list(map(Span, *(column.tolist() for column in plan.spans)))
        assert len({span.row for span in spans}) == len(spans)
        for row, start, end, write_from, *_ in spans:
            setup, token_ids, blocks = self.rows[row]
            assert start < end <= len(token_ids)
            self.num_tokens_run += end - start
            for position in range(max(start, write_from), end):
                self._write(blocks, position, (context(setup.request), token_ids[: position + 1]))

        sampled, scores, prompt_scores, logits, prompt_logits = [], [], [], [], []
        for span in spans:
            setup, token_ids, _ = self.rows[span.row]
            request = setup.request
            self._check_history(span.row, span.end)
            scoring = range(span.score_from, span.score_until)
            assert all(span.start <= position < span.end for position in scoring)
            prompt_scores.append(scores_of(request, [token_ids[: p + 2] for p in scoring], 4))
            if span.returns_logits:
                prompt_logits += logits_of(request, token_ids, range(span.start, span.end))
            if span.samples:
                token_ids.append(next_token(request, setup.seed, token_ids))
                sampled.append(FAILED if setup.seed == POISON else token_ids[-1])
                if request.params.logprobs is not None:
                    scores.append(scores_of(request, [token_ids], VOCAB_SIZE))
                if request.params.return_logits:
                    logits += logits_of(request, token_ids, [span.end - 1])
        return StepResult(
            sampled,
            TokenScores.join(scores) if scores else None,
            TokenScores.join(prompt_scores),
            np.array(logits),
            np.array(prompt_logits),
        )

    def _check_history(self, row, end):
        setup, token_ids, blocks = self.rows[row]
        for position in range(end):
            assert self._read(blocks, position) == (
                context(setup.request),
                token_ids[: position + 1],
            )
        for position in range(len(setup.request.encoder_token_ids)):
            assert self._read(setup.encoder_blocks, position) == (context(setup.request), position)

    def _write(self, blocks, position, value):
        assert blocks[position // self.block_size] != NULL_BLOCK
        self.slots[blocks[position // self.block_size], position % self.block_size] = value

    def _read(self, blocks, position):
        return self.slots[blocks[position // self.block_size], position % self.block_size]
