import json
import os
import subprocess
import sys

import pytest


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles(capability):
    pytest.importorskip("triton")
    lines = subprocess.run(
        [sys.executable, "-m", "tests.support.compile_for_gpu", str(capability)],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        stdout=subprocess.PIPE,
        check=True,
    ).stdout.splitlines()
    reports = [json.loads(line) for line in lines]

    kernels = {"_attention", "_store_kv", "_add_norm", "_rotate", "_activate", "_tile_winners"}
    kernels |= {"_shrink", "_expand", "_survey_tiles"}
    assert {report["kernel"] for report in reports} == kernels
    for report in reports:
        assert report["binary_bytes"] > 0
        assert report["shared_bytes"] <= 99 * 1024  # the least that any Ampere GPU offers
        if report["kernel"] in (
            "_attention",
            "_shrink",
            "_expand",
        ):  # float32 must not be rounded to TF32
            assert report["tensor_cores"] == (report["dtype"] != "torch.float32")
