import psutil
import pytest

from octavo import LLM, EngineError, SamplingParams
from octavo.engine.loading.checkpoint import FileTensor
from tests.support import oracle
from tests.support.forking import forked_children
from tests.support.workloads import assert_close, generate_all

pytestmark = pytest.mark.slow


def workers():
    children = psutil.Process().children()
    return [p for p in children if "octavo.engine.ranks.workers" in p.cmdline()]


@pytest.mark.parametrize(
    ("model", "size", "options"),
    [
        ("gpt2", 2, {}),
        ("llama", 2, {"num_kv_blocks": 8, "overlap_steps": True, "max_num_batched_tokens": 19}),
        ("llama", 4, {"kernel_backend": "reference"}),  # more ranks than KV heads
        ("flan-t5", 2, {}),
    ],
)
def test_ranks_give_one_ranks_results(tiny, model, size, options):
    expected, expected_featured = generate_all(LLM(tiny(model), device="cpu"), model)
    with (
        forked_children() as ranks,
        LLM(tiny(model), device="cpu", tensor_parallel_size=size, **options) as llm,
    ):
        assert [rank.poll() for rank in ranks] == [None] * (size - 1)
        outputs, featured = generate_all(llm, model)
    assert not any(psutil.pid_exists(rank.pid) for rank in ranks)
    assert_close(outputs + featured, expected + expected_featured)
    for output in outputs:
        oracle.assert_logprobs_match(tiny(model), output, tolerance=1e-4)


def test_a_rank_reads_and_caches_only_its_share_and_a_killed_one_is_named(tiny, monkeypatch):
    sizes = []
    read = FileTensor.__getitem__

    def counting_read(stored, shard):
        tensor = read(stored, shard)
        sizes.append(tensor.numel())
        return tensor

    monkeypatch.setattr(FileTensor, "__getitem__", counting_read)
    llm = LLM(tiny("llama-biased"), device="cpu", dtype="bfloat16", tensor_parallel_size=2)
    assert 0 < sum(sizes) < 0.52 * oracle.load(tiny("llama-biased"), "float32").num_parameters()
    assert llm._engine.runner.cache_shape.kv_heads == 2
    [output] = llm.generate("Hello", SamplingParams(seed=0, logprobs=1))
    tolerance = 1.5 * oracle.rounding_error(tiny("llama-biased"), output, "bfloat16")
    oracle.assert_logprobs_match(tiny("llama-biased"), output, tolerance)

    workers()[0].kill()
    with pytest.raises(EngineError, match="rank 1 ended with status -9"):
        llm.generate("Hi")
    with pytest.raises(EngineError, match="has failed"):
        llm.generate("Hi")
