"""lm-evaluation-harness's own `hf` backend is the oracle, sample by sample."""

import json
import os
import subprocess
import sys

import pytest

from octavo import ConfigError
from tests.support.harness_tasks import write_tasks
from tests.support.names import GPT2, T5
from tests.support.serving import serving

pytestmark = [pytest.mark.slow, pytest.mark.ray]

MAX_LENGTH = 384  # the longest rolling document needs three windows
OFFLINE_DATA = {"HF_DATASETS_OFFLINE": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}


@pytest.fixture(scope="module")
def evaluate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    tasks = write_tasks(folder, num_docs=3)

    def run(*command):
        """Each task's responses, in the order of its documents."""
        output = tmp_path_factory.mktemp("results")
        options = ["--tasks", ",".join(tasks), "--include_path", folder, "--output_path", output]
        subprocess.run(
            [sys.executable, "-m", *command, *options, "--log_samples"],
            env=os.environ | OFFLINE_DATA | {"HF_DATASETS_CACHE": str(folder / "cache")},
            check=True,
        )
        files = {task: next(output.rglob(f"samples_{task}_*.jsonl")) for task in tasks}
        return {
            task: [json.loads(line)["filtered_resps"] for line in file.read_text().splitlines()]
            for task, file in files.items()
        }

    return run


def model_args(model):
    return "--model_args", f"pretrained={model},dtype=float32,max_length={MAX_LENGTH}"


def with_hf(evaluate, model):
    return evaluate("lm_eval", "--model", "hf", "--device", "cpu", *model_args(model))


def assert_same_samples(actual, expected):
    assert actual["answer"] == expected["answer"]
    assert len(expected["answer"]) == len(expected["choose"]) == len(expected["rolling"]) == 3
    for ours, theirs in zip(actual["choose"], expected["choose"], strict=True):
        assert [greedy for _, greedy in ours] == [greedy for _, greedy in theirs]
        assert [float(x) for x, _ in ours] == pytest.approx([float(x) for x, _ in theirs], abs=1e-3)
    for [ours], [theirs] in zip(actual["rolling"], expected["rolling"], strict=True):
        assert float(ours) == pytest.approx(float(theirs), rel=1e-5)


@pytest.fixture(scope="module")
def expected_of_gpt2(evaluate):
    return with_hf(evaluate, GPT2)


def test_octavo_eval(evaluate, expected_of_gpt2):
    assert_same_samples(evaluate("octavo", "eval", *model_args(GPT2)), expected_of_gpt2)


def test_octavo_eval_on_t5(evaluate):
    actual = evaluate("octavo", "eval", "--model", "octavo", *model_args(T5))
    assert_same_samples(actual, with_hf(evaluate, T5))


def test_the_stock_harness_against_a_server(evaluate, expected_of_gpt2):
    with serving(GPT2) as (client, _, _):
        # This backend takes 2 off max_length for its rolling windows.
        arguments = (
            f"model={GPT2},base_url={client.base_url}completions,max_length={MAX_LENGTH + 2}"
        )
        actual = evaluate("lm_eval", "--model", "local-completions", "--model_args", arguments)
    assert_same_samples(actual, expected_of_gpt2)


def test_an_unsupported_generation_setting_is_refused(tiny):
    from octavo.harness import OctavoLM

    with pytest.raises(ConfigError, match="num_beams"):
        OctavoLM(tiny("llama"))._sampling_params({"num_beams": 4})


@pytest.mark.parametrize("add_bos_token", [None, True, False])
def test_bos_is_added_as_hf_adds_it(add_bos_token):
    from lm_eval.models.huggingface import HFLM

    from octavo.harness import OctavoLM

    ours, theirs = (lm(GPT2, device="cpu", add_bos_token=add_bos_token) for lm in (OctavoLM, HFLM))
    for text in ("The cat", "<|endoftext|>The cat"):
        assert ours.tok_encode(text) == theirs.tok_encode(text)
