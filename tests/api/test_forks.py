"""Only the process that started an engine uses or ends it."""

import subprocess
import sys

import pytest

SCRIPT = """
import asyncio, os, sys
from octavo import LLM, AsyncLLM, EngineError, SamplingParams

PARAMS = SamplingParams(temperature=0, max_tokens=3)

async def stream(llm):
    return [output async for output in llm.generate("Hi", PARAMS)][-1]

def generate(llm):
    output = llm.generate("Hi", PARAMS)[0] if isinstance(llm, LLM) else asyncio.run(stream(llm))
    return output.outputs[0].token_ids

with AsyncLLM(sys.argv[1]) as first, LLM(sys.argv[1], tensor_parallel_size=2) as second:
    before = [generate(first), generate(second)]
    child = os.fork()
    if child == 0:
        for llm in (first, second):
            try:
                generate(llm)
            except EngineError as error:
                print(error)
        sys.exit()
    os.waitpid(child, 0)
    print(before == [generate(first), generate(second)])
"""


@pytest.mark.slow
def test_a_child_that_exits_leaves_its_parents_engines_alone(tiny):
    command = [sys.executable, "-c", SCRIPT, tiny("llama")]
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=300)
    refusal = "this engine belongs to the parent process; start one after the fork"
    assert result.stdout.splitlines() == [refusal, refusal, "True"]
