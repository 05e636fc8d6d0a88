"""Checkpoints as trainers save them. The judge is the model that was saved."""

import shutil
from copy import deepcopy
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from octavo import LLM, ConfigError
from octavo.engine.loading.table import load
from tests.support import oracle
from tests.support.peft_oracle import assert_same_logprobs
from tests.support.tiny_models import FAMILIES, edit_config, random_prompts

[PROMPT] = random_prompts(12)
MODELS = ["llama", "gpt2", "t5", *FAMILIES]


def saved(tensors, like, folder, as_pickle=False, **config):
    shutil.copytree(like, folder, ignore=shutil.ignore_patterns("model*.safetensors*"))
    edit_config(folder, **config)
    if as_pickle:
        torch.save(tensors, folder / "pytorch_model.bin")
    else:
        copies = {name: tensor.clone() for name, tensor in tensors.items()}
        save_file(copies, folder / "model.safetensors")
    return folder


def start(folder, **options):
    return LLM(folder, device="cpu", num_kv_blocks=8, **options)


@pytest.mark.parametrize("name", MODELS)
def test_tied_weights_under_any_of_their_names(tiny, tmp_path, name):
    peer = deepcopy(oracle.load(tiny(name), "float32"))
    embedding = peer.get_input_embeddings().weight
    peer.get_output_embeddings().weight = embedding
    tensors = peer.state_dict()
    names = [key for key, tensor in tensors.items() if tensor.data_ptr() == embedding.data_ptr()]
    assert len(names) >= 2

    for kept in names:
        only = {key: value for key, value in tensors.items() if key == kept or key not in names}
        folder = saved(only, tiny(name), tmp_path / kept, tie_word_embeddings=True)
        assert_same_logprobs(start(folder), peer, PROMPT)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("as_pickle", [False, True], ids=["safetensors", "bin"])
def test_wrappers_and_a_value_head(tiny, tmp_path, name, as_pickle):
    def wrapped(key):
        key = key.replace(".0.", ".0._fsdp_wrapped_module._checkpoint_wrapped_module.", 1)
        return "module._orig_mod." + key.replace(".1.", ".1._orig_mod.", 1)

    peer = oracle.load(tiny(name), "float32")
    tensors = {wrapped(key): tensor for key, tensor in peer.state_dict().items()}
    tensors |= {"v_head.summary.weight": torch.ones(1, 8), "v_head.summary.bias": torch.ones(1)}
    architectures = [f"FSDP{type(peer).__name__}"]
    folder = saved(tensors, tiny(name), tmp_path / "m", as_pickle, architectures=architectures)
    assert_same_logprobs(start(folder), peer, PROMPT)


@pytest.mark.parametrize("name", ["llama", "gpt2", "opt", "gemma3"])
def test_a_body_that_was_saved_without_its_tied_head(tiny, tmp_path, name):
    oracle.load(tiny(name), "float32").base_model.save_pretrained(tmp_path)
    llm = start(tmp_path, skip_tokenizer_init=True)
    assert_same_logprobs(llm, oracle.load(str(tmp_path), "float32"), PROMPT)


@pytest.mark.parametrize(
    ("name", "parted"), [("llama", "lm_head.weight"), ("t5", "encoder.embed_tokens.weight")]
)
def test_a_stored_weight_that_differs_is_not_tied(tiny, tmp_path, name, parted):
    tensors = oracle.load(tiny(name), "float32").state_dict()
    tensors[parted] = tensors[parted].flip(0)
    folder = saved(tensors, tiny(name), tmp_path / "m")
    assert_same_logprobs(start(folder), oracle.load(str(folder), "float32"), PROMPT)


def test_a_tied_weight_that_is_stored_twice_is_held_once(tiny, tmp_path):
    tensors = oracle.load(tiny("llama"), "float32").state_dict()
    llm = start(saved(tensors, tiny("llama"), tmp_path / "m"))
    assert "lm_head.weight" in tensors
    assert "lm_head.weight" not in llm._engine.runner.weights.weights


@pytest.mark.parametrize("name", ["gpt2", "gpt-neox", "opt"])
def test_a_later_load_may_use_other_names_than_the_first(tiny, name):
    peer = oracle.load(tiny(name), "float32")
    root = f"{peer.base_model_prefix}."
    tensors = {f"_orig_mod.{key.removeprefix(root)}": t for key, t in peer.state_dict().items()}
    llm = start(tiny(name), load_format="dummy")
    load(llm._engine.runner.weights, tensors)
    assert_same_logprobs(llm, peer, PROMPT)


@pytest.mark.parametrize(
    ("name", "removed", "added", "message"),
    [
        ("mistral", ["lm_head.weight"], [], "lacks the weight lm_head.weight"),
        ("mistral", ["model.embed_tokens.weight"], [], "lacks the weight model.embed_tokens"),
        ("llama", ["lm_head.weight", "model.embed_tokens.weight"], [], "lacks the weight model.em"),
        ("llama", [], ["lm_head.bias"], "unexpected weights: lm_head.bias"),
        ("llama", [], ["model.layers.0.v_head.weight"], "unexpected weights: model.layers.0.v_h"),
        ("llama", [], ["_orig_mod.model.norm.weight"], "model.norm.weight twice"),
    ],
)
def test_what_is_truly_missing_or_unknown_is_refused(tiny, tmp_path, name, removed, added, message):
    tensors = oracle.load(tiny(name), "float32").state_dict()
    tensors = {key: tensor for key, tensor in tensors.items() if key not in removed}
    tensors |= {key: torch.ones(48) for key in added}
    with pytest.raises(ConfigError, match=message):
        start(saved(tensors, tiny(name), tmp_path / "m"))


def test_a_checkpoint_without_tensors_is_not_taken_for_dummy_weights(tiny, tmp_path):
    folder = saved({}, tiny("llama"), Path(tmp_path, "m"), as_pickle=True)
    with pytest.raises(ConfigError, match="holds no weights"):
        start(folder)
