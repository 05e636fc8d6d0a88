"""Snapshots of recurrent states save about as much as KV blocks do."""

import shutil
from random import Random
from unittest.mock import patch

import pytest

from octavo import LLM, SamplingParams
from octavo.bench.suites.hybrids import count_computed
from octavo.bench.workloads import WORKLOADS, Job
from octavo.engine.request import Request
from octavo.engine.runtime import memory
from octavo.kernels.recurrence import RecurrentState
from tests.support import oracle
from tests.support.tiny_models import BOS, edit_config, random_prompts

SYSTEM, *QUESTIONS = random_prompts(100, 20, 21, 22)
GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=1)


def cached(llm, prompt, params=GREEDY):
    [output] = llm.generate([prompt], params)
    oracle.assert_logprobs_match(llm.config.model, output, tolerance=2e-4)
    return output.num_cached_tokens


@pytest.fixture
def llm(tiny):
    return LLM(tiny("qwen3.5"), device="cpu")


@pytest.mark.parametrize("workload", ["choices", "shared_prefix"])
def test_prompts_that_arrive_together_branch_where_they_part(tiny, tmp_path, workload):
    jobs = WORKLOADS[workload].jobs(Random(0))
    jobs = [Job([token % BOS for token in job.prompt], job.new_tokens) for job in jobs]
    counts = []
    for model in ("qwen3.5", "qwen3"):
        folder = shutil.copytree(tiny(model), tmp_path / model)
        edit_config(folder, max_position_embeddings=1024)
        counts.append(count_computed(LLM(folder, device="cpu"), jobs))
    assert counts[0] <= 1.1 * counts[1]


def test_prompts_that_arrive_in_turn_branch_from_the_third_on(llm):
    assert [cached(llm, SYSTEM + question) for question in QUESTIONS] == [0, 0, 100]


@pytest.mark.parametrize("prompt_logprobs", [None, 1])
@pytest.mark.parametrize(("length", "expected"), [(96, 80), (97, 96), (100, 96)])
def test_a_repeated_prompt_reruns_at_most_a_block(llm, prompt_logprobs, length, expected):
    params = SamplingParams(max_tokens=2, prompt_logprobs=prompt_logprobs)
    assert [cached(llm, SYSTEM[:length], params) for _ in range(2)] == [0, expected]


def test_samples_share_their_prompt_and_wait_for_it_together(llm):
    runner = llm._engine.runner
    with patch.object(runner, "launch", wraps=runner.launch) as launch:
        llm.generate(random_prompts(*[41] * 5), SamplingParams(n=4, max_tokens=1))
    first, second = (call.args[0].spans.lengths.tolist() for call in launch.call_args_list)
    assert (first, second) == ([41] * 5, [1] * 15)


def test_a_preempted_sequence_goes_on_from_its_state(llm):
    engine = llm._engine
    engine.scheduler.add(Request("", SYSTEM, GREEDY, seed=0))
    for _ in range(3):
        engine.step()
    engine.scheduler._queue.preempt_youngest()
    assert engine.scheduler.plan().spans.lengths.tolist() == [1]


def test_a_sample_that_failed_over_goes_on_alike(llm):
    params = SamplingParams(seed=3, max_tokens=12, ignore_eos=True)
    expected = llm.generate([SYSTEM], params)[0].outputs[0].token_ids
    engine = llm._engine
    engine.reset()
    engine.scheduler.add(Request("", SYSTEM, params, seed=3, resumed={0: expected[:5]}))
    rest = [token for _ in range(7) for delta in engine.step() for token in delta.token_ids]
    assert rest == expected[5:]


@pytest.mark.parametrize("forget", ["reset_prefix_cache", "sleep"])
def test_snapshots_go_with_the_prefix_cache(llm, forget):
    cached(llm, SYSTEM)
    getattr(llm, forget)()
    llm.wake_up()
    assert [cached(llm, SYSTEM), cached(llm, SYSTEM)] == [0, 96]


def test_states_and_blocks_share_the_budget(tiny, monkeypatch):
    monkeypatch.setattr(memory, "free_host_memory", lambda: 4 * 2**20)
    runner = LLM(tiny("qwen3.5"), device="cpu", cpu_memory_utilization=0.25)._engine.runner
    states = [cache for cache in runner.layer_caches if isinstance(cache, RecurrentState)]
    state_bytes = sum(state.histories.nbytes + state.matrices.nbytes for state in states)
    kv_bytes = sum(pages.keys.nbytes + pages.values.nbytes for pages in runner.caches)
    assert 0.9 * 2**20 < state_bytes + kv_bytes <= 2**20
    assert state_bytes == pytest.approx(kv_bytes, rel=0.1)
