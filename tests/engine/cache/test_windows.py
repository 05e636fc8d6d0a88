"""Windowed layers free their blocks, and no number changes."""

import numpy as np
import pytest
import torch
import transformers

from octavo import LLM, SamplingParams
from octavo.engine.cache import manager
from octavo.engine.cache.policies.full import FullPolicy
from octavo.engine.runtime.runner import running_on
from octavo.engine.step import NULL_BLOCK
from tests.support import oracle
from tests.support.forking import forked_children
from tests.support.tiny_models import random_prompts

WINDOW = 9  # of every tiny model that has one
STEP = 11
BLOCK_SIZE = 4
OPTIONS = {
    "device": "cpu",
    "dtype": "float32",
    "block_size": BLOCK_SIZE,
    "max_num_batched_tokens": STEP,
    "max_model_len": 128,
    "max_num_seqs": 6,
    "num_kv_blocks": 128,
    "skip_tokenizer_init": True,
}
LONG, OTHER, WRONG = random_prompts(8 * WINDOW + 1, 8 * WINDOW, 20)


def scored(**changes):
    settings = {"temperature": 0, "max_tokens": 14, "logprobs": 2, "prompt_logprobs": 1}
    return SamplingParams(**settings | changes, ignore_eos=True)


def watch_windows(llm, monkeypatch):
    """Returns a list that gains, at each step, the blocks that each windowed table holds."""
    engine = llm._engine
    launch = engine.runner.launch
    counts = []

    def counting_launch(plan):
        for sequence in engine.scheduler._queue.running:
            tables = zip(engine.limits.cache_groups, sequence.allocation.tables, strict=True)
            for group, table in tables:
                if group.kind == "window":
                    counts.append(len(table) - table.count(NULL_BLOCK))
        return launch(plan)

    monkeypatch.setattr(engine.runner, "launch", counting_launch)
    return counts


def compare(folder, work, monkeypatch, **options):
    """Run `work` with windows that free their blocks, and again with windows that keep them.

    Returns the first run's outputs and statistics.
    """
    with LLM(folder, **OPTIONS | options) as llm:
        held = watch_windows(llm, monkeypatch)
        outputs = work(llm)
        stats = llm._engine.scheduler.stats()
        most_held = max(held)
        assert most_held * BLOCK_SIZE <= WINDOW + STEP + 2 * BLOCK_SIZE
        assert stats.num_used_blocks == 0

        monkeypatch.setattr(manager, "policy_for", lambda *_: FullPolicy(BLOCK_SIZE))
        llm._engine.reset()
        expected = work(llm)
        assert max(held) > most_held

    for output, unfreed in zip(outputs, expected, strict=True):
        assert output.outputs == unfreed.outputs
        assert output.prompt_logprobs == unfreed.prompt_logprobs
        np.testing.assert_array_equal(output.prompt_logits, unfreed.prompt_logits)
        oracle.assert_logprobs_match(folder, output, tolerance=2e-4)
    return outputs, stats


def every_feature(llm):
    [cold] = llm.generate([LONG], scored())
    reply = cold.outputs[0].token_ids
    outputs = [cold]
    for prompt, params in [
        (LONG, scored()),
        (LONG + reply + WRONG[:3], scored(prompt_logprobs=None)),
        (LONG[:40] + WRONG, scored(n=2, temperature=1, seed=0)),
        (LONG, scored(prompt_logprobs=2)),  # wider than the cached scores, so it starts over
        (LONG, scored(return_prompt_logits=True)),
        (LONG, scored(n=3, beam_width=3)),
    ]:
        outputs += llm.generate([prompt], params)
    drafted = {"prompt_token_ids": LONG, "draft_token_ids": reply[:6] + WRONG}
    return outputs + llm.generate(drafted, scored())


def check_every_feature(folder, monkeypatch, **options):
    outputs, _ = compare(folder, every_feature, monkeypatch, **options)
    assert [output.num_cached_tokens for output in outputs] == [0, 72, 86, 40, 0, 0, 72, 72]
    [drafted] = outputs[-1].outputs
    assert drafted.num_draft_tokens > drafted.num_accepted_tokens >= 6


@pytest.mark.parametrize("model", ["gemma2", "gemma3", "mistral", "qwen2", "qwen3"])
def test_cache_hits_scores_beams_and_drafts(tiny, monkeypatch, model):
    check_every_feature(tiny(model), monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["gemma3", "mistral"])
def test_on_the_reference_backend(tiny, monkeypatch, model):
    check_every_feature(tiny(model), monkeypatch, kernel_backend="reference")


@pytest.mark.slow
def test_on_two_ranks(tiny, monkeypatch):
    with forked_children():
        check_every_feature(tiny("gemma2"), monkeypatch, tensor_parallel_size=2)


@pytest.mark.slow
def test_on_triton(tiny, monkeypatch):
    def work(llm):
        return llm.generate([LONG[:27]], scored(max_tokens=3))  # the interpreter is slow

    compare(tiny("gemma2"), work, monkeypatch, kernel_backend="triton", device="auto")


@pytest.mark.slow
@pytest.mark.parametrize("model", ["gemma3", "mistral"])
def test_preempted_overlapped_and_padded_for_graphs(tiny, monkeypatch, model):
    def work(llm):
        runner = llm._engine.runner
        with running_on(runner.device):
            runner.capture_graphs()
        prompts = random_prompts(2, 3, 4, 1, 3, 2, 1)
        return llm.generate(prompts, scored(max_tokens=8 * WINDOW))

    options = {"num_kv_blocks": 19, "overlap_steps": True, "max_num_seqs": 8}
    _, stats = compare(tiny(model), work, monkeypatch, **options)
    assert stats.num_preemptions > 0


@pytest.mark.slow
def test_groups_of_unequal_size_share_the_memory_of_num_kv_blocks(tiny, tmp_path, monkeypatch):
    config = transformers.AutoConfig.from_pretrained(tiny("gemma3"))
    config.layer_types = ["sliding_attention"] * 14
    config.layer_types[3::4] = ["full_attention"] * 3
    config.num_hidden_layers = 14
    config.initializer_range = 0.2
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)

    runner = LLM(tmp_path, **OPTIONS)._engine.runner
    assert [len(group.layers) for group in runner.cache_groups] == [3, 3, 3, 3, 2]
    num_blocks = sum(len(cache.keys) - 1 for cache in runner.caches)
    assert 14 * 127 < num_blocks <= 14 * 128
    check_every_feature(str(tmp_path), monkeypatch)


def test_a_window_as_long_as_the_context_is_full_attention(tiny):
    llm = LLM(tiny("gemma3"), **OPTIONS | {"max_model_len": WINDOW})
    assert [group.kind for group in llm._engine.limits.cache_groups] == ["full"]
