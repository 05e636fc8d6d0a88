"""lm-evaluation-harness's own `hf` backend is the oracle, sample by sample."""

import json
import subprocess
import sys

import pytest

from octavo import ConfigError
from tests.support.harness_tasks import write_tasks
from tests.support.jsonl import read_rows
from tests.support.local_server import local_server
from tests.support.names import GPT2, T5

pytestmark = pytest.mark.slow

MAX_LENGTH = 384  # the longest rolling document needs three windows
TASKS = ["choose", "answer", "rolling"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    assert write_tasks(folder, num_docs=3, shots=2) == TASKS
    return folder


def evaluate(folder, backend, model_args):
    """Each task's responses, in the order of its documents."""
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    import octavo.harness  # noqa: F401  (registers the backend)

    # Indexing the harness's own tasks would take longer than running these.
    tasks = TaskManager(include_path=folder, include_defaults=False)
    results = simple_evaluate(
        backend, model_args, TASKS, device="cpu", task_manager=tasks, bootstrap_iters=0
    )
    return {task: responses(results["samples"][task]) for task in TASKS}


def responses(samples):
    """With numbers and flags as text, which is how the command line logs them."""
    from lm_eval.utils import sanitize_list

    return [sanitize_list(sample["filtered_resps"]) for sample in samples]


def model_args(model):
    return f"pretrained={model},dtype=float32,max_length={MAX_LENGTH}"


def assert_same_samples(actual, expected):
    assert actual["answer"] == expected["answer"]
    assert len(expected["answer"]) == len(expected["choose"]) == len(expected["rolling"]) == 3
    for ours, theirs in zip(actual["choose"], expected["choose"], strict=True):
        assert [greedy for _, greedy in ours] == [greedy for _, greedy in theirs]
        assert [float(x) for x, _ in ours] == pytest.approx([float(x) for x, _ in theirs], abs=1e-3)
    for [ours], [theirs] in zip(actual["rolling"], expected["rolling"], strict=True):
        assert float(ours) == pytest.approx(float(theirs), rel=1e-5)


def with_hf(folder, model):
    # With AVX2, torch's float32 softmax loses enough of a vocabulary's tail to miss the tolerance.
    return evaluate(folder, "hf", f"{model_args(model)},softmax_dtype=float64")


@pytest.fixture(scope="module")
def expected_of_gpt2(folder):
    return with_hf(folder, GPT2)


def test_octavo_eval(folder, expected_of_gpt2, tmp_path):
    command = [sys.executable, "-m", "octavo", "eval", "--model_args", model_args(GPT2)]
    command += ["--tasks", ",".join(TASKS), "--include_path", folder]
    subprocess.run([*command, "--output_path", tmp_path, "--log_samples"], check=True)

    logs = {task: next(tmp_path.rglob(f"samples_{task}_*.jsonl")) for task in TASKS}
    actual = {task: responses(read_rows(log)) for task, log in logs.items()}
    assert_same_samples(actual, expected_of_gpt2)
    [results] = tmp_path.rglob("results_*.json")
    assert json.loads(results.read_text())["config"]["model"] == "octavo"


def test_the_backend_on_t5(folder):
    actual = evaluate(folder, "octavo", model_args(T5))
    assert_same_samples(actual, with_hf(folder, T5))


def test_the_stock_harness_against_a_server(folder, expected_of_gpt2):
    with local_server(GPT2, num_kv_blocks=256) as client:
        arguments = f"model=m,tokenizer={GPT2},base_url={client.base_url}completions"
        # This backend takes 2 off max_length for its rolling windows.
        actual = evaluate(folder, "local-completions", f"{arguments},max_length={MAX_LENGTH + 2}")
    assert_same_samples(actual, expected_of_gpt2)


def test_an_unsupported_generation_setting_is_refused(tiny):
    from octavo.harness import OctavoLM

    with pytest.raises(ConfigError, match="num_beams"):
        OctavoLM(tiny("llama"))._sampling_params({"num_beams": 4})


@pytest.mark.parametrize("add_bos_token", [None, True, False])
def test_bos_is_added_as_hf_adds_it(tiny, add_bos_token):
    from lm_eval.models.huggingface import HFLM

    from octavo.harness import OctavoLM

    options = {"tokenizer": GPT2, "device": "cpu", "add_bos_token": add_bos_token}
    ours = OctavoLM(tiny("gpt2"), **options)
    theirs = HFLM(tiny("gpt2"), **options)
    for text in ("The cat", "<|endoftext|>The cat"):
        assert ours.tok_encode(text) == theirs.tok_encode(text)
