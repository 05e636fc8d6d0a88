import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SCRIPT = ROOT / "scripts/gpu_check.py"


@pytest.mark.slow
def test_cpu_mode_passes_without_ray_pydantic_or_the_hub():
    program = f"""
import os, runpy, sys
os.environ["HF_HUB_OFFLINE"] = "1"
sys.modules.update(dict.fromkeys(["ray", "pydantic"]))
from tests.support.interpreter import speed_up_triton_interpreter
os.environ["TRITON_INTERPRET"] = "1"
speed_up_triton_interpreter()
sys.argv = ["gpu_check.py", "--cpu"]
runpy.run_path({str(SCRIPT)!r}, run_name="__main__")
"""
    command = [sys.executable, "-c", program]
    result = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    assert result.returncode == 0, result.stdout
    assert "FAIL" not in result.stdout
    for check in (
        "kernels bfloat16",
        "model t5",
        "graphs llama",
        "decode 1B",
        "paged decode",
        "prefill",
        "throughput",
        "idle",
    ):
        assert check in result.stdout
