"""Engines with random weights and the shapes of well-known models."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from octavo.engine.adapters import Adapter
from octavo.engine.config import EngineConfig
from octavo.engine.engine import Engine
from octavo.engine.request import Delta, Request
from octavo.engine.sampling_params import SamplingParams
from octavo.text.streams import coalesce


def _llama(
    hidden: int, inner: int, layers: int, heads: int, kv_heads: int, vocab: int, tied: bool
) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab,
        "tie_word_embeddings": tied,
        "max_position_embeddings": 4096,
    }


SHAPES: dict[str, dict[str, Any]] = {
    "1B": _llama(2048, 8192, 16, 32, 8, 128256, tied=True),
    "8B": _llama(4096, 14336, 32, 32, 8, 128256, tied=False),
    "gpt2-full": {"model_type": "gpt2"},
    "llama": _llama(256, 320, 2, 4, 2, 1000, tied=True),
    "tiny": _llama(32, 32, 1, 2, 1, 1000, tied=True),  # for the interpreter
    "int8 experts": _llama(64, 96, 1, 2, 1, 1000, tied=True)
    | {"model_type": "mixtral", "num_local_experts": 4},
    "qwen3.5": _llama(64, 96, 2, 2, 1, 1000, tied=True)
    | {
        "model_type": "qwen3_5_text",
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 32,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
    },
    "gpt2": {
        "model_type": "gpt2",
        "n_embd": 128,
        "n_head": 2,
        "n_layer": 2,
        "vocab_size": 1000,
        "bos_token_id": 0,
        "eos_token_id": 0,
    },
    "t5": {
        "model_type": "t5",
        "d_model": 96,
        "d_ff": 160,
        "num_heads": 2,
        "num_layers": 2,
        "vocab_size": 1000,
        "feed_forward_proj": "gated-gelu",
    },
}


def start_engine(shape: str, device: torch.device, **options: Any) -> Engine:
    if shape.startswith("int8"):
        options["quantization"] = "int8"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(SHAPES[shape]))
        return Engine(EngineConfig(folder, load_format="dummy", device=str(device), **options))


def submit(
    engine: Engine,
    prompts: list[list[int]],
    params: list[SamplingParams],
    extras: Sequence[dict[str, Any]] = (),
) -> list[Request]:
    """`extras` are further fields of each request."""
    requests = []
    for index, (prompt, own) in enumerate(zip(prompts, params, strict=True)):
        seed = index if own.seed is None else own.seed
        request = Request(str(index), prompt, own, seed, **extras[index] if extras else {})
        if engine.limits.decoder_start_token_id is not None:
            request.encoder_token_ids = prompt
            request.prompt_token_ids = [0, *prompt[:3]]
        engine.scheduler.add(request)
        requests.append(request)
    return requests


def random_adapter(engine: Engine, rank: int, every_layer: bool = True, seed: int = 0) -> Adapter:
    """On every projection, or only on the last."""
    rng = np.random.default_rng(seed)
    sites = list(engine.runner.weights.lora_sites().items())
    pairs = {}
    for name, site in sites if every_layer else sites[-1:]:
        a = rng.standard_normal((rank, site.inputs), np.float32)
        b = rng.standard_normal((site.outputs, rank), np.float32)
        pairs[name] = (a / site.inputs**0.5, 0.3 * b / rank**0.5)
    return Adapter.of(pairs, "adapter")


def drain(engine: Engine) -> list[Delta]:
    """Each submitted request's whole result."""
    deltas: dict[int, list[Delta]] = {}
    while engine.scheduler.has_work:
        for delta in engine.step():
            if delta.error:
                raise RuntimeError(delta.error)
            deltas.setdefault(int(delta.request_id), []).append(delta)
    return [coalesce(deltas[index])[0] for index in sorted(deltas)]
