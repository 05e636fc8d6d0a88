"""Decoding sequences read a common prefix together."""

from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from octavo import LLM, SamplingParams
from octavo.engine.runtime import rows
from octavo.engine.runtime.shared_prefixes import find_shared_prefixes
from tests.support import oracle
from tests.support.tiny_models import random_prompts

pytestmark = pytest.mark.usefixtures("several_threads")

BLOCK_SIZE = 32
PARAMS = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, logprobs=2)


def cohorts_of(tables, kv_lengths, is_decoding):
    members, starts, lengths = find_shared_prefixes(
        np.array(tables, np.int32), np.array(kv_lengths), np.array(is_decoding), BLOCK_SIZE
    )
    cohorts = [cohort.tolist() for cohort in np.split(members, starts[1:])[:-1] if len(cohort)]
    return cohorts, lengths[:-1].tolist()


TABLES = st.lists(st.sampled_from([1, 1, 1, 2, 257]), min_size=6, max_size=6)
SPANS = st.tuples(TABLES, st.integers(1, 6 * BLOCK_SIZE), st.sampled_from([True, True, False]))


@given(st.lists(SPANS, min_size=1, max_size=12))
def test_a_cohort_shares_only_what_all_its_members_have(spans):
    tables, kv_lengths, is_decoding = zip(*spans, strict=True)
    cohorts, lengths = cohorts_of(tables, kv_lengths, is_decoding)
    members = sorted(span for cohort in cohorts for span in cohort)
    assert members == np.flatnonzero(lengths).tolist()
    for cohort in cohorts:
        [length] = {lengths[span] for span in cohort}
        assert len(cohort) > 1
        assert all(is_decoding[span] and length < kv_lengths[span] for span in cohort)
        assert len({tuple(tables[span][: length // BLOCK_SIZE]) for span in cohort}) == 1


def test_long_prefixes_of_a_few_win_over_a_short_one_of_all():
    first = [1, 2, 3, 4, 5, 6]
    second = [1, 2, 7, 8, 9, 10]
    tables = [[*first, 20], [*second, 21], [1, 2, *range(30, 35)], [*first, 22], [*second, 23]]
    cohorts, lengths = cohorts_of(tables, [200] * 5, [True] * 5)
    assert (cohorts, lengths) == ([[0, 3], [1, 4]], [192, 192, 0, 192, 192])


def generate_sharing(llm):
    """Also checks that the prefixes were found."""
    first, second, *tails = random_prompts(150, 70, 1, 2, 3, 20, 5)
    prompts = [[first, second][index % 2] + tail for index, tail in enumerate(tails)]
    found = []

    def find(*arguments):
        found.append(find_shared_prefixes(*arguments))
        return found[-1]

    with patch.object(rows, "find_shared_prefixes", find):
        outputs = llm.generate(prompts, PARAMS, use_tqdm=False)
    assert found[-1][2, :5].tolist() == [144, 64, 144, 64, 144]
    return prompts, outputs


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_on_a_cpu_sharing_changes_no_bit(long_llama, dtype):
    options = {"device": "cpu", "dtype": dtype, "max_model_len": 256, "batch_invariant": True}
    prompts, together = generate_sharing(LLM(long_llama, **options))
    apart = LLM(long_llama, enable_prefix_caching=False, **options).generate(prompts, PARAMS)
    for ours, theirs in zip(together, apart, strict=True):
        arrays = [output.outputs[0].logprobs.arrays.logprobs for output in (ours, theirs)]
        np.testing.assert_array_equal(*arrays)


@pytest.mark.slow
def test_on_triton_sharing_matches_transformers(long_llama):
    llm = LLM(long_llama, dtype="float32", kernel_backend="triton", max_model_len=192)
    for output in generate_sharing(llm)[1]:
        oracle.assert_logprobs_match(long_llama, output, tolerance=1e-4)
