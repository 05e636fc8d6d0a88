import asyncio
import subprocess
import sys
from contextlib import aclosing

import psutil
import pytest

from octavo import LLM, AsyncLLM, ConfigError, EngineError, InvalidRequestError, SamplingParams
from tests.support.waiting import eventually, is_idle

ENDLESS = SamplingParams(max_tokens=50_000, ignore_eos=True, n=3)


@pytest.fixture(scope="module")
def engine(tiny):
    with AsyncLLM(tiny("t5"), max_model_len=60_000, max_num_seqs=4, overlap_steps=True) as engine:
        yield engine


async def collect(stream):
    return [output async for output in stream]


async def test_streams_grow_into_what_llm_returns(engine, tiny):
    prompts = ["Hello", "é" * 20, {"prompt": "Hi", "decoder_prompt_token_ids": [5, 6]}]
    params = SamplingParams(
        n=2, seed=1, max_tokens=60, logprobs=2, prompt_logprobs=1, stop=list("aeiou")
    )
    streams = await asyncio.gather(
        *(collect(engine.generate(prompt, params)) for prompt in prompts)
    )

    for outputs, expected in zip(streams, LLM(tiny("t5")).generate(prompts, params), strict=True):
        assert [output.finished for output in outputs] == [False] * (len(outputs) - 1) + [True]
        assert outputs[-1].outputs == expected.outputs
        assert outputs[-1].prompt_logprobs == expected.prompt_logprobs
        for output in outputs:
            for sample, whole in zip(output.outputs, expected.outputs, strict=True):
                assert whole.text.startswith(sample.text)
                assert sample.token_ids == whole.token_ids[: len(sample.token_ids)]
    await eventually(engine.stats, is_idle)


async def test_abort_ends_the_stream_and_frees_its_id(engine):
    stream = engine.generate("Hello", ENDLESS, "mine")
    await anext(stream)
    with pytest.raises(InvalidRequestError, match="already running"):
        await anext(engine.generate("Hello", ENDLESS, "mine"))
    await engine.abort("mine")
    await engine.abort("unknown")

    again = await collect(
        engine.generate("Hi", SamplingParams(max_tokens=3, ignore_eos=True), "mine")
    )
    assert len(again[-1].outputs[0].token_ids) == 3
    assert [sample.finish_reason for sample in (await collect(stream))[-1].outputs] == ["abort"] * 3
    await eventually(engine.stats, is_idle)


async def test_leaving_a_stream_frees_running_and_waiting_samples(engine):
    async with aclosing(engine.generate("Hello", ENDLESS)) as stream:
        await anext(stream)
        queued = asyncio.create_task(collect(engine.generate("Hi", ENDLESS)))
        await eventually(engine.stats, lambda stats: stats.num_waiting == 2)
        queued.cancel()
        await eventually(
            engine.stats, lambda stats: (stats.num_running, stats.num_waiting) == (3, 0)
        )
    assert (await eventually(engine.stats, is_idle)).num_steps < ENDLESS.max_tokens


async def test_a_reset_empties_the_cache_and_spares_running_requests(engine):
    async def num_cached():
        outputs = await collect(engine.generate(list(range(2, 66)), SamplingParams(max_tokens=1)))
        return outputs[-1].num_cached_tokens

    async with aclosing(engine.generate("Hello", ENDLESS)) as stream:
        await anext(stream)
        assert [await num_cached(), await num_cached()] == [0, 64]
        assert await engine.reset_prefix_cache() is True
        assert await num_cached() == 0
        assert engine.stats().num_running >= ENDLESS.n
        assert not (await anext(stream)).finished
    await eventually(engine.stats, is_idle)


@pytest.mark.slow
async def test_a_dead_engine_is_an_error_and_not_a_hang(tiny):
    async with AsyncLLM(tiny("t5"), max_model_len=60_000) as engine:
        stream = engine.generate("Hello", ENDLESS)
        await anext(stream)
        engine._client.process.kill()
        for failing in (stream, engine.generate("Hi")):
            with pytest.raises(EngineError, match="status -9"):
                await collect(failing)


@pytest.mark.slow
async def test_a_frozen_engine_is_an_error_and_is_ended(tiny):
    async with AsyncLLM(tiny("t5"), stall_timeout_s=3) as engine:
        psutil.Process(engine._client.process.pid).suspend()
        with pytest.raises(EngineError, match="no progress for 3 s"):
            await collect(engine.generate("Hi"))
        assert engine._client.process.poll() is not None


@pytest.mark.slow
def test_a_bad_option_raises_in_the_caller_and_leaves_no_process(tiny):
    children = psutil.Process().children()
    with pytest.raises(ConfigError, match="only 256 positions"):
        AsyncLLM(tiny("llama"), max_model_len=1000)
    assert psutil.Process().children() == children


@pytest.mark.slow
def test_the_engine_does_not_outlive_a_killed_parent(tiny):
    program = f"import octavo; e = octavo.AsyncLLM({tiny('t5')!r}); print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as parent:
        parent.stdout.readline()
        assert len(psutil.Process(parent.pid).children()) == 1
        parent.kill()
        # This returns once the engine, which shares the pipe, has gone.
        assert parent.stdout.read() == b""
