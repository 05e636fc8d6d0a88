"""Arrivals, aborts, forks, drafts and late results in a tiny pool.

The fake runner checks every block table and adapter slot, and that no freed block is read.
"""

from collections import defaultdict, deque

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from octavo.engine.adapters import Adapter
from octavo.engine.cache_groups import CacheGroup, split_groups
from octavo.engine.errors import InvalidRequestError
from octavo.engine.limits import Limits
from octavo.engine.request import Request
from octavo.engine.sampling_params import SamplingParams
from octavo.engine.scheduling.scheduler import Scheduler
from octavo.engine.scheduling.speculation import Speculation
from octavo.engine.step import NULL_BLOCK
from octavo.text.streams import coalesce
from tests.support.fake_runner import (
    EOS,
    POISON,
    VOCAB_SIZE,
    FakeRunner,
    logits_of,
    next_logprobs,
    next_token,
    scores_of,
)

# Few and similar, so that requests share prefixes.
PROMPTS = st.builds(
    lambda stem, length, tail: (stem * 12)[:length] + tail,
    st.sampled_from([[0], [0, 1]]),
    st.integers(1, 12),
    st.lists(st.integers(0, 2), max_size=3),
)
PARAMS = st.builds(
    SamplingParams,
    n=st.integers(1, 3),
    beam_width=st.sampled_from([None, None, 3, 4]),
    max_tokens=st.none() | st.integers(0, 10),
    ignore_eos=st.booleans(),
    logprobs=st.none() | st.integers(0, 2),
    prompt_logprobs=st.none() | st.integers(0, 2),
    return_logits=st.booleans(),
    return_prompt_logits=st.sampled_from([False, False, True]),
)
EXTRAS = st.fixed_dictionaries(
    {
        "cache_salt": st.sampled_from([None, None, "salt"]),
        "adapter": st.none()
        | st.builds(Adapter, st.sampled_from("abc"), *map(st.just, (0, 0, {}, {}))),
        "prompt_table": st.sampled_from([None, None, np.zeros((1, 1)), np.ones((1, 1))]),
        "priority": st.sampled_from([0, 0, -1, 1]),
        "caller": st.sampled_from("xyz"),
    }
)
DRAFTS = st.tuples(st.integers(0, 10), st.lists(st.integers(0, 3), max_size=4))  # right, then any
ARRIVALS = st.tuples(
    st.just("add"),
    PROMPTS,
    PARAMS,
    st.sampled_from([[1], [1, 2, 1, 2, 0], [1, 2, 1, 2, 1]]),
    EXTRAS,
    DRAFTS,
    st.sampled_from([0, 1, 2, 3, 4, POISON]),
    st.just(0) | st.integers(0, 14),
)
ABORTS = st.tuples(st.just("abort"), st.integers(0, 30), st.none() | st.integers(0, 2))
STEPS = st.tuples(st.just("step"), st.integers(1, 4))
ACTIONS = st.lists(
    st.one_of(ARRIVALS, ARRIVALS, STEPS, STEPS, ABORTS, st.just(("reset",))),
    min_size=8,
    max_size=30,
)


def decoder_layers(*windows):
    """From a window and a number of layers for each kind; a window of 0 is full attention."""
    groups = []
    first = 0
    for window, count in windows:
        layers = list(range(first, first + count))
        groups.append(CacheGroup("window" if window else "full", layers, window))
        first += count
    return groups


WINDOWS = st.integers(1, 6)
FULL = st.just(decoder_layers((0, 1)))
WINDOWED = st.one_of(
    st.builds(lambda window: decoder_layers((window, 1)), WINDOWS),
    st.builds(lambda window: decoder_layers((0, 1), (window, 1)), WINDOWS),
    st.builds(lambda window: decoder_layers((0, 10), (window, 19)), WINDOWS),  # these get padding
    st.builds(lambda window: decoder_layers((window, 1), (window + 3, 1)), WINDOWS),
)


@pytest.mark.parametrize(
    ("layouts", "states"),
    [
        pytest.param(FULL, st.just(0), id="full"),
        pytest.param(WINDOWED, st.just(0), id="windowed", marks=pytest.mark.slow),
        pytest.param(FULL | FULL | WINDOWED, st.integers(2, 16), id="recurrent"),
    ],
)
@settings(max_examples=400)
@given(
    actions=ACTIONS,
    data=st.data(),
    block_size=st.integers(1, 4),
    num_slots=st.integers(12, 40),
    max_num_seqs=st.integers(1, 6),
    budget=st.integers(1, 20),
    depth=st.integers(1, 3),
    caching=st.sampled_from([True, True, False]),
    has_encoder=st.booleans(),
    context=st.sampled_from([7, 8, 20, 20]),
    num_guesses=st.sampled_from([0, 0, 3]),
    options=st.fixed_dictionaries(
        {"max_loras": st.integers(1, 2), "prompt_lookup_tokens": st.sampled_from([0, 0, 3])}
    ),
)
def test_every_sample_gets_its_own_result(
    layouts,
    states,
    actions,
    data,
    block_size,
    num_slots,
    max_num_seqs,
    budget,
    depth,
    caching,
    has_encoder,
    context,
    num_guesses,
    options,
):
    layers = data.draw(layouts)
    declared = list(layers)
    if has_encoder:
        all_layers = sorted(layer for group in layers for layer in group.layers)
        declared.append(CacheGroup("encoder", all_layers))
    num_kv_blocks = num_slots // block_size
    limits = Limits(
        vocab_size=VOCAB_SIZE,
        max_model_len=context,
        max_logprobs=2,
        block_size=block_size,
        num_kv_blocks=num_kv_blocks,
        eos_token_ids=[EOS],
        decoder_start_token_id=0 if has_encoder else None,
        max_logits_bytes=2**20,
        hidden_size=1,
        projections={"any": []},
        cache_groups=split_groups(declared, num_kv_blocks, block_size, budget),
        num_states=data.draw(states),
        num_host_blocks=data.draw(st.sampled_from([0, 3, 40])),
        num_host_states=data.draw(st.sampled_from([0, 1, 20])),
    )
    scheduler = Scheduler(
        limits, max_num_seqs=max_num_seqs, token_budget=budget, prefix_caching=caching, **options
    )
    runner = FakeRunner(limits)
    in_flight = deque()
    requests = []
    aborted = set()
    received = defaultdict(list)

    speculation = Speculation(num_guesses, free_tokens=16, proposer=None)

    def retire():
        for delta in scheduler.retire(in_flight.popleft()):
            assert (delta.request_id, delta.index) not in aborted
            received[delta.request_id].append(delta)

    def step():
        if speculation.is_due(scheduler.running, scheduler.batch_size):
            while in_flight:
                retire()
            speculation.propose(scheduler.running, scheduler.batch_size)
        plan = scheduler.plan()
        if plan is not None:
            assert (plan.spans.ends - plan.spans.starts).sum() <= budget
            assert plan.spans.rows.max() < max_num_seqs
            in_flight.append(runner.run(plan))
            for row in plan.spans.rows:
                check_windows(limits, runner.rows[row].tables, budget)
        if in_flight and (plan is None or len(in_flight) == depth):
            retire()

    for action in actions:
        match action:
            case "add", prompt, params, source, extras, (num_right, tail), seed, first_scored:
                request = Request(
                    str(len(requests)), prompt, params, seed, source * has_encoder, **extras
                )
                if not params.beam_width:
                    history = list(prompt)
                    for _ in range(num_right):
                        history.append(next_token(request, seed, history))
                    request.draft_token_ids = history[len(prompt) :] + tail
                request.first_scored = first_scored % len(prompt)
                try:
                    scheduler.add(request)
                except InvalidRequestError:
                    continue
                requests.append(request)
            case "abort", choice, index if requests:
                request = requests[choice % len(requests)]
                request_id = request.request_id
                if request.params.beam_width:
                    index = None
                scheduler.abort(request_id, index)
                aborted.update((request_id, i) for i in range(3) if index in (None, i))
            case "step", count:
                for _ in range(count):
                    step()
            case ("reset",):
                scheduler.reset_prefix_cache()
    for _ in range(5000):
        if not scheduler.has_work:
            break
        step()

    stats = scheduler.stats()
    assert not scheduler.has_work
    assert (stats.num_running, stats.num_waiting, stats.num_used_blocks) == (0, 0, 0)
    for request in requests:
        samples = {delta.index: delta for delta in coalesce(received[request.request_id])}
        failed = any(delta.error for delta in samples.values())
        assert not failed or request.seed == POISON
        for index in range(request.params.n):
            if not failed and (request.request_id, index) not in aborted:
                check_sample(request, limits, samples[index])


def check_windows(limits, tables, budget):
    for group, table in zip(limits.cache_groups, tables, strict=True):
        if group.kind == "window":
            num_held = len(table) - table.count(NULL_BLOCK)
            assert (num_held - 2) * limits.block_size <= group.window + budget


def search(request, limits):
    """Beam search over every token, by brute force: the finished histories, best first."""
    params = request.params
    prompt = request.prompt_token_ids
    width = params.beam_width
    most = limits.max_new_tokens(request)
    beams = [(np.float32(0), prompt)]
    finished = []
    for length in range(1, most + 1):
        options = [
            (score + logprob, [*history, token])
            for score, history in beams
            for token, logprob in enumerate(next_logprobs(request, history))
        ]
        beams = []
        for place, (score, history) in enumerate(sorted(options, key=lambda each: -each[0])):
            if length < most and (history[-1] != EOS or params.ignore_eos):
                beams.append((score, history))
            elif place < width:
                finished.append((score / length, history))
        beams = beams[:width]
        finished = sorted(finished, key=lambda each: -each[0])[:width]
        if beams and len(finished) == width and beams[0][0] / length <= finished[-1][0]:
            break
    return [history for _, history in finished] or [prompt] * width


def check_sample(request, limits, delta):
    params = request.params
    history = list(request.prompt_token_ids)
    prompt_length = len(history)
    reason = "length"
    if params.beam_width:
        history = search(request, limits)[delta.index]
    for _ in range(0 if params.beam_width else limits.max_new_tokens(request)):
        history.append(next_token(request, request.seed + delta.index, history))
        if history[-1] == EOS and not params.ignore_eos:
            break
    if history[prompt_length:][-1:] == [EOS] and not params.ignore_eos:
        reason = "stop"
    assert (delta.token_ids, delta.finish_reason) == (history[prompt_length:], reason)
    assert 0 <= delta.num_accepted <= delta.num_drafted

    histories = [history[: end + 1] for end in range(len(history))]
    if params.logprobs is not None and delta.token_ids and params.beam_width:
        expected = [next_logprobs(request, h[:-1])[h[-1]] for h in histories[prompt_length:]]
        assert delta.scores.logprobs[:, 0].tolist() == expected
    elif params.logprobs is not None and delta.token_ids:
        expected = scores_of(request, histories[prompt_length:], params.logprobs)
        np.testing.assert_array_equal(delta.scores.logprobs, expected.logprobs)
    if params.prompt_logprobs is not None and delta.index == 0:
        first = max(request.first_scored, 1)
        expected = scores_of(request, histories[first:prompt_length], params.prompt_logprobs)
        np.testing.assert_array_equal(delta.prompt_scores.logprobs[first:], expected.logprobs)
    if params.return_logits and delta.token_ids:
        positions = range(prompt_length - 1, len(history) - 1)
        assert delta.logits.tolist() == logits_of(request, history, positions)
    if params.return_prompt_logits and delta.index == 0:
        assert delta.prompt_logits.tolist() == logits_of(request, history, range(prompt_length))
