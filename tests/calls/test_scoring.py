import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from octavo import LLM, InvalidRequestError, Perplexity, SamplingParams
from tests.support import oracle
from tests.support.tiny_models import BOS, EOS, VOCAB_SIZE, random_prompts

CONTEXT = 32


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny("llama"), dtype="float32", max_model_len=CONTEXT, block_size=4)


@pytest.fixture(scope="module")
def t5(tiny):
    return LLM(tiny("t5"), dtype="float32", max_model_len=CONTEXT)


def logprobs(llm, token_ids, source=None):
    """transformers' logprob of each token but the first."""
    table = oracle.logits(llm.config.model, token_ids[:-1], source).log_softmax(dim=-1)
    return table[range(len(token_ids) - 1), token_ids[1:]].numpy()


def encode(llm, text):
    return llm.get_tokenizer().encode(text, add_special_tokens=False)


STEM = random_prompts(60)[0]
SCORERS = st.tuples(
    st.integers(1, 60),  # how much of the stem it shares
    st.lists(st.integers(1, 2), max_size=6),
    st.none() | st.integers(0, 4),  # top k; None leaves unscored blocks in the cache
    st.integers(0, 2),  # new tokens
)


@pytest.fixture(scope="module")
def cold(tiny):
    return LLM(tiny("llama"), dtype="float32", enable_prefix_caching=False)


@pytest.mark.slow
@settings(max_examples=60)
@given(
    calls=st.lists(st.lists(SCORERS, min_size=1, max_size=5), min_size=2, max_size=4),
    block_size=st.sampled_from([1, 4, 16]),
    num_slots=st.sampled_from([80, 96, 400]),  # the smaller pools evict and preempt
    chunk=st.integers(1, 70),
    overlap=st.booleans(),
)
def test_cached_scores_equal_cold_ones(tiny, cold, calls, block_size, num_slots, chunk, overlap):
    cached = LLM(
        tiny("llama"),
        dtype="float32",
        skip_tokenizer_init=True,
        block_size=block_size,
        num_kv_blocks=num_slots // block_size,
        max_num_batched_tokens=chunk,
        overlap_steps=overlap,
    )
    for call in calls:
        prompts = [STEM[:length] + tail for length, tail, _, _ in call]
        params = [
            SamplingParams(temperature=0, prompt_logprobs=top_k, max_tokens=new)
            for _, _, top_k, new in call
        ]
        for ours, theirs in zip(
            *(e.generate(prompts, params) for e in (cached, cold)), strict=True
        ):
            assert ours.outputs[0].token_ids == theirs.outputs[0].token_ids
            if theirs.prompt_logprobs is not None:
                actual, expected = ours.prompt_logprobs.arrays, theirs.prompt_logprobs.arrays
                np.testing.assert_array_equal(actual.token_ids[1:], expected.token_ids[1:])
                np.testing.assert_array_equal(actual.ranks[1:], expected.ranks[1:])
                np.testing.assert_allclose(actual.logprobs[1:], expected.logprobs[1:], atol=1e-4)
        pairs = [(prompt, [1, 2]) for prompt in prompts]
        for ours, theirs in zip(*(e.loglikelihood(pairs) for e in (cached, cold)), strict=True):
            assert ours == pytest.approx(theirs, abs=1e-4)


@pytest.mark.parametrize(
    ("context", "continuation", "before", "scored"),
    [
        ("The cat", " sat", "The cat", " sat"),
        ("The cat  ", "sat", "The cat", "  sat"),
        ("", "Hi", "", "Hi"),
        (" ", "Hi", "", " Hi"),
    ],
)
def test_loglikelihood_is_transformers(llm, context, continuation, before, scored):
    target = encode(llm, scored)
    expected = logprobs(llm, [BOS, *encode(llm, before), *target])[-len(target) :].sum()
    as_text, as_ids = llm.loglikelihood(
        [(context, continuation), ([BOS, *encode(llm, before)], np.array(target))]
    )
    assert as_text == as_ids
    assert (as_text.logprob, as_text.num_tokens) == (pytest.approx(expected, abs=1e-4), len(target))


def test_is_greedy_needs_every_token_to_be_the_best(llm):
    best = oracle.greedy(llm.config.model, [1, 2], 4)
    pairs = [([1, 2], best), ([1, 2], [*best[:3], best[3] + 1]), ([1, 2], [best[0] + 1])]
    assert [result.is_greedy for result in llm.loglikelihood(pairs)] == [True, False, False]


def test_a_long_context_loses_its_start_and_says_so(llm, caplog):
    [context] = random_prompts(50)
    [result] = llm.loglikelihood([(context, [5, 6])])
    expected = logprobs(llm, [*context, 5, 6][-CONTEXT - 1 :])[-2:].sum()
    assert result.logprob == pytest.approx(expected, abs=1e-4)
    assert "lose their start" in caplog.text


def test_choices_compute_their_context_once_and_skip_its_scores(llm, monkeypatch):
    runner, plans = llm._engine.runner, []
    launch = runner.launch
    monkeypatch.setattr(runner, "launch", lambda plan: plans.append(plan.spans) or launch(plan))
    llm.reset_prefix_cache()
    llm.loglikelihood([(list(range(28)), [100 + i]) for i in range(4)])
    assert sum((spans.ends - spans.starts).sum() for spans in plans) == 29 + 3 * 2
    assert sum((spans.score_until - spans.score_from).sum() for spans in plans) == 4


@pytest.mark.parametrize("length", [2, 31, 32, 33, 34, 48, 65, 66, 100])
@pytest.mark.parametrize(
    ("window", "stride"), [(None, None), (None, 32), (None, 31), (9, 1), (1, 1)]
)
def test_windows_score_every_token_once(llm, length, window, stride):
    [token_ids] = random_prompts(length)
    [result] = llm.perplexity([token_ids], stride=stride, window=window)

    window, stride = window or CONTEXT, stride or CONTEXT // 2
    expected, start = [], 0
    while len(expected) < length - 1:
        seen = token_ids[start : start + max(window, stride + 1)]
        expected += logprobs(llm, seen)[len(expected) - start :].tolist()
        start += stride
    np.testing.assert_allclose(result.token_logprobs, expected, atol=1e-4)
    assert (result.num_tokens, result.bits_per_byte) == (length - 1, None)
    assert result.perplexity == pytest.approx(math.exp(-np.mean(expected)), rel=1e-4)


def test_bos_conventions_and_bytes(llm):
    own, added, bare = (llm.perplexity("héllo", add_bos=bos)[0] for bos in (None, True, False))
    assert own == added
    assert (own.token_ids[0], own.num_tokens, own.num_bytes) == (BOS, 6, 6)
    assert (bare.token_ids, bare.num_tokens, bare.num_bytes) == (own.token_ids[1:], 5, 5)
    assert own.bits_per_byte == pytest.approx(math.log2(own.perplexity))  # a token is a byte here
    assert llm.perplexity([own.token_ids], add_bos=True)[0].token_ids == own.token_ids


def test_a_corpus_weighs_tokens_and_not_texts(llm):
    results = llm.perplexity(["ab", "a much longer text", "x"], add_bos=False)
    assert (results[2].num_tokens, results[2].perplexity) == (0, None)
    every = np.concatenate([result.token_logprobs for result in results])
    assert Perplexity.of_corpus(results).perplexity == pytest.approx(math.exp(-every.mean()))


def test_t5_scores_a_target_given_a_source(t5):
    source, target = [BOS, *encode(t5, "in")], encode(t5, "out")
    [pair] = t5.loglikelihood([("in", "out")])
    assert pair.logprob == pytest.approx(logprobs(t5, [0, *target], source).sum(), abs=1e-4)
    [text] = t5.perplexity([[0, *target, EOS]], sources=["in"])  # starts as the decoder does
    np.testing.assert_allclose(
        text.token_logprobs, logprobs(t5, [0, 0, *target, EOS], source), atol=1e-4
    )


@pytest.mark.parametrize(
    ("model", "call", "param"),
    [
        ("llm", lambda llm: llm.loglikelihood(["ab"]), "pairs"),
        ("llm", lambda llm: llm.loglikelihood([("a", "")]), "continuation"),
        ("llm", lambda llm: llm.loglikelihood([(None, "a")]), "context"),
        ("llm", lambda llm: llm.loglikelihood([([VOCAB_SIZE], "a")]), "context"),
        ("llm", lambda llm: llm.loglikelihood([("a", "b" * 33)]), "continuation"),
        ("llm", lambda llm: llm.perplexity(["fine", ""]), "text"),
        ("llm", lambda llm: llm.perplexity([[1] * 99 + [-1]]), "text"),
        ("llm", lambda llm: llm.perplexity("a", stride=0), "stride"),
        ("llm", lambda llm: llm.perplexity("a", stride=9, window=8), "stride"),
        ("llm", lambda llm: llm.perplexity("a", window=33), "window"),
        ("llm", lambda llm: llm.perplexity("a", add_bos="no"), "add_bos"),
        ("llm", lambda llm: llm.perplexity("a", sources="b"), "source"),
        ("t5", lambda llm: llm.perplexity("a"), "source"),
        ("t5", lambda llm: llm.perplexity(["a", "b"], sources="c"), "source"),
        ("t5", lambda llm: llm.perplexity("a", sources="b" * 40), "source"),
        ("t5", lambda llm: llm.perplexity("a" * 40, sources="b"), "text"),
        ("t5", lambda llm: llm.perplexity("a", sources="b", stride=4), "stride"),
        ("t5", lambda llm: llm.loglikelihood([("", "a")]), "context"),
    ],
)
def test_bad_input_is_named(request, model, call, param):
    with pytest.raises(InvalidRequestError) as refusal:
        call(request.getfixturevalue(model))
    assert refusal.value.param == param
