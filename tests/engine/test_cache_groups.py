import pytest
from hypothesis import given
from hypothesis import strategies as st

from octavo.engine.cache_groups import CacheGroup, count_tensors, pool_size, split_groups
from octavo.engine.limits import Limits
from octavo.engine.request import Request
from octavo.engine.sampling_params import SamplingParams
from octavo.engine.scheduling.scheduler import Scheduler
from tests.support.fake_runner import FakeRunner


def declare(num_full, num_windowed, window):
    layers = list(range(num_full + num_windowed))
    return [CacheGroup("full", layers[:num_full]), CacheGroup("window", layers[num_full:], window)]


@pytest.mark.parametrize(
    ("num_full", "num_windowed", "num_groups"),
    [(21, 21, 2), (4, 22, 7), (5, 29, 7), (8, 40, 6), (10, 52, 6)],
    ids=["gemma-2-9b", "gemma-3-1b", "gemma-3-4b", "gemma-3-12b", "gemma-3-27b"],
)
def test_real_models_get_few_groups_and_little_padding(num_full, num_windowed, num_groups):
    groups = split_groups(declare(num_full, num_windowed, 1024), 10_000, 16, 8192)
    assert len(groups) == num_groups
    assert len(groups) * count_tensors(groups) <= 1.08 * (num_full + num_windowed)


@given(
    num_full=st.integers(1, 12),
    num_windowed=st.integers(1, 40),
    window=st.integers(1, 40),
    num_kv_blocks=st.integers(1, 12),
    budget=st.integers(1, 20),
)
def test_num_kv_blocks_bounds_the_memory_and_still_holds_the_longest_request(
    num_full, num_windowed, window, num_kv_blocks, budget
):
    num_layers = num_full + num_windowed
    groups = split_groups(declare(num_full, num_windowed, window), num_kv_blocks, 4, budget)
    assert [layer for group in groups for layer in group.layers] == list(range(num_layers))
    assert pool_size(groups, num_kv_blocks) * count_tensors(groups) <= num_kv_blocks * num_layers

    limits = Limits(9, 99, 0, 4, num_kv_blocks, [], cache_groups=groups)
    scheduler = Scheduler(limits, max_num_seqs=1, token_budget=budget, prefix_caching=True)
    runner = FakeRunner(limits)
    scheduler.add(Request("a", [1] * (4 * num_kv_blocks - 2), SamplingParams(max_tokens=3), 0))
    while scheduler.has_work:
        scheduler.retire(runner.run(scheduler.plan()))
        assert scheduler.stats().num_preemptions == 0
