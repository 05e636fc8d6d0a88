"""Runs across_hosts.py where it can reach nothing but its own hosts."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.hosts import ISOLATED, why_impossible
from tests.support.tiny_models import edit_config


@pytest.mark.slow
@pytest.mark.ray
def test_across_hosts(tiny, tmp_path):
    if reason := why_impossible():
        pytest.skip(f"this machine allows no network namespaces: {reason}")
    model = shutil.copytree(tiny("llama"), tmp_path / "model")
    edit_config(model, max_position_embeddings=2048)
    tests = Path(__file__).with_name("across_hosts.py")
    command = [sys.executable, "-m", "pytest", "-x", "--noconftest", "-pno:cacheprovider", tests]
    settings = {"MODEL": os.fspath(model), "MAX_TOKENS": "1000"}
    assert subprocess.run([*ISOLATED, *command], env=os.environ | settings).returncode == 0
