import codecs
import json
from dataclasses import asdict, replace

import pytest
import torch

from octavo import LLM, ConfigError
from octavo.kernels import load_kernels
from octavo.kernels.triton.tiles import DEFAULT_TILES, load_tiles, write_table
from tests.support.simulated_engine import needs_interpreter

TUNED = replace(DEFAULT_TILES["decode 64"], depth=128)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OCTAVO_TILES", str(tmp_path))
    return tmp_path


def test_a_gpu_gets_the_table_of_its_own_architecture(folder, monkeypatch):
    pytest.importorskip("triton")
    write_table(folder / "sm_90.json", {"decode 64": TUNED}, "an H100")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda gpu: (8 + gpu.index, 0))
    assert load_kernels("triton", torch.device("cuda:0")).tiles == DEFAULT_TILES
    assert load_kernels("triton", torch.device("cuda:1")).tiles["decode 64"] == TUNED


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_table_that_an_editor_saved(folder, encoding):
    path = folder / "interpreter.json"
    write_table(path, {"decode 64": TUNED}, "a test")
    path.write_bytes(codecs.encode(path.read_text().replace("\n", "\r\n"), encoding))
    assert load_tiles(torch.device("cpu"))["decode 64"] == TUNED


@needs_interpreter
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 2}, "its version is 2"),
        ({"tiles": None}, "needs a version and tiles"),
        ({"tiles": {"decode 65": {}}}, "no tile is called 'decode 65'"),
        ({"tiles": {"decode 64": {"rows": 16}}}, "needs exactly rows, depth"),
        ({"tiles": {"decode 64": asdict(TUNED) | {"depth": 48}}}, "48, and not a power of two"),
        ({"tiles": {"decode 64": asdict(TUNED) | {"num_warps": "4"}}}, "'4', and not a count"),
    ],
)
def test_a_malformed_table_is_refused_by_name(tiny, folder, changes, message):
    (folder / "interpreter.json").write_text(json.dumps({"version": 1, "tiles": {}} | changes))
    with pytest.raises(ConfigError, match=f"interpreter.json cannot be used: .*{message}"):
        LLM(tiny("llama"), kernel_backend="triton")
