"""Random adapters made by PEFT, which is also the judge of what they do."""

from copy import deepcopy
from functools import cache
from pathlib import Path

import numpy as np
import peft
import torch

from octavo import LoRARequest, SamplingParams
from tests.support import oracle

# NVIDIA's module ids, as its converter assigns them.
_MODULE_IDS = {"attn.c_attn": 0, "attn.c_proj": 4, "mlp.c_fc": 5, "mlp.c_proj": 6} | {
    f"{kind}_proj": number for number, kind in enumerate("q k v o gate down up".split(), 1)
}


def with_lora(model, seed=0, std=0.1, **options):
    base = deepcopy(oracle.load(model, "float32"))
    transposed = base.config.model_type == "gpt2"
    defaults = {"r": 4, "target_modules": "all-linear", "fan_in_fan_out": transposed}
    if any("experts" in name for name, _ in base.named_modules()):  # they take no adapter
        defaults["target_modules"] = ["q_proj", "k_proj", "v_proj", "o_proj"]
    defaults["exclude_modules"] = r".*project_(in|out)" if "350m" in model else None
    adapted = peft.get_peft_model(base, peft.LoraConfig(**defaults | options)).eval()
    torch.manual_seed(seed)
    for name, parameter in adapted.named_parameters():
        if "lora_" in name:
            parameter.data.normal_(0, std)
    return adapted


def trained(model, vocab_size=None, **options):
    """Like `with_lora`, but whatever PEFT would train has changed, not only the two matrices."""
    base = deepcopy(oracle.load(model, "float32"))
    torch.manual_seed(0)
    if vocab_size is not None:
        base.resize_token_embeddings(vocab_size, mean_resizing=False)
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=4, **options)).eval()
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return adapted


def assert_same_logprobs(llm, peer, prompt, tolerance=1e-4, **options):
    """Over the whole vocabulary, so that no row of the head goes unchecked."""
    params = SamplingParams(seed=0, max_tokens=4, ignore_eos=True, return_logits=True)
    [output] = llm.generate(prompt, params, use_tqdm=False, **options)
    [sample] = output.outputs
    expected = _logits(peer, prompt, sample.token_ids).log_softmax(-1)
    actual = torch.tensor(sample.logits).log_softmax(-1)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


@cache
def two_adapters(folder):
    """One on every projection. One on a few, with other ranks and scales from layer to layer."""
    kind = oracle.load(folder, "float32").config.model_type
    by_kind = {"llama": ["v_proj", "up_proj"], "gpt2": ["c_attn", "c_fc"], "t5": ["k", "wo"]}
    few = by_kind.get(kind, ["v_proj", "o_proj"])
    uneven = {"rank_pattern": {few[0]: 3}, "alpha_pattern": {few[1]: 2}, "use_rslora": True}
    return with_lora(folder), with_lora(folder, 1, r=20, target_modules=few, **uneven)


@cache
def lora_requests(folder):
    for index, adapted in enumerate(two_adapters(folder)):
        adapted.save_pretrained(f"{folder}-lora{index}")
    return [LoRARequest("same name", 1, Path(f"{folder}-lora{index}")) for index in range(2)]


def with_prompt_table(model, table):
    base = deepcopy(oracle.load(model, "float32"))
    task = "SEQ_2_SEQ_LM" if base.config.is_encoder_decoder else "CAUSAL_LM"
    config = peft.PromptTuningConfig(task_type=task, num_virtual_tokens=len(table))
    adapted = peft.get_peft_model(base, config).eval()
    adapted.prompt_encoder["default"].embedding.weight.data[: len(table)] = torch.tensor(table)
    return adapted


def prompt_table(model, rows=5):
    width = oracle.load(model, "float32").config.hidden_size
    return np.random.default_rng(0).normal(0, 0.3, (rows, width)).astype(np.float32)


def logprobs(peer, prompt, new_tokens):
    """Of each of `new_tokens`. Virtual tokens are not part of `prompt`."""
    rows = _logits(peer, prompt, new_tokens).log_softmax(-1)
    return rows[range(len(new_tokens)), new_tokens].tolist()


@torch.inference_mode()
def _logits(peer, prompt, new_tokens):
    if peer.config.is_encoder_decoder:
        inputs = {"input_ids": [prompt], "decoder_input_ids": [[0, *new_tokens[:-1]]]}
    else:
        inputs = {"input_ids": [prompt + new_tokens[:-1]]}
    logits = peer(**{name: torch.tensor(ids) for name, ids in inputs.items()}).logits[0]
    return logits[-len(new_tokens) :]


def as_nvidia_tensors(adapted, dtype=np.float32):
    """`lora_weights` and `lora_config`, with the batch axis."""
    rows, config = [], []
    for name, module in adapted.named_modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            a, b = module.lora_A["default"].weight, module.lora_B["default"].weight
            rows.append(
                torch.cat([a.flatten(), (b * module.scaling["default"]).flatten()]).detach()
            )
            [number] = [number for ending, number in _MODULE_IDS.items() if name.endswith(ending)]
            config.append([number, next(int(p) for p in name.split(".") if p.isdigit()), len(a)])
    weights = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).numpy()
    return weights[None].astype(dtype), np.array([config], np.int32)
