"""Runs across_hosts.py where it can reach nothing but its own hosts."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from octavo import LLM, SamplingParams
from tests.support.hosts import ISOLATED, why_impossible
from tests.support.names import CAT


def one_ranks_tokens(model, count=16, max_tokens=200):
    """For the requests of `run_streams`."""
    prompts = [f"{index}: {CAT}" for index in range(count)]
    params = [
        SamplingParams(max_tokens=max_tokens, temperature=index % 2, seed=index, ignore_eos=True)
        for index in range(count)
    ]
    with LLM(model, device="cpu", max_model_len=2048) as llm:
        outputs = llm.generate(prompts, params, use_tqdm=False)
    return [output.outputs[0].token_ids for output in outputs]


@pytest.mark.slow
@pytest.mark.ray
def test_across_hosts(long_llama, tmp_path):
    if reason := why_impossible():
        pytest.skip(f"this machine allows no network namespaces: {reason}")
    tests = Path(__file__).with_name("across_hosts.py")
    plugins = ["--disable-plugin-autoload", "-pasyncio", "-ptimeout", "-pno:cacheprovider"]
    command = [sys.executable, "-m", "pytest", "-x", "--noconftest", *plugins, tests]
    tokens = tmp_path / "tokens.json"
    tokens.write_text(json.dumps(one_ranks_tokens(long_llama)))
    settings = {"MODEL": long_llama, "TOKENS": str(tokens)}
    assert subprocess.run([*ISOLATED, *command], env=os.environ | settings).returncode == 0
