"""After an update, an engine that has run answers like a fresh one, bit for bit."""

import gc
import shutil
import weakref

import pytest
import torch
from safetensors.torch import save_file

from octavo import LLM, ConfigError, EngineError, InvalidRequestError, SamplingParams
from octavo.engine.loading.checkpoint import FileTensor
from tests.support import oracle, peft_oracle
from tests.support.checkpoints import save, tensors_in, trained
from tests.support.forking import forked_children
from tests.support.tiny_models import (
    FAMILIES,
    TINY_MODELS,
    edit_weights,
    random_prompts,
)

LAST = "model.layers.1.mlp.down_proj.weight"  # so that a write made too early would show
EMBEDDING = "model.embed_tokens.weight"


def engine(folder, **options):
    with forked_children():
        return LLM(folder, device="cpu", num_kv_blocks=32, **options)


def generate(llm, **options):
    """The prompt is always the same, so stale blocks and scores would be found."""
    params = SamplingParams(seed=0, max_tokens=4, ignore_eos=True, logprobs=3, prompt_logprobs=1)
    [output] = llm.generate(random_prompts(37), params, use_tqdm=False, **options)
    return output


def bits(output):
    [sample] = output.outputs
    scores = (sample.logprobs, output.prompt_logprobs)
    return sample.token_ids, [each.arrays.logprobs.tobytes() for each in scores]


def assert_like_a_fresh_start(old, new, source, **options):
    with engine(new, **options) as fresh:
        expected = bits(generate(fresh))
    with engine(old, **options) as llm:
        assert bits(generate(llm)) != expected
        llm.update_weights(source)
        updated = generate(llm)
        assert (bits(updated), updated.num_cached_tokens) == (expected, 0)
        assert bits(generate(llm)) == expected


@pytest.mark.parametrize("name", [*TINY_MODELS, *FAMILIES, "opt-350m"])
@pytest.mark.parametrize("held_as", ["folder", "named_parameters", "state_dict"])
def test_every_family_from_a_16_bit_checkpoint_to_a_trainers_float32(tiny, tmp_path, name, held_as):
    old = save(tensors_in(tiny(name), torch.bfloat16), tiny(name), tmp_path / "old")
    new = trained(tiny(name), 1, tmp_path / "new")
    if held_as == "named_parameters":  # it lacks the buffers, which no trainer changes
        buffers = {key: each for key, each in tensors_in(old).items() if "layer_scalar" in key}
        new = str(save(tensors_in(new) | buffers, tiny(name), tmp_path / "same buffers"))
    source = new if held_as == "folder" else getattr(oracle.load(new, "float32"), held_as)()
    assert_like_a_fresh_start(old, new, source)


@pytest.mark.parametrize(
    ("name", "stored", "update", "options"),
    [
        ("llama", "bfloat16", "bfloat16", {}),
        ("llama", "bfloat16", "float16", {}),
        ("llama", "float32", "bfloat16", {}),
        ("llama", "float32", "float32", {"load_format": "safetensors", "enforce_eager": True}),
        ("t5", "float32", "float32", {"kernel_backend": "reference"}),
        ("gemma3", "float32", "float32", {"dtype": "bfloat16", "kv_cache_dtype": "fp8"}),
        ("llama", "bfloat16", "float32", {"quantization": "int8"}),
        ("mixtral", "bfloat16", "float32", {"quantization": "fp8"}),
        ("qwen3", "bfloat16", "float32", {"tensor_parallel_size": 2}),
        ("t5", "float32", "float32", {"tensor_parallel_size": 2, "quantization": "int8"}),
        ("olmoe", "float16", "float32", {"tensor_parallel_size": 2, "enable_expert_parallel": 1}),
    ],
    ids=str,
)
def test_types_quantization_and_ranks(tiny, tmp_path, name, stored, update, options):
    old = save(tensors_in(tiny(name), getattr(torch, stored)), tiny(name), tmp_path / "old")
    tensors = tensors_in(tiny(name), getattr(torch, update), seed=1)
    new = save(tensors, tiny(name), tmp_path / "new")
    assert_like_a_fresh_start(old, new, reversed(tensors.items()), **options)


@pytest.mark.parametrize("name", ["llama", "gpt2", "t5", "mixtral"])
def test_widening_frees_the_narrow_storage_at_once(tiny, tmp_path, name):
    llm = engine(save(tensors_in(tiny(name), torch.bfloat16), tiny(name), tmp_path / "old"))
    generate(llm)
    storage = list(map(weakref.ref, llm._engine.runner.weights.storage()))
    gc.disable()
    try:
        llm.update_weights(tiny(name))
    finally:
        gc.enable()
    assert [each() for each in storage] == [None] * len(storage)


def test_dummy_weights_leave_no_trace(tiny):
    llm = engine(tiny("llama"), load_format="dummy")
    generate(llm)
    llm.update_weights(tiny("llama"))
    assert bits(generate(llm)) == bits(generate(engine(tiny("llama"))))


def test_a_quantized_checkpoint_takes_only_its_own_format(tiny, quantized, tmp_path):
    def double_scales(tensors):
        tensors.update({name: 2 * each for name, each in tensors.items() if "scales" in name})

    old, plain = quantized("mixtral-wide", "awq")
    new = shutil.copytree(old, tmp_path / "new")
    edit_weights(new, double_scales)
    assert_like_a_fresh_start(old, new, new)
    with pytest.raises(ConfigError, match="not quantized like"):
        engine(old).update_weights(plain)


def test_onednn_multiplies_by_the_new_weights(tiny, tmp_path, monkeypatch, as_with_amx):
    monkeypatch.setattr("octavo.kernels.cpu.onednn.FEWEST_ROWS", 2)
    new = trained(tiny("gpt2"), 1, tmp_path / "new")
    options = {"dtype": "bfloat16", "enforce_eager": True, "enable_prefix_caching": False}
    assert_like_a_fresh_start(tiny("gpt2"), new, new, **options)


def test_a_stored_head_follows_an_update_that_ties_it(tiny, tmp_path):
    untied = tensors_in(tiny("llama"), torch.bfloat16)
    untied["lm_head.weight"] = -untied[EMBEDDING]
    new = trained(tiny("llama"), 1, tmp_path / "new")
    assert_like_a_fresh_start(save(untied, tiny("llama"), tmp_path / "old"), new, new)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_generator_may_reuse_its_buffer(tiny, tmp_path, ranks):
    def gathered():
        buffer = torch.empty(10**5)
        for name, tensor in oracle.load(new, "float32").state_dict().items():
            yield name, buffer[: tensor.numel()].view(tensor.shape).copy_(tensor)
        buffer.zero_()

    new = trained(tiny("llama"), 1, tmp_path / "new")
    assert_like_a_fresh_start(tiny("llama"), new, gathered(), tensor_parallel_size=ranks)


def test_an_adapter_applies_to_the_new_weights(tiny, tmp_path):
    old = save(tensors_in(tiny("llama"), torch.bfloat16), tiny("llama"), tmp_path / "old")
    new = trained(tiny("llama"), 1, tmp_path / "new")
    [lora, _] = peft_oracle.lora_requests(tiny("llama"))
    expected = bits(generate(engine(new), lora_request=lora))
    llm = engine(old)
    generate(llm, lora_request=lora)
    llm.update_weights(new)
    assert bits(generate(llm, lora_request=lora)) == expected
    llm.sleep(2)
    llm.wake_up()
    llm.update_weights(new)
    assert bits(generate(llm, lora_request=lora)) == expected


def test_outputs_name_their_weights_and_a_label_may_repeat(tiny, tmp_path):
    llm = engine(tiny("llama"))
    assert generate(llm).weight_version == llm.weight_version == "default"
    for seed in (1, 2):
        new = trained(tiny("llama"), seed, tmp_path / str(seed))
        assert llm.update_weights(new, version=7) == "7"
        output = generate(llm)
        oracle.assert_logprobs_match(new, output)
        assert output.weight_version == "7"
        assert output.outputs[0].weight_versions == [{"version": "7", "start": 0, "end": 4}]
    assert len({"default", "7", llm.update_weights(new), llm.update_weights(new)}) == 4
    for label in ("", "a\nb", 1.5, True, "x" * 257):
        with pytest.raises(InvalidRequestError, match="version must"):
            llm.update_weights(new, version=label)


def _changed(**changes):
    return lambda update, _: {k: v for k, v in (update | changes).items() if v is not None}


def _truncated(update, folder):
    save_file(update, folder / "model.safetensors")
    with (folder / "model.safetensors").open("r+b") as file:
        file.truncate(50_000)
    return folder


def _pickled_without_values(update, folder):
    torch.save(update | {LAST: torch.ones(48, 72, device="meta")}, folder / "pytorch_model.bin")
    return folder


def _with_file(name, content):
    def source(_, folder):
        (folder / name).write_text(content)
        return folder

    return source


@pytest.fixture(scope="module", params=[1, 2], ids=["one rank", "two ranks"])
def serving(request, tiny):
    with engine(tiny("llama"), tensor_parallel_size=request.param) as llm:
        yield llm, bits(generate(llm))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (_changed(**{LAST: None}), f"lacks the weight {LAST}"),
        (_changed(extra=torch.ones(1)), "unexpected weights: extra$"),
        (_changed(**{LAST: torch.ones(1, 72)}), rf"{LAST} has shape \(1, 72\)"),
        (_changed(**{LAST: torch.tensor(1.0)}), rf"{LAST} has shape \(\)"),
        (_changed(**{LAST: torch.ones(0)}), rf"{LAST} has shape \(0,\)"),
        (_changed(**{LAST: torch.ones(48, 72).int()}), f"{LAST} is torch.int32"),
        (_changed(**{LAST: torch.ones(48, 72, device="meta")}), "holds its values"),
        (_changed(**{LAST: torch.ones(48, 72).to_sparse()}), "not a dense tensor"),
        (_changed(**{"lm_head.weight": torch.ones(263, 48)}), f"is tied to {EMBEDDING}"),
        (lambda update, _: [*update.items(), (LAST, update[LAST])], f"{LAST} twice"),
        (lambda update, _: update.values(), "pairs of a name and a tensor"),
        (lambda *_: None, "pairs of a name and a tensor"),
        (lambda *_: {}, "lacks the weight"),
        (_truncated, "damaged"),
        (_pickled_without_values, "holds its values"),
        (lambda _, folder: folder, "has no weights"),
        (lambda _, folder: folder / "absent", "neither a folder nor a file"),
        (_with_file("model.safetensors.index.json", '{"a": 1}'), "no valid weight_map"),
        (_with_file("adapter_model.safetensors", ""), "holds an adapter"),
    ],
)
def test_a_bad_update_changes_nothing(tiny, tmp_path, serving, spoil, message):
    llm, before = serving
    with pytest.raises(ConfigError, match=message):
        llm.update_weights(spoil(tensors_in(tiny("llama"), seed=1), tmp_path), version="bad")
    output = generate(llm)
    assert (bits(output), output.weight_version) == (before, "default")
    assert output.num_cached_tokens > 0


def test_a_generator_that_fails_changes_nothing(tiny, serving):
    def failing():
        yield from tensors_in(tiny("llama"), seed=1).items()
        raise KeyboardInterrupt

    llm, before = serving
    with pytest.raises(KeyboardInterrupt):
        llm.update_weights(failing())
    assert bits(generate(llm)) == before


def test_half_written_weights_never_serve(tiny, monkeypatch):
    def interrupted(stored, shard):
        if stored.name == LAST:
            raise KeyboardInterrupt
        return read(stored, shard)

    llm = engine(tiny("llama"))
    before = bits(generate(llm))
    read = FileTensor.__getitem__
    with monkeypatch.context() as patch:
        patch.setattr(FileTensor, "__getitem__", interrupted)
        with pytest.raises(KeyboardInterrupt):
            llm.update_weights(tiny("llama"))
    with pytest.raises(EngineError, match="no weights"):
        generate(llm)
    llm.update_weights(tiny("llama"))
    assert bits(generate(llm)) == before


@pytest.mark.parametrize(("name", "ranks"), [("llama", 1), ("t5", 1), ("gemma3", 2)])
def test_sleep(tiny, tmp_path, name, ranks):
    with engine(tiny(name), tensor_parallel_size=ranks) as llm:
        first = bits(generate(llm))
        new = trained(tiny(name), 1, tmp_path / "new")
        llm.update_weights(new, version="new")
        latest = bits(generate(llm))
        shutil.rmtree(new)

        llm.sleep(1)
        llm.wake_up(["weights"])
        assert llm.is_sleeping()
        with pytest.raises(EngineError, match="wake up its kv_cache"):
            generate(llm)
        llm.wake_up()
        output = generate(llm)
        assert (bits(output), output.weight_version, output.num_cached_tokens) == (latest, "new", 0)

        llm.sleep(2)
        llm.sleep(1)
        llm.wake_up()
        with pytest.raises(ConfigError, match="lacks the weight"):
            llm.update_weights({})
        with pytest.raises(EngineError, match="no weights"):
            generate(llm)
        llm.update_weights(tiny(name))
        assert bits(generate(llm)) == first

        llm.sleep(2)
        llm.update_weights(tensors_in(tiny(name), seed=1))  # while asleep
        assert llm.is_sleeping()
        llm.wake_up()
        assert bits(generate(llm)) == latest


def test_a_bad_level_or_tag_is_refused(serving):
    llm, before = serving
    for level in (0, 3, "1", True):
        with pytest.raises(InvalidRequestError, match="level must be 1 or 2"):
            llm.sleep(level)
    with pytest.raises(InvalidRequestError, match="tags must be weights or kv_cache"):
        llm.wake_up(["cache"])
    llm.wake_up()
    assert bits(generate(llm)) == before
