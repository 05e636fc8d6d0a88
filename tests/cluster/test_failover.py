"""Failover over a real engine, with replicas that are lost at chosen steps."""

import asyncio
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from octavo import LLM, SamplingParams
from octavo.calls.async_loop import RunningCall
from octavo.calls.call import Call
from octavo.calls.errors import NoReplicaError, ReplicaLostError
from octavo.calls.progress import Progress
from octavo.cluster.gateway.failover import Failover
from octavo.engine.errors import UnavailableError
from octavo.replicas.process import wire
from octavo.text.streams import TextStream


@pytest.fixture(scope="module", params=["llama", "t5", "mixtral-wide"])
def llm(request, tiny):
    options = {"device": "cpu", "max_num_batched_tokens": 16, "block_size": 4}
    if request.param == "mixtral-wide":
        options |= {"quantization": "int8", "kv_cache_dtype": "fp8"}
    return LLM(tiny(request.param), **options)


def run(llm, request, lifetimes, max_failovers=9):
    """Each replica lives for so many steps, the last for ever. None stands for no replica."""
    engine = llm._engine
    lifetimes = iter(lifetimes)
    losses = []

    async def attempt(request, timeout_s, destination):
        lifetime = next(lifetimes, 10**9)
        if lifetime is None:
            raise NoReplicaError
        request = wire.unpack(wire.pack(request))
        engine.scheduler.add(request)
        text = TextStream(request, llm._tokenizer, engine.scheduler.abort)
        try:
            for _ in range(lifetime):
                if not engine.has_work:
                    return
                yield Progress("", 0, list(filter(text.push, engine.step())))
            raise ReplicaLostError("lost")
        finally:
            engine.scheduler.abort(request.request_id)

    async def collect():
        sender = Failover(
            attempt,
            max_failovers=max_failovers,
            wait_s=0.4,
            on_progress=lambda _: None,
            on_failover=losses.append,
        )
        with RunningCall(Call([request]), lambda _: nullcontext(sender)) as running:
            update = await running.whole()
        return [delta for _, delta in update.deltas]

    engine.reset()
    return sorted(asyncio.run(collect()), key=lambda delta: delta.index), losses


@pytest.mark.slow
@settings(max_examples=40)
@given(
    lifetimes=st.lists(st.integers(0, 9), min_size=1, max_size=4),
    params=st.builds(
        SamplingParams,
        n=st.integers(1, 3),
        seed=st.none() | st.integers(0, 9),
        temperature=st.sampled_from([0, 1]),
        max_tokens=st.integers(5, 24),
        min_tokens=st.integers(0, 5),
        frequency_penalty=st.sampled_from([0, 1]),
        logprobs=st.just(1),
        prompt_logprobs=st.just(1),
        # Mostly "a", "b" and the two bytes of "é", so that text is often held back.
        logit_bias=st.just(dict.fromkeys([64, 65, 127, 102], 9)),
        stop=st.sampled_from([None, ["abab", "béa"]]),
    ),
)
def test_a_resumed_stream_equals_an_undisturbed_one(llm, lifetimes, params):
    request = llm._requests.build("r", "A prompt of several chunks and blocks", params)
    for ours, theirs in zip(run(llm, request, lifetimes)[0], run(llm, request, [])[0], strict=True):
        np.testing.assert_array_equal(ours.scores.logprobs, theirs.scores.logprobs)
        if ours.index == 0:
            assert len(ours.prompt_scores) == len(request.prompt_token_ids)
        unscored = {"scores": None, "prompt_scores": None, "num_cached_tokens": 0}
        assert replace(ours, **unscored) == replace(theirs, **unscored)
        assert ours.num_cached_tokens <= len(request.input_token_ids)


def test_failovers_and_waiting_are_bounded(llm):
    request = llm._requests.build("r", "Hi", SamplingParams(ignore_eos=True))
    [delta], losses = run(llm, request, [2, None, 2], max_failovers=2)
    assert (len(delta.token_ids), len(losses)) == (16, 2)
    with pytest.raises(UnavailableError, match="used its 2 failover"):
        run(llm, request, [2, 2, 2], max_failovers=2)
    with pytest.raises(UnavailableError, match=r"no replica became available within 0\.4 s"):
        run(llm, request, [2, *[None] * 99])
