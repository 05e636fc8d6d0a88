"""Other weights for a tiny model, as a trainer would make them."""

import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file


def tensors_in(folder, dtype=torch.float32, seed=None):
    """A checkpoint's tensors as `dtype`. With a seed, all their values are different."""
    tensors = {}
    for path in sorted(Path(folder).glob("*.safetensors")):
        tensors |= load_file(path)
    if seed is not None:
        generator = torch.Generator().manual_seed(seed)
        for name, tensor in tensors.items():
            tensors[name] = tensor + 0.1 * torch.randn(tensor.shape, generator=generator)
    return {name: tensor.to(dtype) for name, tensor in tensors.items()}


def save(tensors, like, folder):
    shutil.copytree(like, folder, ignore=shutil.ignore_patterns("model*.safetensors*"))
    save_file(tensors, folder / "model.safetensors")
    return folder


def trained(model, seed, folder):
    """A checkpoint of the same model, with other weights."""
    return str(save(tensors_in(model, seed=seed), model, folder))
