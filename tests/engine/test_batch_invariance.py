"""With `batch_invariant`, a request's numbers are the same to the bit however it is run."""

import json

import numpy as np
import pytest
import torch

from octavo import LLM, ConfigError, SamplingParams
from octavo.engine.request import Request
from octavo.engine.runtime.sampler import Sampler
from octavo.engine.step import RowSetup
from octavo.kernels import load_kernels
from tests.support import peft_oracle
from tests.support.devices import CPU, TRITON_DEVICE
from tests.support.forking import forked_children
from tests.support.tiny_models import random_prompts

pytestmark = pytest.mark.usefixtures("several_threads")

PARAMS = SamplingParams(
    seed=1,
    top_p=0.9,
    max_tokens=2,
    ignore_eos=True,
    logprobs=2,
    prompt_logprobs=1,
    return_logits=True,
)
NEIGHBOUR = SamplingParams(temperature=0, max_tokens=2, ignore_eos=True, logprobs=5)


def bits(output):
    [sample] = output.outputs
    arrays = [sample.logits]
    for scores in (output.prompt_logprobs.arrays, sample.logprobs.arrays):
        arrays += [scores.token_ids, scores.logprobs, scores.ranks]
    return [array.tobytes() for array in arrays]


class Runs:
    """One request, run in different ways."""

    def __init__(self, llm, length, lora=None):
        [self._prompt] = random_prompts(length)
        self._llm = llm
        self._lora = lora

    def among(self, lengths):
        """In the middle of neighbours with prompts that long. The cache is empty at first."""
        self._llm.reset_prefix_cache()
        place = len(lengths) // 2
        prompts = random_prompts(*lengths, seed=1)
        params = [NEIGHBOUR] * len(lengths)
        loras = [None] * len(lengths)
        prompts.insert(place, self._prompt)
        params.insert(place, PARAMS)
        loras.insert(place, self._lora)
        return bits(self._llm.generate(prompts, params, lora_request=loras, use_tqdm=False)[place])

    def drafted(self):
        self._llm.reset_prefix_cache()
        [plain] = self._llm.generate(self._prompt, PARAMS, use_tqdm=False)
        prompt = {"prompt_token_ids": self._prompt, "draft_token_ids": plain.outputs[0].token_ids}
        return bits(*self._llm.generate(prompt, PARAMS, use_tqdm=False))

    def cached(self):
        [output] = self._llm.generate(self._prompt, PARAMS, lora_request=self._lora, use_tqdm=False)
        assert output.num_cached_tokens
        return bits(output)


def on_triton(folder, **options):
    defaults = {"batch_invariant": True, "max_num_seqs": 33, "max_model_len": 96, "block_size": 4}
    return LLM(folder, kernel_backend="triton", **defaults | {"num_kv_blocks": 200} | options)


@pytest.fixture(scope="module")
def one_layer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("one-layer")
    shape = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 1, "vocab_size": 256}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"} | shape | heads))
    return str(folder)


@pytest.mark.slow
def test_on_triton_alone_batched_chunked_and_cached(one_layer):
    options = {"load_format": "dummy", "skip_tokenizer_init": True, "dtype": "float32"}
    runs = Runs(on_triton(one_layer, **options), length=19)  # more than one tile of keys
    alone = runs.among([])
    assert runs.cached() == alone
    assert runs.drafted() == alone
    for size in (2, 3, 8, 17, 33):  # the last needs a second tile of rows
        assert runs.among([1 + index % 2 for index in range(size - 1)]) == alone
    for budget in (1, 7):  # a chunk of one token is a decoding step
        chunked = on_triton(one_layer, max_num_batched_tokens=budget, **options)
        assert Runs(chunked, length=19).among([]) == alone
    cramped = on_triton(one_layer, num_kv_blocks=6, block_size=1, max_model_len=6, **options)
    assert Runs(cramped, length=3).among([3, 1]) == Runs(cramped, length=3).among([])
    assert cramped._engine.scheduler.stats().num_preemptions

    ordinary = Runs(on_triton(one_layer, batch_invariant=False, **options), length=19)
    assert ordinary.among([]) != ordinary.among([1] * 32)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "dtype"), [("gemma2", "float32"), ("llama", "float16")])
def test_on_triton_with_a_window_or_an_adapter(tiny, model, dtype):
    has_adapter = model == "llama"
    lora = peft_oracle.lora_requests(tiny(model))[1] if has_adapter else None
    options = {"dtype": dtype, "enable_lora": has_adapter, "max_loras": 1, "max_lora_rank": 20}
    length = 10 if has_adapter else 27
    alone = Runs(on_triton(tiny(model), **options), length, lora).among([])
    runs = Runs(on_triton(tiny(model), max_num_batched_tokens=7, **options), length, lora)
    assert runs.among([2, 1]) == alone
    assert runs.cached() == alone


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("model", ["llama", "flan-t5"])
def test_on_a_cpu_in_every_size_of_batch(tiny, as_with_amx, model, dtype):
    lora = peft_oracle.lora_requests(tiny(model))[0]
    options = {"device": "cpu", "dtype": dtype, "batch_invariant": True, "block_size": 1}
    runs = Runs(LLM(tiny(model), num_kv_blocks=4096, **options), 40, lora)
    alone = runs.among([])
    for size in range(2, 34):
        assert runs.among([9] * (size - 1)) == alone


@pytest.mark.slow
def test_four_ranks_add_up_in_one_order(tiny):
    with forked_children():
        llm = LLM(tiny("llama"), device="cpu", tensor_parallel_size=4, batch_invariant=True)
    with llm:
        runs = Runs(llm, 40)
        assert runs.among([]) == runs.among([9] * 11) == runs.cached()


@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_tied_tokens_come_in_order_of_id(backend):
    device = TRITON_DEVICE if backend == "triton" else torch.device("cpu")
    logits = torch.randn(3, 500, generator=torch.Generator().manual_seed(0)).round() - 2
    logits[0, ::3] *= 0  # zeros of both signs
    expected = logits.sort(descending=True, stable=True).indices
    kernels = load_kernels(backend, device, batch_invariant=True)
    for count in (2, 40):
        assert torch.equal(kernels.top_tokens(logits.to(device), count).cpu(), expected[:, :count])


def test_an_edited_beam_does_not_reorder_a_neighbours_near_tie():
    sampler = Sampler(load_kernels("cpu", CPU), 2, 3, history=torch.zeros(2, 2, dtype=torch.int32))
    for row, params in enumerate([SamplingParams(), SamplingParams(presence_penalty=1)]):
        request = Request("", [0], params, seed=0)
        sampler.set_row(RowSetup(row, request, 0, [0], frozenset(), [], num_candidates=2))

    def candidates_of_the_first(num_rows):
        logits = torch.tensor([[0, 1e-8, 20]] * num_rows)  # two of them round to one logprob
        sampled = sampler.sample(logits, np.arange(num_rows), np.ones(num_rows, np.int32), [])
        return [field[0].tolist() for field in sampled.candidates]

    assert candidates_of_the_first(2) == candidates_of_the_first(1)
    assert candidates_of_the_first(2)[0] == [2, 1]


def test_the_reference_kernels_are_refused(tiny):
    with pytest.raises(ConfigError, match="batch_invariant is not supported with kernel_backend"):
        LLM(tiny("llama"), batch_invariant=True, kernel_backend="reference")
