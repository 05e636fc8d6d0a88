"""Stops and defaults follow the checkpoint's own files."""

import json
import shutil

import pytest
import torch

from octavo import LLM, SamplingParams
from tests.support import oracle
from tests.support.tiny_models import BOS, EOS, edit_config, random_prompts

[PROMPT] = random_prompts(9)
GREEDY = SamplingParams(temperature=0, max_tokens=12)


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny("llama"), tmp_path / "model")


def start(folder, settings, **options):
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return LLM(folder, device="cpu", num_kv_blocks=8, **options)


def sample_of(llm, params=None):
    [output] = llm.generate(PROMPT, params, use_tqdm=False)
    return output.outputs[0]


def transformers_generates(folder, **options):
    peer = oracle.load.__wrapped__(folder, "float32")
    inputs = torch.tensor([PROMPT])
    tokens = peer.generate(inputs, attention_mask=torch.ones_like(inputs), **options)
    return tokens[0, len(PROMPT) :].tolist()


@pytest.mark.parametrize(
    ("in_config", "in_generation_config", "expected"),
    [
        (0, 0, {0, EOS}),
        (0, None, {0, EOS}),
        (BOS, [1, 2], {1, 2, BOS, EOS}),
        (0, 1, {1, EOS}),  # overridden, and an ordinary token of this vocabulary
        (None, 10**6, {EOS}),
    ],
)
def test_any_files_end_token_stops(folder, in_config, in_generation_config, expected):
    edit_config(folder, eos_token_id=in_config)
    llm = start(folder, {"eos_token_id": in_generation_config})
    stopping = set()
    for token_id in (0, 1, 2, BOS, EOS):
        sample = sample_of(llm, SamplingParams(max_tokens=2, logit_bias={token_id: 100}))
        if sample.finish_reason == "stop":
            stopping.add(token_id)
    assert stopping == expected


def test_do_sample_false_is_greedy(folder):
    settings = {"do_sample": False, "temperature": 0.7, "top_p": 0.9, "max_new_tokens": 12}
    llm = start(folder, settings)
    assert sample_of(llm).token_ids == transformers_generates(folder)


@pytest.mark.parametrize("settings", [{}, {"do_sample": True}, {"do_sample": None}])
def test_otherwise_the_temperature_holds(folder, settings):
    llm = start(folder, settings | {"temperature": 0.7})
    assert llm.get_default_sampling_params().temperature == 0.7


def test_suppressed_tokens_are_never_generated(folder):
    free = sample_of(start(folder, {}), GREEDY).token_ids
    settings = {"suppress_tokens": free[:3]}
    expected = sample_of(start(folder, settings), GREEDY).token_ids
    assert expected == transformers_generates(folder, max_new_tokens=12) != free
    assert sample_of(start(folder, settings, generation_config="none"), GREEDY).token_ids == free


def test_stop_strings_end_any_request_that_heeds_the_end_token(folder):
    llm = start(folder, {"stop_strings": ["aa"]})
    only_a = {llm.get_tokenizer().convert_tokens_to_ids("a"): 100}
    assert sample_of(llm, SamplingParams(logit_bias=only_a, stop="b")).stop_reason == "aa"
    assert sample_of(llm, SamplingParams(logit_bias=only_a, ignore_eos=True)).text == "a" * 16


def test_what_is_not_applied_is_named_once(folder, caplog):
    ignored = {"num_beams": 4, "forced_bos_token_id": 0, "top_p": 7, "a_new_option": True}
    neutral = {"typical_p": 1.0, "min_length": 0, "use_cache": True, "pad_token_id": 0}
    llm = start(folder, ignored | neutral | {"top_k": 5})
    assert sample_of(llm).token_ids
    [message] = caplog.messages
    named = {name for name in (*ignored, *neutral, "top_k") if f"{name}=" in message}
    assert named == ignored.keys()


def test_an_older_checkpoint_has_its_settings_in_its_config(folder):
    (folder / "generation_config.json").unlink()
    edit_config(folder, do_sample=False, temperature=1.0, top_k=50)  # transformers' defaults
    assert LLM(folder).get_default_sampling_params() == SamplingParams()

    free = sample_of(LLM(folder), GREEDY).token_ids
    edit_config(folder, temperature=0.7, repetition_penalty=1.5, suppress_tokens=free[:1])
    assert sample_of(LLM(folder)).token_ids == transformers_generates(folder, max_new_tokens=16)


def test_stop_strings_do_not_cut_structured_output(folder):
    llm = start(folder, {"stop_strings": [","]})
    assert sample_of(llm, SamplingParams(structured_outputs={"choice": ["a,b"]})).text == "a,b"
