"""On the simulated GPU, with graphs on, every feature gives the CPU's results and never stalls.

A feature that touches the device brings a case here.
"""

import numpy as np
import pytest
import torch

from octavo import LLM, SamplingParams
from octavo.engine.runtime import logit_edits, warmup
from octavo.engine.runtime.runner import running_on
from tests.support import oracle, peft_oracle
from tests.support.mtp import Mtp
from tests.support.simulated_engine import SimulatedLLM, needs_interpreter
from tests.support.tiny_models import EXPERT_FAMILIES, HYBRID_FAMILIES, VOCAB_SIZE, random_prompts

pytestmark = [pytest.mark.slow, needs_interpreter]


def generate(llm, prompts, *options, loras=None):
    """One set of options for all prompts, or one for each."""
    common = {"seed": 0, "max_tokens": 3, "ignore_eos": True, "logprobs": 2}
    params = [SamplingParams(**common | own) for own in options or [{}]]
    params = params if len(params) > 1 else params[0]
    return llm.generate(prompts, params, lora_request=loras, use_tqdm=False)


def chunking(llm):
    """Decodes beside a chunk that needs the prefill tile, and then the same from the cache."""
    outputs = generate(llm, random_prompts(1, 2, 26))
    [cached] = generate(llm, random_prompts(1, 2, 26)[2:])
    assert cached.num_cached_tokens == 25
    return [*outputs, cached]


def preemption(llm):
    before = llm._engine.scheduler.stats().num_preemptions
    outputs = generate(llm, random_prompts(8, 8, 8, seed=1), {"max_tokens": 6})
    assert llm._engine.scheduler.stats().num_preemptions > before
    return outputs


def sampling(llm):
    return generate(
        llm,
        random_prompts(2, 3, 1, 2, seed=2),
        {"temperature": 0.7, "top_p": 0.9, "logprobs_mode": "processed_logprobs"},
        {"top_k": 5, "min_p": 0.1, "repetition_penalty": 1.3, "frequency_penalty": 0.5},
        {"temperature": 0, "logit_bias": {7: 9.0}, "bad_words": ["(("], "min_tokens": 2},
        {"structured_outputs": {"regex": "[a-c]{9}"}, "ignore_eos": False},
    )


def thinking(llm):
    return generate(llm, "<think>", {"thinking_token_budget": 1})


def beams(llm):
    search = {"n": 2, "beam_width": 2}
    return generate(llm, random_prompts(3, 2, seed=3), search, search | {"presence_penalty": 1})


def drafts(llm):
    """One that is right, and one that is wrong."""
    [prompt] = random_prompts(2, seed=4)
    [plain] = generate(llm, [prompt], {"max_tokens": 6})
    right = plain.outputs[0].token_ids
    drafted = [{"prompt_token_ids": prompt, "draft_token_ids": d} for d in (right, right[::-1])]
    outputs = generate(llm, drafted, {"max_tokens": 6})
    assert [output.outputs[0].token_ids for output in outputs] == [right, right]
    return outputs


def lora(llm):
    """Two adapters of other ranks and targets take turns in one slot, beside a plain request."""
    loras = [None, *reversed(peft_oracle.lora_requests(llm.config.model))]
    return generate(llm, random_prompts(2, 3, 2, seed=5), {"max_tokens": 2}, loras=loras)


def prompt_table(llm):
    table = peft_oracle.prompt_table(llm.config.model)
    token_ids = [*range(VOCAB_SIZE, VOCAB_SIZE + len(table)), 5]
    return generate(llm, [{"prompt_token_ids": token_ids, "prompt_embedding_table": table}])


def scoring(llm):
    return generate(
        llm,
        random_prompts(11, 7, seed=6),
        {"prompt_logprobs": 3, "max_tokens": 1},
        {"return_prompt_logits": True, "return_logits": True, "max_tokens": 2},
    )


@pytest.fixture(scope="module")
def llama(tiny):
    """On the second GPU, which is never the current one unless the engine makes it so."""
    options = {"enable_lora": True, "max_loras": 1, "max_lora_rank": 20, "num_kv_blocks": 9}
    return SimulatedLLM(tiny("llama"), "cuda:1", max_num_batched_tokens=16, **options)


@pytest.mark.parametrize(
    "work", [chunking, preemption, sampling, thinking, beams, drafts, lora, prompt_table, scoring]
)
def test_llama(llama, work):
    counts = llama.check(work)
    assert counts.launches["graph"] >= counts.event_waits - (work is prompt_table)


@pytest.mark.parametrize("work", [sampling, scoring])
def test_edits_and_scores_in_slices_equal_the_cpus_whole_ones(llama, monkeypatch, work):
    def sliced_on_the_gpu(llm):
        with monkeypatch.context() as patch:
            if llm is llama.llm:
                patch.setattr(logit_edits, "_CELLS_PER_SLICE", 1)
                patch.setattr(llama.engine.runner, "slice_rows", 4)
            return work(llm)

    llama.engine.reset()  # or the scores would come from the cache
    assert llama.check(sliced_on_the_gpu).launches["graph"]


def test_an_oracle_that_is_first_loaded_in_a_case_is_not_harmed(llama, tiny):
    """transformers builds it on the meta device, and later tests share it."""
    load = oracle.load.__wrapped__
    with llama.gpu.installed():
        inside = load(tiny("llama"), "float32")
    outside = load(tiny("llama"), "float32")
    torch.testing.assert_close(dict(inside.named_buffers()), dict(outside.named_buffers()))


def test_an_encoder_and_a_decoder(tiny):
    def work(llm):
        prompts = [{"prompt_token_ids": p} for p in random_prompts(10, 2)]
        prompts[0]["decoder_prompt_token_ids"] = [0, 4, 5]
        return generate(llm, prompts, {"max_tokens": 2, "prompt_logprobs": 1})

    counts = SimulatedLLM(tiny("t5"), max_num_seqs=2, max_num_batched_tokens=4).check(work)
    assert counts.launches["graph"] == counts.event_waits


def test_a_window_that_frees_its_blocks(tiny):
    gemma = SimulatedLLM(tiny("gemma3"), max_num_seqs=2)
    counts = gemma.check(lambda llm: generate(llm, random_prompts(22, 1)))
    assert counts.launches["graph"] == counts.event_waits


@pytest.mark.parametrize("model", [*EXPERT_FAMILIES, "granite"])
def test_experts_and_granite_run_inside_graphs(tiny, model):
    simulated = SimulatedLLM(tiny(model), max_num_seqs=2, max_num_batched_tokens=4)
    counts = simulated.check(lambda llm: generate(llm, random_prompts(3, 1), {"max_tokens": 2}))
    assert counts.launches["graph"] == counts.event_waits


@pytest.mark.parametrize("model", HYBRID_FAMILIES)
def test_hybrids_from_the_cache_in_small_steps_and_preempted(tiny, model):
    [prompt] = random_prompts(11)

    def work(llm):
        outputs = generate(llm, [prompt, prompt[:8] + prompt[:3]], {"max_tokens": 4})
        assert outputs[1].num_cached_tokens == 8
        assert llm._engine.scheduler.stats().num_preemptions > 0
        for output in outputs:
            oracle.assert_logprobs_match(tiny(model), output, tolerance=2e-4)
        return outputs

    options = {"max_num_seqs": 2, "max_num_batched_tokens": 4, "num_kv_blocks": 4}
    counts = SimulatedLLM(tiny(model), **options).check(work)
    assert counts.launches["graph"] == counts.event_waits


@pytest.mark.parametrize("model", ["llama", "qwen3.5"])
def test_the_host_tier(tiny, model):
    def work(llm):
        prompts = random_prompts(5, 5, 5)
        outputs = generate(llm, [*prompts, prompts[0]], {"max_tokens": 1})
        assert outputs[-1].num_cached_tokens == 4
        assert llm._engine.scheduler.stats().num_loaded_blocks == 1
        return outputs

    options = {"max_num_seqs": 1, "num_kv_blocks": 2, "kv_offloading_size": 0.001}
    SimulatedLLM(tiny(model), **options).check(work)


def test_recurrent_states_under_beams_drafts_and_mtp(tiny, tmp_path):
    folder = Mtp(tiny("qwen3.5")).save_beside(tiny("qwen3.5"), tmp_path / "model")
    options = {"max_num_seqs": 2, "max_num_batched_tokens": 4}
    simulated = SimulatedLLM(folder, speculative_config={"method": "mtp"}, **options)

    def work(llm):
        [searched] = generate(llm, random_prompts(2), {"n": 2, "beam_width": 2})
        [guessed] = generate(llm, random_prompts(2), {"temperature": 6, "max_tokens": 7})
        assert guessed.outputs[0].num_accepted_tokens > 0
        return [searched, guessed]

    runner = simulated.engine.runner
    with simulated.gpu.installed(), running_on(runner.device):
        warmup.check_graphs(runner)  # a quick start leaves it out
    simulated.check(work)


def test_a_draft_model_runs_inside_its_own_graphs(tiny):
    def work(llm):
        outputs = generate(llm, random_prompts(2), {"max_tokens": 6})
        assert outputs[0].outputs[0].num_accepted_tokens > 0
        return outputs

    config = {"model": tiny("llama"), "num_speculative_tokens": 2}
    options = {"max_num_seqs": 1, "max_num_batched_tokens": 4}
    counts = SimulatedLLM(tiny("llama"), speculative_config=config, **options).check(work)
    assert counts.launches["graph"] == counts.event_waits


def test_packed_experts_with_an_fp8_cache(quantized):
    folder, _ = quantized("qwen2-moe-wide", "awq")
    simulated = SimulatedLLM(folder, kv_cache_dtype="fp8", max_num_seqs=2, max_num_batched_tokens=4)
    runner = simulated.engine.runner
    with simulated.gpu.installed(), running_on(runner.device):
        warmup.check_graphs(runner)  # a quick start leaves it out
    counts = simulated.check(lambda llm: generate(llm, random_prompts(3, 1), {"max_tokens": 2}))
    assert counts.launches["graph"] == counts.event_waits


def test_an_adapter_as_the_model_with_batch_invariance(tiny):
    [adapter, _] = peft_oracle.lora_requests(tiny("gpt2"))
    merged = SimulatedLLM(str(adapter.lora_path), max_num_seqs=1, batch_invariant=True)
    counts = merged.check(lambda llm: generate(llm, random_prompts(3)))
    assert counts.launches["graph"] == counts.event_waits


@pytest.mark.parametrize(("name", "kind"), [("bert", "cls"), ("llama", "mean"), ("llama", "last")])
def test_pooling_runs_inside_graphs(pooling_model, name, kind):
    def work(llm):
        results = llm.score("a", ["bc", "d"], use_tqdm=False)
        per_token = [] if name == "bert" else llm.encode("abcdefghi", pooling_task="token_classify")
        values = [result.outputs.data.ravel() for result in per_token]
        return np.hstack([*values, *(result.outputs.score for result in results)])

    folder = pooling_model(name, "sequence", num_labels=1)
    options = {"max_model_len": 16, "max_num_seqs": 2, "pooler_config": {"pooling_type": kind}}
    simulated = SimulatedLLM(folder, max_num_batched_tokens=4, **options)
    with simulated.gpu.installed(), running_on(simulated.engine.runner.device):
        warmup.check_graphs(simulated.engine.runner)  # a quick start leaves it out
    with simulated.serving() as counts:
        actual = work(simulated.llm)
    np.testing.assert_allclose(actual, work(LLM(folder, device="cpu", **options)), atol=1e-5)
    assert counts.launches["graph"] == counts.event_waits
