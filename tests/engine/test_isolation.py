"""One request must never hurt another."""

import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from octavo import LLM, InvalidRequestError, SamplingParams
from tests.support.names import CAT, GPT2, SMOL, T5
from tests.support.tiny_models import edit_weights, random_prompts

GREEDY = SamplingParams(temperature=0, max_tokens=12, logprobs=1)


def tokens(output):
    return output.outputs[0].token_ids


@pytest.mark.parametrize(
    ("dtype", "params"),
    [
        ("float16", {"temperature": 0.001}),
        ("float32", {"temperature": 1e-38}),
        ("float32", {"temperature": 5e-324}),
        ("float32", {"top_p": 1e-12}),
        ("float32", {"top_p": 0}),
        ("float32", {"min_p": 1}),
        ("bfloat16", {"top_k": 1, "temperature": 1e200}),
    ],
)
@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_extreme_settings_keep_the_best_token(tiny, dtype, params, backend):
    extreme = SamplingParams(
        max_tokens=12, seed=0, logprobs=1, logprobs_mode="processed_logprobs", **params
    )
    llm = LLM(tiny("llama"), dtype=dtype, kernel_backend=backend)
    raw = replace(extreme, logprobs_mode="raw_logprobs")
    output, as_raw, healthy = llm.generate(random_prompts(9) * 3, [extreme, raw, GREEDY])
    assert (tokens(output), len(tokens(healthy))) == (tokens(as_raw), 12)
    chosen, best = as_raw.outputs[0].logprobs.arrays.logprobs.T
    assert (best - chosen).max() <= (0.02 if extreme.temperature == 0.001 else 0)  # a near tie
    assert np.isfinite(output.outputs[0].cumulative_logprob)
    assert not np.isnan(output.outputs[0].logprobs.arrays.logprobs).any()


@pytest.mark.slow
@pytest.mark.parametrize(
    "params",
    [
        {"temperature": 0},
        {"top_p": 0.5, "top_k": 5, "n": 3, "logprobs": 2, "frequency_penalty": 1},
        {"max_tokens": 0, "prompt_logprobs": 1},
    ],
)
@pytest.mark.parametrize(
    "options",
    [{}, {"overlap_steps": True}, {"kernel_backend": "reference"}, {"kernel_backend": "triton"}],
)
def test_nan_fails_one_request_and_poisons_no_block(tiny, tmp_path, params, options):
    folder = shutil.copytree(tiny("llama"), tmp_path / "nan")

    def poison_token_zero(weights):
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
        weights["model.embed_tokens.weight"][0] = torch.nan

    edit_weights(folder, poison_token_zero)
    llm = LLM(folder, num_kv_blocks=8, **options)
    [stem] = random_prompts(33)
    healthy = [*stem, 7]  # it shares the blocks of the step in which the NaN appears
    short = SamplingParams(temperature=0, max_tokens=3)
    expected = LLM(folder).generate([healthy, stem], short)

    failed, neighbour = llm.generate([[*stem, 0, 1], healthy], [SamplingParams(**params), short])
    assert "not finite" in failed.error
    assert {sample.finish_reason for sample in failed.outputs} == {"error"}
    assert (neighbour.error, tokens(neighbour)) == (None, tokens(expected[0]))
    assert tokens(llm.generate(stem, short)[0]) == tokens(expected[1])


def test_a_small_pool_runs_what_fits_and_refuses_the_rest_at_once(tiny):
    llm = LLM(tiny("gpt2"), num_kv_blocks=8, max_num_seqs=1)
    long, medium = random_prompts(200, 100)
    with pytest.raises(InvalidRequestError, match=r"prompt .* the cache has 8 of 16 tokens"):
        llm.generate([long, "Hi"])
    with pytest.raises(InvalidRequestError, match=r"max_tokens .* need 13 KV blocks"):
        llm.generate(medium, SamplingParams(max_tokens=100))

    unbounded = SamplingParams(max_tokens=None, ignore_eos=True, n=2)
    filled, short = llm.generate([medium, "Hi"], [unbounded, GREEDY])
    assert [(len(s.token_ids), s.finish_reason) for s in filled.outputs] == [(29, "length")] * 2
    assert len(tokens(short)) == 12


@pytest.mark.slow
def test_tiny_temperature_in_float16_on_gpt2():
    cold = SamplingParams(temperature=0.001, max_tokens=12, seed=0)
    output, healthy = LLM(GPT2, dtype="float16").generate([CAT, CAT], [cold, GREEDY])
    assert tokens(output) == tokens(healthy)


@pytest.mark.slow
def test_an_id_that_only_the_model_has_runs_and_decodes():
    forced = SamplingParams(max_tokens=3, logit_bias={32100: 100}, logprobs=2, temperature=0)
    output, healthy = LLM(T5).generate([[32100, 1], "Hello"], [forced, GREEDY])
    assert (tokens(output), output.outputs[0].text) == ([32100] * 3, "")
    assert output.outputs[0].logprobs[0][32100].decoded_token == ""
    assert healthy.outputs[0].text


SCORE_8000_TOKENS = """
import psutil, re, pathlib, sys
from octavo import LLM, SamplingParams
llm = LLM(sys.argv[1], skip_tokenizer_init=True, device="cpu", num_kv_blocks=520)
for cache in llm._engine.runner.caches:  # the pool is paid for in advance
    cache.keys.numpy().fill(0), cache.values.numpy().fill(0)
pathlib.Path("/proc/self/clear_refs").write_text("5")  # resets the peak
before = psutil.Process().memory_info().rss
params = [SamplingParams(), SamplingParams(max_tokens=1, prompt_logprobs=5)]
healthy, scored = llm.generate([[1], list(range(100, 8100))], params)
assert len(scored.prompt_logprobs) == 8000 and healthy.outputs[0].token_ids
peak = re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]
print(int(peak) * 1024 - before)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_scoring_a_long_prompt_needs_little_memory(tmp_path):
    # Memory depends on the vocabulary and the widths; more layers would only take longer.
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, num_hidden_layers=2)
    model.save_pretrained(tmp_path)
    added = subprocess.check_output([sys.executable, "-c", SCORE_8000_TOKENS, tmp_path])
    assert int(added) < 500e6  # all its logits would be 1.57 GB
