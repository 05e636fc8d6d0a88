"""`quantization="int8"` on a CPU with dot products, which rounds the inputs too."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from octavo import LLM, SamplingParams
from octavo.engine.loading.formats.rounding import quantize
from octavo.kernels import load_kernels
from octavo.kernels.cpu import dots
from octavo.kernels.interface import LinearSpec
from octavo.kernels.packing import Packing
from tests.support.devices import CPU
from tests.support.forking import forked_children
from tests.support.tiny_models import random_prompts
from tests.support.workloads import generate_all, samples

pytestmark = [
    pytest.mark.skipif(not dots.HAS_INT8_DOT, reason="this CPU keeps inputs as they are"),
    pytest.mark.usefixtures("several_threads"),
]


def int8_linear(weight, dtype=torch.float32):
    """And the weight that it holds."""
    packing = Packing("int8", may_round_inputs=True)
    spec = LinearSpec(*weight.shape, False, dtype, dtype, CPU, packing)
    linear = load_kernels("cpu", CPU).allocate_linear(spec)
    packed = quantize(weight, "int8", slice(None), CPU)
    linear.weight.write(slice(0, len(weight)), packed)
    return linear, packed.dequantize()


def rounded(x):
    """As docs/quantization.md has it."""
    groups = F.pad(x.double(), (0, -x.shape[1] % 32)).unflatten(1, (-1, 32))
    pairs = groups[..., 0::2] + groups[..., 1::2]
    scales = torch.cat([groups, pairs], dim=2).abs().amax(dim=2, keepdim=True) / 127
    return ((groups / scales).nan_to_num().round() * scales).flatten(1)[:, : x.shape[1]].float()


@pytest.mark.parametrize(("rows", "depth"), [(1, 64), (5, 45), (140, 64), (7, 1100)])
def test_the_product_is_that_of_the_rounded_rows(rows, depth):
    torch.manual_seed(0)
    linear, weight = int8_linear(torch.randn(70, depth) * depth**-0.5)
    x = torch.randn(rows, depth + 1)[:, 1:]
    x[:, :32] = 0
    x[:, 40] *= 100
    torch.testing.assert_close(linear(x), rounded(x) @ weight.T, rtol=1e-4, atol=1e-4)
    assert torch.equal(linear(x), torch.cat([linear(row) for row in x.split(1)]))
    torch.testing.assert_close(linear.rows(torch.tensor([69, 3])), weight[[69, 3]])


@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_codes_do_not_saturate(sign):
    linear, weight = int8_linear(torch.ones(16, 32))
    x = torch.full((1, 32), float(sign))
    torch.testing.assert_close(linear(x), x @ weight.T, rtol=0.01, atol=0)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_spoils_its_own_row(bad):
    linear, _ = int8_linear(torch.ones(16, 64), torch.bfloat16)
    x = torch.ones(2, 64, dtype=torch.bfloat16)
    x[0, 37] = bad
    assert linear(x).isfinite().sum(dim=1).tolist() == [0, 16]


@pytest.mark.parametrize("model", ["qwen2-moe-wide", "t5"])
def test_with_every_feature_neighbours_and_chunks_change_no_bit(tiny, model):
    runs = []
    for tokens in (5, 512):
        llm = LLM(tiny(model), device="cpu", quantization="int8", max_num_batched_tokens=tokens)
        plain, featured = generate_all(llm, model)
        runs.append(samples(plain + featured))
    for few, many in zip(*runs, strict=True):
        assert few.token_ids == many.token_ids
        np.testing.assert_array_equal(few.logprobs.arrays.logprobs, many.logprobs.arrays.logprobs)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_rounded_inputs_cost_about_what_rounded_weights_do(tiny, ranks):
    def logits(**options):
        with forked_children(), LLM(tiny("llama"), device="cpu", **options) as llm:
            params = SamplingParams(max_tokens=1, return_prompt_logits=True)
            return llm.generate(random_prompts(50), params)[0].prompt_logits

    exact = logits()
    weights_only = logits(quantization="int8", kernel_backend="reference")
    both = logits(quantization="int8", tensor_parallel_size=ranks)
    assert 1.1 < np.linalg.norm(both - exact) / np.linalg.norm(weights_only - exact) < 2.5
