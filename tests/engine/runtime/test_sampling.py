from collections import Counter

import numpy as np
import pytest
import torch
from transformers import generation

from octavo import LLM, SamplingParams
from tests.support import oracle
from tests.support.tiny_models import EOS, VOCAB_SIZE, random_prompts

[PROMPT] = random_prompts(12)


@pytest.fixture(scope="module", params=["auto", "reference"])
def llm(request, tiny):
    return LLM(
        tiny("llama"), dtype="float32", max_logprobs=VOCAB_SIZE, kernel_backend=request.param
    )


def sample(llm, prompt=PROMPT, **params):
    return llm.generate(prompt, SamplingParams(**params))[0].outputs[0]


def processed_by_transformers(logits, params, generated):
    logits = logits[None].clone()
    history = torch.tensor([PROMPT + generated])
    for token_id, bias in (params.logit_bias or {}).items():
        logits[0, token_id] += bias
    logits = generation.RepetitionPenaltyLogitsProcessor(params.repetition_penalty)(history, logits)
    for token_id, count in Counter(generated).items():
        logits[0, token_id] -= params.frequency_penalty * count + params.presence_penalty
    for warper in (
        generation.TemperatureLogitsWarper(params.temperature),
        generation.TopKLogitsWarper(params.top_k if params.top_k > 0 else VOCAB_SIZE),
        generation.TopPLogitsWarper(params.top_p),
        generation.MinPLogitsWarper(params.min_p),
    ):
        logits = warper(history, logits)
    return logits[0].log_softmax(dim=-1).numpy()


def test_a_mixed_batch_is_processed_as_transformers_would(llm):
    settings = [
        {"temperature": 0.7},
        {"top_k": 7},
        {"top_k": -1, "top_p": 0.6, "temperature": 1.3},
        {"min_p": 0.2},
        {"top_k": 30, "top_p": 0.8, "min_p": 0.05, "temperature": 0.5},
        {"repetition_penalty": 1.7, "logit_bias": {5: 6.0, 0: -3.0}},
        {"frequency_penalty": -1.5, "presence_penalty": 0.7, "top_k": 3},
    ]
    common = {
        "logprobs": VOCAB_SIZE,
        "logprobs_mode": "processed_logprobs",
        "seed": 0,
        "max_tokens": 10,
    }
    batch = [SamplingParams(**common, **own) for own in settings]
    for params, output in zip(batch, llm.generate([PROMPT] * len(batch), batch), strict=True):
        token_ids = output.outputs[0].token_ids
        logits = oracle.logits(llm.config.model, PROMPT + token_ids)[len(PROMPT) - 1 :]
        for step, position in enumerate(output.outputs[0].logprobs):
            expected = processed_by_transformers(logits[step], params, token_ids[:step])
            np.testing.assert_allclose(
                [position[i] for i in range(VOCAB_SIZE)], expected, atol=1e-4
            )
            assert np.isfinite(expected[token_ids[step]])


def test_raw_and_processed_logprobs_share_a_batch(llm):
    common = {"temperature": 0.5, "top_k": 1, "logprobs": 0, "logit_bias": {3: 1.0}}
    batch = [
        SamplingParams(**common),
        SamplingParams(),
        SamplingParams(**common, logprobs_mode="processed_logprobs"),
    ]
    raw, silent, processed = llm.generate([PROMPT] * 3, batch)
    oracle.assert_logprobs_match(llm.config.model, raw)
    assert silent.outputs[0].logprobs is None
    assert processed.outputs[0].cumulative_logprob == 0


@pytest.mark.slow
def test_samples_follow_the_distribution(llm):
    params = [
        SamplingParams(n=1000, seed=1000 * i, max_tokens=1, top_k=12, temperature=0.8)
        for i in range(4)
    ]
    counts = Counter(
        s.token_ids[0] for output in llm.generate([PROMPT] * 4, params) for s in output.outputs
    )
    logits = oracle.logits(llm.config.model, PROMPT)[-1]
    expected = 4000 * np.exp(processed_by_transformers(logits, params[0], []))
    assert set(counts) == set(np.flatnonzero(expected))
    chi_squared = sum((counts[i] - expected[i]) ** 2 / expected[i] for i in counts)
    assert chi_squared < 31.3  # the 99.9th percentile for 11 degrees of freedom


@pytest.mark.parametrize("seed", [0, 42, -1, 2**64 - 1])
def test_a_seed_ignores_its_neighbours(llm, seed):
    batch = [SamplingParams(), SamplingParams(seed=seed), SamplingParams(temperature=0)]
    beside = llm.generate([[1, 2], PROMPT, [3]], batch)[1].outputs[0]
    assert beside.token_ids == sample(llm, seed=seed).token_ids != sample(llm, seed=7).token_ids


def test_sample_i_uses_seed_plus_i(llm):
    [output] = llm.generate(PROMPT, SamplingParams(n=3, seed=10))
    assert [s.token_ids for s in output.outputs] == [
        sample(llm, seed=10 + i).token_ids for i in range(3)
    ]


def test_unseeded_requests_differ_unless_the_engine_has_a_seed(tiny):
    def two_samples(seed):
        llm = LLM(tiny("llama"), seed=seed)
        return [sample(llm).token_ids, sample(llm).token_ids]

    first, second = two_samples(0)
    assert first != second
    assert two_samples(0) == [first, second]
    assert two_samples(None) != two_samples(None)


def test_end_tokens(llm):
    eager = {"temperature": 0, "logit_bias": {EOS: 100}, "max_tokens": 6}
    stopped = sample(llm, **eager)
    assert (stopped.token_ids, stopped.finish_reason, stopped.stop_reason) == ([EOS], "stop", None)
    assert sample(llm, **eager, ignore_eos=True).token_ids == [EOS] * 6
    assert sample(llm, **eager, min_tokens=3).token_ids.index(EOS) == 3

    zero = sample(
        llm, temperature=0, logit_bias={0: 100}, stop_token_ids=[0], min_tokens=2, ignore_eos=True
    )
    assert (zero.token_ids.index(0), zero.finish_reason, zero.stop_reason) == (2, "stop", 0)


def test_a_bad_word_that_starts_with_a_newline_bans_nothing_else(llm):
    for allowed in (" ", "U"):
        [token_id] = llm.get_tokenizer().encode(allowed, add_special_tokens=False)
        options = {"logit_bias": {token_id: 100}, "max_tokens": 1, "bad_words": ["\n", "\tU"]}
        assert sample(llm, **options).text == allowed


@pytest.mark.parametrize("overlap", [False, True])
def test_bad_words_never_appear(tiny, overlap):
    llm = LLM(tiny("llama"), overlap_steps=overlap)
    letters = dict.fromkeys(llm.get_tokenizer().encode("abc", add_special_tokens=False), 100.0)
    options = {"logit_bias": letters, "temperature": 4, "max_tokens": 150, "seed": 0}
    words = ["c", "aa", "bbab"]
    assert all(word in sample(llm, **options).text for word in words)
    text = sample(llm, **options, bad_words=words).text
    assert not any(word in text for word in words)
    assert "abab" in text
    assert "bba" in text
