import runpy
import sys
from pathlib import Path

import pytest

from octavo.kernels.cpu.backend import CpuKernels
from tests.support.names import HOUSE, T5

SCRIPT = str(Path(__file__).parents[2] / "scripts/parity.py")


@pytest.fixture
def parity(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", [SCRIPT, *arguments, "--device", "cpu"])
        monkeypatch.setenv("COLUMNS", "200")
        return runpy.run_path(SCRIPT)["main"](), capsys.readouterr().out

    return run


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_wrong_kernel_is_a_mismatch(parity, tiny, monkeypatch, dtype):
    arguments = tiny("llama"), "--dtype", dtype, "-n", "2"
    assert parity(*arguments)[0] == 0
    monkeypatch.setattr(CpuKernels, "rotate", lambda *_: None)
    status, output = parity(*arguments)
    assert (status, output.count("MISMATCH")) == (1, 2)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_t5_small(parity, dtype):
    status, output = parity(
        T5, "--dtype", dtype, "--prompt", HOUSE, "summarize: It rained all day."
    )
    assert (status, output.count("Das Haus ist wunderbar.")) == (0, 2)
