"""A runner whose "KV" for a token is the whole history that led to it."""

import zlib
from dataclasses import replace

import numpy as np

from octavo.engine.scores import TokenScores
from octavo.engine.step import FAILED, NULL_BLOCK, Candidates, Span, StepResult

VOCAB_SIZE = 4
EOS = 3
POISON = 9999  # a seed whose sequence gets non-finite logits


def context(request):
    table = None if request.prompt_table is None else request.prompt_table.tolist()
    adapter = request.adapter and request.adapter.digest
    return request.cache_salt, tuple(request.encoder_token_ids), adapter, table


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


def next_logprobs(request, history):
    histories = [[*history, token] for token in range(VOCAB_SIZE)]
    digests = [zlib.crc32(repr((context(request), each)).encode()) for each in histories]
    return -np.array(digests, np.float32) / 2**32


def candidates_of(request, history):
    order = np.argsort(-(logprobs := next_logprobs(request, history)))
    return order, logprobs[order], logprobs[order], np.arange(VOCAB_SIZE) + 1


class FakeRunner:
    def __init__(self, block_size):
        self.block_size = block_size
        self.slots = {}
        self.rows = {}  # row: (setup, token ids, blocks)
        self.adapters = {}
        self.num_tokens_run = 0

    def run(self, plan):
        self.slots |= {
            (target, offset): self.slots.get((source, offset))
            for target, source in plan.block_copies.items()
            for offset in range(self.block_size)
        }
        self.adapters |= plan.adapters
        for setup in plan.setups:
            self.rows[setup.row] = setup, list(setup.token_ids), list(setup.blocks)
            for position in range(len(setup.request.encoder_token_ids) * setup.encode):
                self._write(
                    setup.encoder_blocks, position, (context(self._request(setup)), position)
                )
        for row, position, token in plan.new_tokens:
            self.rows[row][1][position : position + 1] = [token]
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
                self._write(
                    blocks, position, (context(self._request(setup)), token_ids[: position + 1])
                )

        sampled, scores, prompt_scores, logits, prompt_logits, candidates = [], [], [], [], [], []
        for span in spans:
            setup, token_ids, _ = self.rows[span.row]
            request = self._request(setup)
            self._check_history(span.row, span.end)
            scoring = range(span.score_from, span.score_until)
            assert all(span.start <= position < span.end for position in scoring)
            prompt_scores.append(scores_of(request, [token_ids[: p + 2] for p in scoring], 4))
            if span.returns_logits:
                prompt_logits += logits_of(request, token_ids, range(span.start, span.end))
            given = list(token_ids)
            for position in range(span.end - span.samples + 1, span.end + 1):
                history = given[:position]
                token = next_token(request, setup.seed, history)
                token_ids[position : position + 1] = [token]
                sampled.append(FAILED if setup.seed == POISON else token)
                if request.params.logprobs is not None:
                    scores.append(scores_of(request, [[*history, token]], VOCAB_SIZE))
                if request.params.return_logits:
                    logits += logits_of(request, history, [position - 1])
                if setup.num_candidates:
                    candidates.append(candidates_of(request, history))
        return StepResult(
            sampled,
            TokenScores.join(scores) if scores else None,
            TokenScores.join(prompt_scores),
            np.array(logits),
            np.array(prompt_logits),
            Candidates(*map(np.array, zip(*candidates, strict=True))) if candidates else None,
        )

    def _request(self, setup):
        """With whichever adapter is in its slot by now."""
        return replace(setup.request, adapter=self.adapters.get(setup.adapter_slot))

    def _check_history(self, row, end):
        setup, token_ids, blocks = self.rows[row]
        own = context(self._request(setup))
        for position in range(end):
            assert self._read(blocks, position) == (own, token_ids[: position + 1])
        for position in range(len(setup.request.encoder_token_ids)):
            assert self._read(setup.encoder_blocks, position) == (own, position)

    def _write(self, blocks, position, value):
        assert blocks[position // self.block_size] != NULL_BLOCK
        self.slots[blocks[position // self.block_size], position % self.block_size] = value

    def _read(self, blocks, position):
        return self.slots[blocks[position // self.block_size], position % self.block_size]
