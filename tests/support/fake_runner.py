"""A runner whose "KV" for a token is the whole history that led to it."""

import zlib
from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from octavo.engine.scores import TokenScores
from octavo.engine.step import (
    FAILED,
    NULL_BLOCK,
    NULL_STATE,
    Candidates,
    HostCopies,
    RowSetup,
    Span,
    StepResult,
)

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
    logprobs = next_logprobs(request, history)
    order = np.argsort(-logprobs)
    return order, logprobs[order], logprobs[order], np.arange(VOCAB_SIZE) + 1


@dataclass
class Row:
    setup: RowSetup
    token_ids: list[int]
    tables: list[list[int]]


class FakeRunner:
    """Fails unless every position that a span attends to holds that span's own history."""

    def __init__(self, limits):
        self.block_size = limits.block_size
        self.groups = limits.cache_groups
        self.num_states = limits.num_states
        self.states = {}
        self.slots = {}
        self.host_blocks = {}
        self.host_states = {}
        self.limits = limits
        self.rows = {}
        self.adapters = {}
        self.num_tokens_run = 0

    def run(self, plan):
        self._prepare(plan)
        spans = list(map(Span, *(column.tolist() for column in plan.spans)))
        assert len({span.row for span in spans}) == len(spans)
        guesses = [token for span in spans for token in self._guess(span)]
        for span in spans:
            self._store(span)
        if self.num_states:
            self._scan(spans, plan.snapshots)
        by_row = {span.row: span for span in spans}
        for group, row, position, block in plan.slot_copies:
            assert by_row[row].start <= position < by_row[row].end
            slot = (block, position % self.block_size)
            self.slots[slot] = self._kv(self.rows[row], group, position)
        outputs = defaultdict(list)
        for span in spans:
            self._attend(span)
            self._score_prompt(span, outputs)
            self._sample(span, outputs)
        candidates = [np.array(field) for field in zip(*outputs["candidates"], strict=True)]
        return StepResult(
            outputs["token_ids"],
            TokenScores.join(outputs["scores"]) if outputs["scores"] else None,
            TokenScores.join(outputs["prompt_scores"]),
            np.array(outputs["logits"]),
            np.array(outputs["prompt_logits"]),
            Candidates(*candidates) if candidates else None,
            np.array(guesses),
        )

    def _prepare(self, plan):
        blocks, states = plan.host_blocks or HostCopies(), plan.host_states or HostCopies()
        offsets = range(self.block_size)
        for target, source in blocks.stores.items():
            assert NULL_BLOCK < target <= self.limits.num_host_blocks
            self.host_blocks[target] = [self.slots.get((source, offset)) for offset in offsets]
        for target, source in states.stores.items():
            assert NULL_STATE < target <= self.limits.num_host_states
            self.host_states[target] = self.states[source]
        self.slots |= {
            (target, offset): self.slots.get((source, offset))
            for target, source in plan.block_copies.items()
            for offset in range(self.block_size)
        }
        for target, source in blocks.loads.items():
            self.slots |= {(target, offset): self.host_blocks[source][offset] for offset in offsets}
        self.states |= {target: self.host_states[source] for target, source in states.loads.items()}
        self.adapters |= plan.adapters
        for setup in plan.setups:
            row = Row(setup, list(setup.token_ids), [list(table) for table in setup.block_tables])
            self.rows[setup.row] = row
            if setup.encode:
                self._encode(row)
        for row, position, token in plan.new_tokens:
            self.rows[row].token_ids[position : position + 1] = [token]
        for group, row, index, block in plan.table_updates:
            table = self.rows[row].tables[group]
            if block == NULL_BLOCK:
                table[index] = block
            else:
                assert index == len(table)
                table.append(block)

    def _guess(self, span):
        """Two guesses of three are right."""
        row = self.rows[span.row]
        for position in range(span.end - span.num_to_draft, span.end):
            token = next_token(self._request(row), row.setup.seed, row.token_ids[:position])
            row.token_ids[position : position + 1] = [(token + (position % 3 == 0)) % VOCAB_SIZE]
        return row.token_ids[span.end - span.num_to_draft : span.end]

    def _scan(self, spans, snapshots):
        """A state is its history too. Spans run in any order, so none may write another's slot."""
        stores = [(span.row, span.end - max(span.samples - 1, 0), span.state_to) for span in spans]
        stores += snapshots
        assert len({slot for _, _, slot in stores}) == len(stores)
        assert len({(row, position) for row, position, _ in stores}) == len(stores)
        for span in spans:
            row = self.rows[span.row]
            assert (span.state_from == NULL_STATE) == (span.start == 0)
            assert not span.start or self.states[span.state_from] == self._kv(
                row, 0, span.start - 1
            )
            for writer, position, slot in stores:
                assert NULL_STATE < slot <= self.num_states
                if writer == span.row:
                    assert span.start < position <= span.end
                else:
                    assert slot != span.state_from
        for row, position, slot in stores:
            self.states[slot] = self._kv(self.rows[row], 0, position - 1)

    def _encode(self, row):
        for index, group in enumerate(self.groups):
            if group.kind == "encoder":
                for position in range(len(row.setup.request.encoder_token_ids)):
                    self.slots[self._slot(row, index, position)] = self._kv(row, index, position)

    def _store(self, span):
        row = self.rows[span.row]
        assert span.start < span.end <= len(row.token_ids)
        self.num_tokens_run += span.end - span.start
        for index, group in enumerate(self.groups):
            if group.kind != "encoder":
                for position in range(max(span.start, span.write_from), span.end):
                    self.slots[self._slot(row, index, position)] = self._kv(row, index, position)

    def _attend(self, span):
        row = self.rows[span.row]
        for index, group in enumerate(self.groups):
            visible = {
                "full": range(span.end),
                "window": range(max(span.start + 1 - group.window, 0), span.end),
                "encoder": range(len(row.setup.request.encoder_token_ids)),
            }
            for position in visible[group.kind]:
                stored = self.slots[self._slot(row, index, position)]
                assert stored == self._kv(row, index, position)

    def _score_prompt(self, span, outputs):
        row = self.rows[span.row]
        request = self._request(row)
        scoring = range(span.score_from, span.score_until)
        assert all(span.start <= position < span.end for position in scoring)
        histories = [row.token_ids[: position + 2] for position in scoring]
        outputs["prompt_scores"].append(scores_of(request, histories, 4))
        if span.returns_logits:
            positions = range(span.start, span.end)
            outputs["prompt_logits"] += logits_of(request, row.token_ids, positions)

    def _sample(self, span, outputs):
        row = self.rows[span.row]
        request = self._request(row)
        given = list(row.token_ids)
        for position in range(span.end - span.samples + 1, span.end + 1):
            history = given[:position]
            token = next_token(request, row.setup.seed, history)
            row.token_ids[position : position + 1] = [token]
            outputs["token_ids"].append(FAILED if row.setup.seed == POISON else token)
            if request.params.logprobs is not None:
                outputs["scores"].append(scores_of(request, [[*history, token]], VOCAB_SIZE))
            if request.params.return_logits:
                outputs["logits"] += logits_of(request, history, [position - 1])
            if row.setup.num_candidates:
                outputs["candidates"].append(candidates_of(request, history))

    def _request(self, row):
        """With whichever adapter is in its slot by now."""
        return replace(row.setup.request, adapter=self.adapters.get(row.setup.adapter_slot))

    def _kv(self, row, group, position):
        setup = row.setup
        is_encoder = self.groups[group].kind == "encoder"
        history = position if is_encoder else row.token_ids[: position + 1]
        adapter = self.adapters.get(setup.adapter_slot)
        return group, context(setup.request), adapter and adapter.digest, history

    def _slot(self, row, group, position):
        index, offset = divmod(position, self.block_size)
        block = row.tables[group][index]
        assert block != NULL_BLOCK, "it was freed"
        return block, offset
