"""A second `load` of other weights equals a fresh start on them, bit for bit."""

import gc
import shutil
from functools import partial
from types import FunctionType, ModuleType

import pytest
import torch

from octavo import ConfigError
from octavo.engine.config import EngineConfig
from octavo.engine.loading.checkpoint import FileTensor, open_checkpoint
from octavo.engine.loading.loader import ModelFactory, open_weights
from octavo.engine.loading.table import load
from octavo.engine.models.description import describe
from octavo.engine.models.registry import model_class
from octavo.kernels import load_kernels
from octavo.kernels.collectives import Group
from octavo.kernels.interface import LinearSpec
from tests.support.checkpoints import save, tensors_in
from tests.support.tiny_models import FAMILIES, TINY_MODELS

MODELS = [*TINY_MODELS, *FAMILIES, "opt-350m"]
CPU = torch.device("cpu")
LAST = "model.layers.1.mlp.down_proj.weight"  # so that a write made too early would show


def start(folder, backend="cpu", dtype=torch.float32, rank=0, size=1, dummy=False):
    description = describe(EngineConfig(str(folder), tensor_parallel_size=size))
    family = model_class(description.architecture)
    build = partial(family, description.config, max_length=None)
    is_tied = description.config.tie_word_embeddings
    naming = family.naming.with_tied_head() if is_tied else family.naming
    tensors = None if dummy else open_weights(description.source(str(folder)), naming)
    with torch.inference_mode():  # as an engine does
        kernels = load_kernels(backend, CPU)
        return ModelFactory(build, naming, kernels, dtype, CPU, Group(rank, size)).loaded(tensors)


def held_tensors(model):
    """Every tensor that the model refers to, so also any copy that the table does not know of."""
    found = []
    seen = {}
    pending = [model]
    while pending:
        item = pending.pop()
        if id(item) in seen or isinstance(item, type | ModuleType):
            continue
        seen[id(item)] = item
        if isinstance(item, torch.Tensor):
            found.append(item)
        elif isinstance(item, FunctionType):
            pending += item.__closure__ or ()
        else:
            pending += gc.get_referents(item)
    return found


def bits(model):
    return [tensor.flatten().view(torch.uint8).numpy().tobytes() for tensor in held_tensors(model)]


def addresses(model):
    return [tensor.data_ptr() for tensor in held_tensors(model)]


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("stored", "dtype"),
    [
        (torch.float32, torch.float32),
        (torch.bfloat16, torch.float32),
        (torch.float16, torch.float32),
        (torch.float32, torch.float16),
        (torch.bfloat16, torch.bfloat16),
    ],
    ids=str,
)
def test_every_tensor_is_as_after_a_fresh_start_and_has_not_moved(
    tiny, tmp_path, name, backend, stored, dtype
):
    old = save(tensors_in(tiny(name), stored), tiny(name), tmp_path / "old")
    new = save(tensors_in(tiny(name), stored, seed=1), tiny(name), tmp_path / "new")
    for rank, size in [(0, 1), (1, 2)]:
        model, table = start(old, backend, dtype, rank, size)
        fresh, _ = start(new, backend, dtype, rank, size)
        before = addresses(model)
        assert bits(model) != bits(fresh)

        load(table, open_checkpoint([new / "model.safetensors"]))
        assert bits(model) == bits(fresh)
        assert addresses(model) == before


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda update: update.pop(LAST), f"lacks the weight {LAST}"),
        (lambda update: update.update(extra=torch.ones(1)), "unexpected weights: extra$"),
        (  # the head is tied, so it has no storage of its own
            lambda update: update.update({"lm_head.weight": -update["model.embed_tokens.weight"]}),
            "unexpected weights: lm_head.weight",
        ),
        (lambda update: update.update({LAST: update[LAST].T}), rf"{LAST} has shape \(72, 48\)"),
        (lambda update: update.update({LAST: update[LAST].char()}), f"{LAST} is torch.int8"),
        (lambda update: update.update({LAST: update[LAST].float()}), "would be rounded"),
        (lambda update: update.update({LAST: update[LAST].half()}), "would be rounded"),
    ],
)
def test_a_refused_update_changes_nothing(tiny, tmp_path, spoil, message):
    folder = save(tensors_in(tiny("llama"), torch.bfloat16), tiny("llama"), tmp_path / "old")
    model, table = start(folder)
    before = bits(model)
    update = tensors_in(tiny("llama"), torch.bfloat16, seed=1)
    spoil(update)
    with pytest.raises(ConfigError, match=message):
        load(table, update)
    assert bits(model) == before


def test_a_trainers_tensors_are_copied(tiny):
    model, table = start(tiny("llama"), "reference")
    update = tensors_in(tiny("llama"), torch.float32, seed=1)
    load(table, {name: torch.nn.Parameter(tensor) for name, tensor in update.items()})
    loaded = bits(model)
    for tensor in update.values():
        tensor.zero_()
    assert bits(model) == loaded


@pytest.mark.parametrize(("other", "itemsize"), [(torch.bfloat16, 2), (torch.float16, 4)], ids=str)
def test_a_fused_product_stays_narrow_only_if_its_parts_have_one_type(
    tiny, tmp_path, other, itemsize
):
    tensors = tensors_in(tiny("llama"), torch.bfloat16)
    name = "model.layers.0.self_attn.k_proj.weight"
    tensors[name] = torch.randn(tensors[name].shape).to(other)
    model, _ = start(save(tensors, tiny("llama"), tmp_path / "model"))
    qkv = model.decoder.blocks[0].attention.qkv.linear
    assert qkv.weight.tensor.itemsize == itemsize
    assert torch.equal(qkv.rows(torch.arange(64, 96)), tensors[name].float())


def test_a_rank_reads_only_its_shards(tiny, monkeypatch):
    sizes = []
    read = FileTensor.__getitem__

    def counting_read(stored, shard):
        values = read(stored, shard)
        sizes.append(values.numel())
        return values

    monkeypatch.setattr(FileTensor, "__getitem__", counting_read)
    start(tiny("llama-biased"), rank=1, size=2)
    whole = tensors_in(tiny("llama-biased"), torch.float32)
    assert 0.48 < sum(sizes) / sum(tensor.numel() for tensor in whole.values()) < 0.52


def test_a_model_does_not_keep_its_checkpoint_alive(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    torch.save(tensors_in(folder, torch.float32), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert len(held_tensors(start(folder))) == len(held_tensors(start(folder, dummy=True)))


@pytest.mark.parametrize("inputs", [6, 7])  # bfloat16 is stored in pairs only if they divide
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16], ids=str)
def test_a_write_to_packed_rows_changes_only_those(inputs, stored):
    spec = LinearSpec(53, inputs, False, torch.float32, stored, CPU)
    linear = load_kernels("cpu", CPU).allocate_linear(spec)
    expected = torch.empty(53, inputs)
    for start_row, stop_row in [(0, 53), (3, 9), (16, 32), (15, 17), (5, 50), (48, 53), (0, 33)]:
        values = torch.randn(inputs, stop_row - start_row).to(stored).T
        linear.weight.write(slice(start_row, stop_row), values)
        expected[start_row:stop_row] = values
        assert torch.equal(linear.rows(torch.arange(53)), expected)
