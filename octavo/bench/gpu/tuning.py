"""Times candidates for one tile, and puts the best in this architecture's table."""

from collections.abc import Callable
from dataclasses import replace
from statistics import geometric_mean

import torch
import triton

from octavo.bench.gpu import measuring
from octavo.kernels import conformance
from octavo.kernels.interface import CacheShape
from octavo.kernels.triton.backend import InvariantTritonKernels, TritonKernels
from octavo.kernels.triton.tiles import DEFAULT_TILES, Tile, read_table, table_path, write_table

TUNED = [name for name in DEFAULT_TILES if "float32" not in name]

_WORTHWHILE = 0.98  # of the default's time; a smaller gain is noise

Axis = list[dict[str, int]]


def _axis(fields: str, *choices: int | tuple[int, ...]) -> Axis:
    values = [choice if isinstance(choice, tuple) else (choice,) for choice in choices]
    return [dict(zip(fields.split(), value, strict=True)) for value in values]


_DEPTHS = _axis("depth", 32, 64, 128)
_STAGES = _axis("num_stages", 2, 3, 4)
_PREFILL_AXES = [
    _axis("rows num_warps", (32, 4), (64, 4), (64, 8), (128, 4), (128, 8)),
    _DEPTHS,
    _STAGES,
    _axis("maxnreg", 0, 255),
]
_FEW_ROWS_AXES = [
    _axis("columns num_warps", (16, 2), (32, 4), (64, 4), (128, 8)),
    _axis("depth", 64, 128, 256),
    _STAGES,
]
_MANY_ROWS_AXES = [
    _axis("rows columns num_warps", (64, 64, 4), (64, 128, 8), (128, 128, 8), (128, 256, 8)),
    _DEPTHS,
    _STAGES,
]
_AXES = {
    "decode": [
        _DEPTHS,
        _axis("num_warps", 2, 4, 8),
        _STAGES,
        _axis("programs", 256, 512, 1024, 2048),
    ],
    "prefill": _PREFILL_AXES,
    "long prefill": _PREFILL_AXES,
    "matmul": [
        _axis("rows columns num_warps", (16, 64, 4), (64, 32, 4), (64, 128, 4), (128, 128, 8)),
        _DEPTHS,
        _STAGES,
    ],
    "packed decode": _FEW_ROWS_AXES,
    "packed prefill": _MANY_ROWS_AXES,
    "experts decode": _FEW_ROWS_AXES,
    "experts prefill": _MANY_ROWS_AXES,
    "scan decode": [_axis("columns", 16, 32, 64, 128), _axis("num_warps", 1, 2, 4, 8)],
    "scan prefill": [
        _axis("rows", 16, 32, 64),
        _axis("columns", 16, 32, 64),
        _axis("num_warps", 4, 8),
    ],
}
# Spans, queries and keys; a product's rows, inputs and outputs; or a scan's spans, tokens, heads.
_SIZES = {
    "decode": [(1, 1, 8192), (8, 1, 2048), (64, 1, 2048), (8, 4, 2048)],
    "prefill": [(4, 32, 2048), (16, 128, 128)],
    "long prefill": [(4, 2048, 2048), (1, 512, 8192)],
    "matmul": [(1, 4096, 4096), (64, 4096, 14336), (2048, 4096, 4096)],
    "packed decode": [(1, 4096, 4096), (16, 4096, 28672), (32, 14336, 4096)],
    "packed prefill": [(256, 4096, 28672), (2048, 4096, 4096)],
    "experts decode": [(1, 2048, 1536), (64, 2048, 1536), (64, 768, 2048)],
    "experts prefill": [(2048, 2048, 1536), (8192, 768, 2048)],
    "scan decode": [(1, 1, 32), (64, 1, 32), (8, 4, 32)],
    "scan prefill": [(1, 4096, 32), (16, 256, 32)],
}
_TINY_SIZES = {
    "decode": (1, 1, 16),
    "prefill": (1, 9, 16),
    "long prefill": (1, 129, 144),
    "scan decode": (1, 1, 2),
    "scan prefill": (1, 9, 2),
}
_TINY_PRODUCT = (1, 64, 64)
# The conformance cases that a tile must pass, by the first word of its name.
_CASES = {
    "matmul": ("linear", "packed"),
    "packed": ("packed",),
    "experts": ("experts",),
    "scan": ("scan",),
}


def tune(device: torch.device, name: str) -> str:
    default = DEFAULT_TILES[name]
    times = search(default, _AXES[role_of(name)], lambda tile: _time(device, name, tile))
    faster = [tile for tile in times if times[tile] < _WORTHWHILE * times[default]]
    faster.sort(key=times.__getitem__)
    best = next((tile for tile in faster if _is_correct(device, name, tile)), default)

    path = table_path(device)
    machine = torch.cuda.get_device_name(device) if device.type == "cuda" else "the interpreter"
    write_table(path, read_table(path) | {name: best}, f"{machine}, Triton {triton.__version__}")
    speedup = times[default] / times[best]
    return f"of {len(times)} candidates, {best} is {speedup:.2f}x the default; written to {path}"


def role_of(name: str) -> str:
    return name.rstrip(" 0123456789")


def search(start: Tile, axes: list[Axis], time: Callable[[Tile], float]) -> dict[Tile, float]:
    """Along one axis at a time, from the best tile so far. Each candidate costs a compilation."""
    times = {start: time(start)}
    for axis in axes:
        best = min(times, key=times.__getitem__)
        for tile in (replace(best, **values) for values in axis):
            if tile in times:
                continue
            try:
                times[tile] = time(tile)
            except triton.TritonError:  # it needs more shared memory than this GPU has, say
                times[tile] = torch.inf
    return times


def _kernels(name: str, tile: Tile) -> TritonKernels:
    kind = InvariantTritonKernels if name == "matmul" else TritonKernels
    return kind(DEFAULT_TILES | {name: tile})


def _head_dim(name: str) -> int:
    last_word = name.split()[-1]
    return int(last_word) if last_word.isdigit() else 64


def _time(device: torch.device, name: str, tile: Tile) -> float:
    role = role_of(name)
    kernels = _kernels(name, tile)
    sizes = _SIZES[role] if device.type == "cuda" else [_TINY_SIZES.get(role, _TINY_PRODUCT)]
    launches = (_launch(kernels, device, name, size) for size in sizes)
    return geometric_mean([measuring.kernel_time(device, launch) for launch in launches])


def _launch(
    kernels: TritonKernels, device: torch.device, name: str, size: tuple[int, int, int]
) -> measuring.Launch:
    match name.split()[0]:
        case "matmul":
            return measuring.matmul_launch(kernels, device, size)
        case "packed":
            return measuring.matmul_launch(kernels, device, size, measuring.four_bit(size[1]))
        case "scan":
            return measuring.scan_launch(kernels, device, size)
        case "experts":
            return measuring.experts_launch(kernels, device, size)
    return measuring.attention_launch(kernels, device, _head_dim(name), size)


def _is_correct(device: torch.device, name: str, tile: Tile) -> bool:
    """With a bias or a window too, which may not fit where the timed variant does."""
    shape = CacheShape(block_size=16, kv_heads=2, head_dim=_head_dim(name))
    setup = conformance.Setup(8, shape, measuring.half_precision(device), device)
    families = _CASES.get(name.split()[0], ("attention",))
    try:
        for case in conformance.CASES:
            if case.startswith(families):
                conformance.check(case, _kernels(name, tile), setup)
    except (AssertionError, triton.TritonError):
        return False
    return True
