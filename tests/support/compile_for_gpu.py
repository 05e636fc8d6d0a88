"""Compiles each launch of the conformance cases for a GPU instead of running it, and prints it.

Run as a program: whether kernels are interpreted is fixed when they are first imported.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from octavo.bench.gpu import measuring
from octavo.kernels import conformance, load_kernels
from octavo.kernels.interface import CacheShape
from octavo.kernels.recurrence import StateShape

CAPABILITY = int(sys.argv[1])
CPU = torch.device("cpu")
ESSENTIAL = conformance.ESSENTIAL_CASES
DECODING = "attention decoding"
INVARIANT = [DECODING, "linear deep", "experts packed"]
NARROW = ["packed int4 with zeros", "attention fp8 long"]
SETUPS = [  # heads, cache, dtype, cases, and the cases with batch_invariant
    (32, CacheShape(16, 8, 128), torch.bfloat16, conformance.CASES, INVARIANT),
    (9, CacheShape(16, 3, 64), torch.float16, ESSENTIAL + NARROW, ["linear 3 rows"]),
    (12, CacheShape(16, 12, 64), torch.float32, ESSENTIAL + NARROW, ["linear deep", "scan"]),
    (8, CacheShape(16, 2, 128), torch.float32, ["attention ragged", DECODING, "scan"], []),
    (8, CacheShape(16, 4, 256), torch.bfloat16, ["attention windowed", DECODING], []),
    (16, CacheShape(16, 2, 512), torch.bfloat16, ["attention shared", "attention long"], []),
]


def spilled_bytes(cubin):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.check_output(command, text=True)
    return sum(map(int, re.search(r"STACK:(\d+).*LOCAL:(\d+)", usage).groups()))


def compile_launch(kernel, *args, grid, warmup, **keywords):
    options = {
        name: keywords.pop(name)
        for name in ("num_warps", "num_stages", "maxnreg")
        if name in keywords
    }
    values = dict(zip(kernel.arg_names, args, strict=False)) | keywords
    if values.get("ENCODING") and values["out"].dtype != values["x"].dtype:
        return  # a packed product's float32 output differs only in its store
    signature, constants, hints = {}, {}, {}
    for index, parameter in enumerate(kernel.params):
        value = values[parameter.name]
        if parameter.is_constexpr or value is None:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
            continue
        signature[parameter.name] = mangle_type(value)
        aligned = (value.data_ptr() if torch.is_tensor(value) else value) % 16 == 0
        if aligned and not parameter.do_not_specialize and not isinstance(value, float):
            hints[(index,)] = [["tt.divisibility", 16]]
    source = ASTSource(kernel, signature, constants, hints)
    compiled = triton.compile(source, target=GPUTarget("cuda", CAPABILITY, 32), options=options)
    report = {
        "kernel": kernel.__name__,
        "dtype": str(values.get("queries", values.get("x", args[0])).dtype),
        "shared_bytes": compiled.metadata.shared,
        "tensor_cores": "mma" in compiled.asm["ptx"],
        "warp_groups": "wgmma" in compiled.asm["ptx"],
        "wide_loads": bool(
            re.search(r"ld\.global\S*\.v4\.b32|cp\.async\S* .*0x10", compiled.asm["ptx"])
        ),
        "spilled_bytes": spilled_bytes(compiled.asm["cubin"]),
        "constants": {name: value for name, value in constants.items() if value is not None},
    }
    print(json.dumps(report))


JITFunction.run = compile_launch
for heads, shape, dtype, cases, invariant_cases in SETUPS:
    setup = conformance.Setup(heads, shape, dtype, CPU, StateShape(16, 128, 32, 128, taps=4))
    for case in cases:
        conformance.run(case, load_kernels("triton", CPU), setup)
    for case in invariant_cases:
        conformance.run(case, load_kernels("triton", CPU, batch_invariant=True), setup)

# Deep loops and many experts take more registers. Meta tensors take no memory.
kernels = load_kernels("triton", CPU)
meta = torch.device("meta")
for rows in (1, 2048):
    measuring.matmul_launch(kernels, meta, (rows, 14336, 4096), measuring.four_bit(14336))()
    measuring.experts_launch(kernels, meta, (rows, 2048, 1536))()
