"""Runs across_hosts.py where it can reach nothing but its own hosts."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.hosts import ISOLATED, why_impossible


@pytest.mark.slow
@pytest.mark.ray
def test_across_hosts(long_llama):
    if reason := why_impossible():
        pytest.skip(f"this machine allows no network namespaces: {reason}")
    tests = Path(__file__).with_name("across_hosts.py")
    plugins = ["--disable-plugin-autoload", "-pasyncio", "-ptimeout", "-pno:cacheprovider"]
    command = [sys.executable, "-m", "pytest", "-x", "--noconftest", *plugins, tests]
    settings = {"MODEL": long_llama, "MAX_TOKENS": "400"}
    assert subprocess.run([*ISOLATED, *command], env=os.environ | settings).returncode == 0
