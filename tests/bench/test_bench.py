import json
import subprocess
import sys

import pytest
import torch
import transformers

from octavo.bench import engines, floor
from octavo.bench.floor import count_unshared_tokens
from octavo.bench.setting import Setting
from octavo.bench.workloads import Job
from tests.support.tiny_models import random_prompts


@pytest.mark.parametrize(
    ("model", "new_tokens"), [("llama", [9, 2, 5]), ("llama", [0, 0, 0]), ("t5", [9, 2, 5])]
)
def test_octavo_and_its_baseline_do_the_same_work(tiny, model, new_tokens):
    jobs = list(map(Job, random_prompts(5, 30, 12), new_tokens))
    _, ours = engines.load("octavo", tiny(model), Setting())(jobs)
    _, theirs = engines.load("transformers generate", tiny(model), Setting())(jobs)
    assert [len(output) for output in ours] == [
        job.new_tokens or len(job.prompt) - 1 for job in jobs
    ]
    assert ours == [pytest.approx(output, abs=1e-4) for output in theirs]


def test_the_floor_counts_each_distinct_prefix_once():
    prompts = [[1, 2, 3], [4], [1, 2], [1, 5, 3], [1, 2, 3], [1, 2, 4, 4]]
    prefixes = {tuple(prompt[: end + 1]) for prompt in prompts for end in range(len(prompt))}
    assert count_unshared_tokens(prompts) == len(prefixes)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8])
def test_the_floor_times_a_whole_product_in_each_precision(dtype):
    square = torch.randn(64, 64, generator=torch.Generator().manual_seed(0)) / 8
    product = floor._own_product(square, dtype)()
    torch.testing.assert_close(product.float(), square @ square.T, rtol=0, atol=0.02)


@pytest.mark.slow
def test_the_command_compares_all_baselines(tmp_path):
    config = transformers.LlamaConfig(
        hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
    )
    transformers.set_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    command = [
        sys.executable,
        "-m",
        "octavo",
        "bench",
        "--workload",
        "single",
        "--model",
        tmp_path,
        "--json",
        *"--peer generate --peer batching --plot".split(),
        tmp_path / "chart.png",
    ]
    rows = json.loads(subprocess.check_output(command))
    assert [(row["contender"], row["num_agreeing"]) for row in rows] == [
        ("octavo", 1),
        ("transformers generate", 1),
        ("transformers batching", 1),
    ]
    keys = "workload contender seconds ratio floor_share num_agreeing num_jobs peak_bytes"
    assert list(rows[0]) == keys.split()
    assert rows[1]["ratio"] == pytest.approx(rows[1]["seconds"] / rows[0]["seconds"])
    assert 0 < rows[0]["floor_share"] < 1
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")
