import pytest
import torch

from octavo.engine.loading.formats.rounding import quantize
from octavo.kernels import load_kernels
from octavo.kernels.conformance import CASES, Setup, check
from octavo.kernels.interface import CacheShape, LinearSpec
from octavo.kernels.packing import FP8, Packing, to_fp8
from octavo.kernels.reference.backend import ReferenceKernels
from tests.support.devices import CPU, TRITON_DEVICE

pytestmark = pytest.mark.usefixtures("several_threads")

GROUPED = (6, CacheShape(block_size=16, kv_heads=2, head_dim=64))
ODD = (2, CacheShape(block_size=5, kv_heads=2, head_dim=24))
ONE_KV_HEAD = (32, CacheShape(block_size=32, kv_heads=1, head_dim=8))
INVARIANT_KINDS = ("attention", "linear", "top", "packed deep and odd", "experts packed")


def is_packed_prefill(case):
    """In float32, it has the tile of the case with few rows."""
    return "packed" in case and case.endswith("prefill")


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("geometry", [GROUPED, ODD, ONE_KV_HEAD], ids=["grouped", "odd", "one"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_cpu_matches_reference(case, geometry, dtype):
    check(case, load_kernels("cpu", CPU), Setup(*geometry, dtype, CPU))


# The interpreter's bfloat16 arithmetic is wrong, so that type is only compiled here.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "geometry", "dtype"),
    [
        *((case, GROUPED, torch.float16) for case in CASES),
        *((case, ODD, torch.float32) for case in CASES if not is_packed_prefill(case)),
    ],
)
def test_triton_matches_reference(case, geometry, dtype):
    pytest.importorskip("triton")
    check(case, load_kernels("triton", TRITON_DEVICE), Setup(*geometry, dtype, TRITON_DEVICE))


@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case in CASES if case.startswith(INVARIANT_KINDS)])
def test_batch_invariant_triton_matches_reference(case):
    pytest.importorskip("triton")
    kernels = load_kernels("triton", TRITON_DEVICE, batch_invariant=True)
    check(case, kernels, Setup(*GROUPED, torch.float16, TRITON_DEVICE))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("case", ["gumbel argmax", "survey"])
def test_a_sampler_that_is_slightly_off_is_noticed_in_16_bits(case, dtype):
    class SlightlyOff(ReferenceKernels):
        def gumbel_argmax(self, *arguments):
            return super().gumbel_argmax(*arguments) + 1

        def survey(self, *arguments):
            survey = super().survey(*arguments)
            return survey._replace(log_sums=survey.log_sums + 2e-3)

    with pytest.raises(AssertionError, match=case):
        check(case, SlightlyOff(), Setup(*ODD, dtype, CPU))


def test_a_wrong_kernel_is_noticed():
    class Unrotated(ReferenceKernels):
        def rotate(self, x, positions, cos_sin):
            pass

    with pytest.raises(AssertionError, match="rotary"):
        check("rotary", Unrotated(), Setup(*ODD, torch.float32, CPU))


def test_a_deep_packed_product_gives_a_row_the_same_bits_alone():
    """Alone it is decoded in registers, and among others in several pieces."""
    linear = load_kernels("cpu", CPU).allocate_linear(
        LinearSpec(70, 1152, False, torch.float32, torch.float32, CPU, Packing("int8"))
    )
    torch.manual_seed(0)
    linear.weight.write(slice(0, 70), quantize(torch.randn(70, 1152), "int8", slice(None), CPU))
    x = torch.randn(9, 1152)
    assert torch.equal(linear(x), torch.cat([linear(row) for row in x.split(1)]))


@pytest.mark.parametrize("keeps_copy", [True, False])
def test_the_product_through_onednn(as_with_amx, monkeypatch, keeps_copy):
    monkeypatch.setattr("octavo.kernels.cpu.onednn.FEWEST_ROWS", 2)
    if not keeps_copy:
        monkeypatch.setattr("octavo.kernels.cpu.onednn.free_host_memory", lambda: 1000)
    with torch.profiler.profile() as profile:
        check("linear deep", load_kernels("cpu", CPU), Setup(*ODD, torch.bfloat16, CPU))
    called = {event.name for event in profile.events()}
    assert ("mkldnn::_linear_pointwise" in called) == (keeps_copy and as_with_amx)


def test_every_float16_is_stored_in_fp8_as_torch_rounds_it():
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16).view(1, 1, -1)
    kernels = load_kernels("cpu", CPU)
    cache = kernels.allocate_cache(1, CacheShape(1, 1, 2**16), FP8, CPU)
    kernels.store_kv(values, torch.zeros_like(values), cache, torch.zeros(1, dtype=torch.int32))
    stored = cache.keys[0, 0, :, 0, 0].float()
    expected = to_fp8(values).flatten().float()
    torch.testing.assert_close(stored, expected, rtol=0, atol=0, equal_nan=True)
