"""Compiles each launch of the conformance cases for a GPU instead of running it, and prints it.

Run as a program: whether kernels are interpreted is fixed when they are first imported.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from octavo.kernels import conformance, load_kernels
from octavo.kernels.interface import CacheShape

CAPABILITY = int(sys.argv[1])
SETUPS = [
    (32, CacheShape(16, 8, 128), torch.bfloat16, list(conformance.CASES)),
    (9, CacheShape(16, 3, 64), torch.float16, conformance.ESSENTIAL_CASES),
    (12, CacheShape(16, 12, 64), torch.float32, conformance.ESSENTIAL_CASES),
]


def compile_launch(kernel, *args, grid, warmup, **keywords):
    options = {name: keywords.pop(name) for name in ("num_warps", "num_stages") if name in keywords}
    values = dict(zip(kernel.arg_names, args, strict=False)) | keywords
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
        "dtype": str(args[0].dtype),
        "shared_bytes": compiled.metadata.shared,
        "tensor_cores": "mma" in compiled.asm["ptx"],
        "binary_bytes": len(compiled.asm["cubin"]),
    }
    print(json.dumps(report))


JITFunction.run = compile_launch
for heads, shape, dtype, cases in SETUPS:
    for case in cases:
        conformance.run(
            case,
            load_kernels("triton"),
            conformance.Setup(heads, shape, dtype, torch.device("cpu")),
        )
