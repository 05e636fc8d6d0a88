"""The tile is compiled for CPUs that this machine may not be. Only their assembly is checked."""

import os
import platform
import subprocess
import sys

import pytest

PROGRAM = """
import torch
from octavo.kernels.cpu import tile

tile.tile_for(torch.int32, torch.uint8)
tile.tile_for(tile.left_dtype_for(tile.PAIRS, torch.bfloat16), tile.PAIRS)
for compiled in tile._multiply._compiled.values():
    print(compiled._library.get_asm_str())
"""
AVX2 = "+avx,+avx2,+fma,+f16c"
AVX512 = f"{AVX2},+avx512f,+avx512bw,+avx512vl,+avx512dq"
DOTS = {"vdpbf16ps", "vpdpbusd", "vpmaddubsw"}


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="LLVM is set up only for this machine")
@pytest.mark.parametrize(
    ("name", "features", "expected"),
    [
        ("haswell", AVX2, {"vpmaddubsw"}),
        ("alderlake", f"{AVX2},+avxvnni", {"vpdpbusd"}),
        ("znver4", f"{AVX512},+avx512vnni,+avx512bf16", {"vpdpbusd", "vdpbf16ps"}),
    ],
    ids=["avx2", "avx-vnni", "avx512-bf16"],
)
def test_each_cpu_gets_its_own_dot_products(tmp_path, name, features, expected):
    target = {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": tmp_path}
    assembly = subprocess.check_output([sys.executable, "-c", PROGRAM], env=os.environ | target)
    assert DOTS.intersection(assembly.decode().split()) == expected
