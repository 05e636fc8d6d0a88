import os

import pytest

from octavo import SamplingParams
from octavo.engine.commands import Ping, RankInfo, ResetCache
from octavo.engine.config import EngineConfig
from octavo.engine.engine import Engine
from octavo.engine.request import Request

PROMPT = list(range(3, 43))


@pytest.fixture
def engine(tiny):
    return Engine(EngineConfig(tiny("llama"), device="cpu", num_kv_blocks=16, overlap_steps=True))


def generate(engine, between_steps=lambda: None):
    """The output, and the number of cached prompt tokens."""
    engine.scheduler.add(Request("r", PROMPT, SamplingParams(max_tokens=12, ignore_eos=True), 0))
    deltas = []
    while engine.has_work:
        deltas += engine.step()
        between_steps()
    return [token for delta in deltas for token in delta.token_ids], deltas[0].num_cached_tokens


def test_a_reset_empties_the_prefix_cache_and_a_ping_does_not(engine):
    output, _ = generate(engine)
    assert engine.execute(Ping()).ranks == [RankInfo(rank=0, pid=os.getpid())]
    assert generate(engine) == (output, 39)
    engine.execute(ResetCache())
    assert generate(engine) == (output, 0)


@pytest.mark.parametrize("command", [Ping(), ResetCache()])
def test_a_command_loses_no_token_of_the_steps_in_flight(engine, command):
    disturbed, _ = generate(engine, between_steps=lambda: engine.execute(command))
    assert len(disturbed) == 12
    assert disturbed == generate(engine)[0]


def test_what_is_no_command_is_refused(engine):
    with pytest.raises(TypeError, match="not a command"):
        engine.execute(ResetCache)
