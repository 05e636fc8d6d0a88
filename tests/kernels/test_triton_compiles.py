import json
import os
import subprocess
import sys

import pytest


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles_well(capability):
    pytest.importorskip("triton")
    lines = subprocess.run(
        [sys.executable, "-m", "tests.support.compile_for_gpu", str(capability)],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        stdout=subprocess.PIPE,
        check=True,
    ).stdout.splitlines()
    reports = [json.loads(line) for line in lines]

    kernels = {"attend", "_store_kv", "_add_norm", "_rotate", "_activate", "_tile_winners"}
    kernels |= {"_shrink", "_expand", "_survey_tiles", "merge_splits", "_cutoffs", "_norm_head"}
    kernels |= {"_merge_tiles", "matmul", "_choose", "_sort", "_combine", "attend_shared"}
    kernels |= {"_clamped_swiglu", "_convolve", "_scan"}
    assert {report["kernel"] for report in reports} == kernels
    for report in reports:
        is_chunked_scan = bool(report["constants"].get("CHUNK"))
        assert report["spilled_bytes"] <= (32 if is_chunked_scan else 0), report
        assert report["shared_bytes"] <= 99 * 1024, report  # the least that any Ampere GPU offers
        if report["kernel"] in ("attend", "attend_shared", "_shrink", "_expand", "matmul"):
            is_half = report["dtype"] != "torch.float32"
            assert report["tensor_cores"] == is_half, report  # float32 must not be rounded to TF32
        if is_chunked_scan:
            assert report["tensor_cores"], report
        if report["kernel"] in ("attend", "attend_shared"):
            assert report["wide_loads"], report
            assert report["warp_groups"] == (
                capability == 90 and report["constants"]["TILE_ROWS"] >= 64
            )
