"""What becomes of the requests that are running when the weights change."""

import asyncio

import psutil
import pytest

from octavo import AsyncLLM, ConfigError, EngineError, SamplingParams
from tests.support import oracle
from tests.support.checkpoints import tensors_in, trained
from tests.support.forking import forked_children
from tests.support.tiny_models import random_prompts
from tests.support.waiting import eventually

LONG = 1500  # tokens: such a request outlasts the few messages that a test sends meanwhile
[PROMPT] = random_prompts(20)


@pytest.fixture(scope="module")
def folders(long_llama, tmp_path_factory):
    return {"old": long_llama, "new": trained(long_llama, 1, tmp_path_factory.mktemp("a") / "new")}


@pytest.fixture(scope="module")
def shared(long_llama):
    """The cache holds one long request, so others are preempted."""
    with forked_children():
        llm = AsyncLLM(long_llama, device="cpu", max_model_len=2048, num_kv_blocks=128)
    with llm:
        yield llm


@pytest.fixture
async def llm(shared, folders):
    await shared.resume_generation()
    await shared.update_weights(folders["old"], version="old")
    await shared.wake_up()
    return shared


def begin(llm, max_tokens=LONG, **options):
    options = {"seed": 0, "ignore_eos": True, "logprobs": 0} | options
    return llm.generate(PROMPT, SamplingParams(max_tokens=max_tokens, **options))


async def last(stream):
    return [output async for output in stream][-1]


async def running(llm, **options):
    """A task, once its request has its first token."""
    stream = begin(llm, **options)
    await anext(stream)
    return asyncio.create_task(last(stream))


def assert_spans_match(folders, output):
    for sample in output.outputs:
        assert sample.weight_versions[-1]["end"] == len(sample.token_ids)
        reported = sample.logprobs.arrays.logprobs[:, 0].tolist()
        for span in sample.weight_versions:
            expected = oracle.sampled_logprobs(folders[span["version"]], PROMPT, sample.token_ids)
            own = slice(span["start"], span["end"])
            assert reported[own] == pytest.approx(expected[own], abs=1e-3)


async def test_running_requests_finish_on_the_old_weights_and_new_ones_wait(llm, folders):
    preemptions = llm.stats().num_preemptions
    before = await running(llm, n=3)
    update = asyncio.create_task(llm.update_weights(folders["new"], version="new"))
    others = []
    while not update.done():
        others.append(asyncio.create_task(last(begin(llm, max_tokens=2))))
        await asyncio.sleep(0.1)

    old = await before
    assert llm.stats().num_preemptions > preemptions
    for sample in old.outputs:
        assert sample.weight_versions == [{"version": "old", "start": 0, "end": LONG}]
    outputs = await asyncio.gather(*others)
    assert outputs[-1].weight_version == llm.weight_version == "new"
    for output in [old, *outputs]:
        assert_spans_match(folders, output)


async def test_a_bad_update_disturbs_no_request(llm, folders):
    request = await running(llm)
    with pytest.raises(ConfigError, match="lacks the weight"):
        await llm.update_weights([])
    assert (await request).weight_version == (await last(begin(llm, 1))).weight_version == "old"


async def test_an_update_goes_on_with_its_own_copy_once_its_caller_has_left(llm, folders):
    def parameters():
        yield from tensors.items()
        loop.call_soon_threadsafe(copied.set)

    loop = asyncio.get_running_loop()
    copied = asyncio.Event()
    tensors = tensors_in(folders["new"])
    request = await running(llm, n=3)
    update = asyncio.create_task(llm.update_weights(parameters(), version="new"))
    await copied.wait()
    await asyncio.sleep(0.1)
    update.cancel()
    for tensor in tensors.values():
        tensor.zero_()
    await request
    await eventually(lambda: llm.weight_version, "new".__eq__)
    assert_spans_match(folders, await last(begin(llm, 4)))


@pytest.mark.parametrize("sleeps", [False, True])
async def test_frozen_requests_go_on_under_the_new_weights_and_say_so(llm, folders, sleeps):
    guided = {"structured_outputs": {"regex": "[a-z]{2000}"}, "ignore_eos": False}
    frozen = [await running(llm), await running(llm, **guided)]
    await llm.pause_generation(mode="keep", clear_cache=False)
    queued = asyncio.create_task(last(begin(llm, 4)))
    if sleeps:
        await llm.sleep(2)
        await llm.wake_up(["weights"])
    await llm.update_weights(folders["new"], version="new")
    await llm.wake_up()
    assert await llm.is_paused()
    assert not any(task.done() for task in [*frozen, queued])
    await llm.resume_generation()

    for output in await asyncio.gather(*frozen):
        assert [span["version"] for span in output.outputs[0].weight_versions] == ["old", "new"]
        assert output.weight_version == "new"
        assert_spans_match(folders, output)
    assert output.outputs[0].text.isalpha()
    assert (await queued).outputs[0].weight_versions == [{"version": "new", "start": 0, "end": 4}]


async def test_a_frozen_search_begins_again(llm, folders):
    search = asyncio.create_task(last(begin(llm, 700, n=2, beam_width=2)))
    await eventually(llm.stats, lambda stats: stats.num_running == 2, 0.001)
    await llm.pause_generation(mode="keep")
    await llm.update_weights(folders["new"], version="new")
    await llm.resume_generation()
    assert (await search).outputs == (await last(begin(llm, 700, n=2, beam_width=2))).outputs
    assert (await search).weight_version == "new"


@pytest.mark.parametrize(("mode", "reason"), [("abort", "abort"), ("wait", "length")])
async def test_a_pause_ends_or_finishes_requests_and_refuses_new_ones(llm, folders, mode, reason):
    request = await running(llm, n=2)
    pausing = asyncio.create_task(llm.pause_generation(mode=mode))
    await asyncio.sleep(0)
    with pytest.raises(EngineError, match="paused"):
        await last(begin(llm))
    await pausing
    assert llm.stats().num_running == 0
    output = await request
    assert [sample.finish_reason for sample in output.outputs] == [reason, reason]
    assert_spans_match(folders, output)
    await llm.resume_generation()
    assert (await last(begin(llm, 1))).num_cached_tokens == 0


async def test_sleep_lets_running_requests_finish(llm):
    request = await running(llm)
    await llm.sleep()
    assert len((await request).outputs[0].token_ids) == LONG
    assert await llm.is_sleeping()
    with pytest.raises(EngineError, match="asleep"):
        await last(begin(llm))


async def test_an_abort_ends_the_requests_that_an_update_waits_for(llm, folders):
    request = await running(llm, n=8)
    update = asyncio.create_task(llm.update_weights(folders["new"], version="new"))
    await asyncio.sleep(0.1)
    await llm.pause_generation()
    await update
    assert (await request).outputs[-1].finish_reason == "abort"
    assert ((await request).weight_version, llm.weight_version) == ("old", "new")


async def test_an_abort_after_an_update_names_the_weights_that_made_the_tokens(llm, folders):
    request = await running(llm, n=300)  # more than can begin
    await llm.pause_generation(mode="keep")
    await llm.update_weights(folders["new"], version="new")
    await llm.pause_generation(mode="abort")
    output = await request
    assert (output.weight_version, output.outputs[-1].token_ids) == ("old", [])


@pytest.mark.parametrize(("mode", "reason"), [("abort", "abort"), ("wait", "stop")])
async def test_a_request_whose_grammar_compiles_counts_as_running(llm, mode, reason):
    guided = {"structured_outputs": {"regex": "[a-z]{200}"}, "ignore_eos": False}
    engine = psutil.Process(llm._client.process.pid)
    engine.suspend()  # so that it finds the request and the pause together
    request = asyncio.create_task(last(begin(llm, **guided)))
    await eventually(lambda: llm._streams, bool)
    pausing = asyncio.create_task(llm.pause_generation(mode=mode))
    await asyncio.sleep(0)
    engine.resume()
    await pausing
    assert (await request).outputs[0].finish_reason == reason
