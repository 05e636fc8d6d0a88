import asyncio

import numpy as np
import pytest

from octavo import LLM, AsyncLLM, SamplingParams
from tests.support.forking import forked_children
from tests.support.tiny_models import random_prompts

OPTIONS = {"dtype": "float32", "max_num_seqs": 1, "scheduling_policy": "priority"}
SEEDED = SamplingParams(seed=1, max_tokens=4, ignore_eos=True)


def test_priorities_change_the_order_and_no_token(tiny):
    def generate(priority):
        order = []
        outputs = llm.generate(
            prompts, SEEDED, priority=priority, on_result=lambda index, _: order.append(index)
        )
        return order, [output.outputs[0].token_ids for output in outputs]

    prompts = random_prompts(3, 4, 5)
    with LLM(tiny("llama"), **OPTIONS) as llm:
        _, tokens = generate(None)
        assert generate(7) == ([0, 1, 2], tokens)
        assert generate(np.array([1, 5, -1])) == ([2, 0, 1], tokens)
        for bad in ([1, 2], 0.5, 2**31, "1"):
            with pytest.raises(ValueError, match="priority"):
                generate(bad)


async def test_an_urgent_request_preempts_a_stream_which_then_goes_on_unchanged(long_llama):
    async def tokens(params, **options):
        outputs = [output async for output in llm.generate([5, 6], params, **options)]
        return outputs[-1].outputs[0].token_ids

    long = SamplingParams(seed=1, max_tokens=300, ignore_eos=True)
    with forked_children(), AsyncLLM(long_llama, max_model_len=512, **OPTIONS) as llm:
        expected = await tokens(long)
        stream = llm.generate([5, 6], long)
        await anext(stream)
        await llm.pause_generation(mode="keep", clear_cache=False)
        urgent = asyncio.create_task(tokens(SEEDED, priority=-1))
        await asyncio.sleep(0)
        await llm.resume_generation()
        assert await urgent == expected[:4]
        *_, last = [output async for output in stream]
        assert last.outputs[0].token_ids == expected
        assert llm.stats().num_preemptions == 1
