"""Tile sizes: the defaults, overlaid with the table that was measured on a GPU's architecture.

`scripts/gpu_check.py --tune` writes such a table. Nothing is tuned while serving.
"""

import json
import os
from dataclasses import asdict, dataclass, fields
from pathlib import Path

import torch

_VERSION = 1
_FOLDER_VARIABLE = "OCTAVO_TILES"


@dataclass(frozen=True, slots=True)
class Tile:
    """What one program of a kernel works on, and how it is compiled."""

    rows: int  # tokens; in attention, (token, head) pairs
    depth: int  # what one turn of its loop reads: keys, or a product's inputs
    num_warps: int
    num_stages: int  # turns whose loads are in flight at once
    columns: int = 0  # a product's outputs, or a scan's values
    programs: int = 0  # short spans split their keys until a launch has this many
    maxnreg: int = 0  # a thread's most registers; 0 leaves that to ptxas

    @property
    def options(self) -> dict[str, int]:
        options = {"num_warps": self.num_warps, "num_stages": self.num_stages}
        if self.maxnreg:
            options["maxnreg"] = self.maxnreg
        return options


Tiles = dict[str, Tile]

# Chosen so that no register spills on sm_80 or sm_90, but for six in "scan prefill", and never
# timed. The number is the largest head size. Without `maxnreg`, ptxas would spill a little to fit
# one more program.
DEFAULT_TILES: Tiles = {
    "decode 64": Tile(16, 64, num_warps=4, num_stages=3, programs=512),
    "decode 128": Tile(16, 64, num_warps=4, num_stages=3, programs=512),
    "decode 256": Tile(16, 32, num_warps=8, num_stages=2, programs=512),
    "decode 512": Tile(16, 16, num_warps=8, num_stages=2, programs=512),
    "prefill 64": Tile(64, 64, num_warps=4, num_stages=2, maxnreg=255),
    "prefill 128": Tile(64, 32, num_warps=4, num_stages=2, maxnreg=255),
    "prefill 256": Tile(32, 32, num_warps=8, num_stages=2),
    "prefill 512": Tile(16, 16, num_warps=8, num_stages=2),
    "long prefill 64": Tile(128, 64, num_warps=8, num_stages=2),  # two of Hopper's warp groups
    "long prefill 128": Tile(128, 64, num_warps=8, num_stages=2),
    "long prefill 256": Tile(32, 32, num_warps=8, num_stages=2),
    "long prefill 512": Tile(16, 16, num_warps=8, num_stages=2),
    "attention float32": Tile(16, 16, num_warps=8, num_stages=1, programs=512),  # no tensor cores
    "matmul": Tile(64, 64, num_warps=4, num_stages=4, columns=64),
    "packed decode": Tile(16, 128, num_warps=4, num_stages=4, columns=32),
    "packed prefill": Tile(128, 64, num_warps=8, num_stages=3, columns=128),
    "experts decode": Tile(16, 128, num_warps=4, num_stages=3, columns=64),
    "experts prefill": Tile(64, 64, num_warps=8, num_stages=3, columns=128),
    "matmul float32": Tile(32, 16, num_warps=8, num_stages=1, columns=64),
    "scan decode": Tile(0, 0, num_warps=4, num_stages=1, columns=32),
    "scan prefill": Tile(16, 0, num_warps=8, num_stages=1, columns=32, maxnreg=255),
}


def attention_tile(tiles: Tiles, role: str, head_dim: int, dtype: torch.dtype) -> Tile:
    if dtype == torch.float32:
        return tiles["attention float32"]
    size = next((size for size in (64, 128, 256) if head_dim <= size), 512)
    return tiles[f"{role} {size}"]


def matmul_tile(tiles: Tiles, name: str, dtype: torch.dtype) -> Tile:
    return tiles["matmul float32" if dtype == torch.float32 else name]


def table_path(device: torch.device) -> Path:
    architecture = "interpreter"
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        architecture = f"sm_{major}{minor}"
    folder = os.environ.get(_FOLDER_VARIABLE) or Path(__file__).with_name("tables")
    return Path(folder, f"{architecture}.json")


def load_tiles(device: torch.device) -> Tiles:
    return DEFAULT_TILES | read_table(table_path(device))


def read_table(path: Path) -> Tiles:
    """Empty if there is none. Raises `ValueError` if it is malformed."""
    if not path.exists():
        return {}
    try:
        return _parse(json.loads(path.read_bytes()))
    except ValueError as error:
        raise ValueError(f"the table of tiles {path} cannot be used: {error}") from None


def write_table(path: Path, tiles: Tiles, measured_on: str) -> None:
    table = {
        "version": _VERSION,
        "measured_on": measured_on,
        "tiles": {name: asdict(tile) for name, tile in tiles.items()},
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(".tmp")  # an engine may be starting meanwhile
    unfinished.write_text(json.dumps(table, indent=2) + "\n")
    unfinished.replace(path)


def _parse(table: object) -> Tiles:
    if not isinstance(table, dict) or not isinstance(table.get("tiles"), dict):
        raise ValueError("it needs a version and tiles")
    if table.get("version") != _VERSION:
        raise ValueError(f"its version is {table.get('version')!r}, and not {_VERSION}")
    return {name: _parse_tile(name, values) for name, values in table["tiles"].items()}


def _parse_tile(name: str, values: object) -> Tile:
    if name not in DEFAULT_TILES:
        raise ValueError(f"no tile is called {name!r}")
    wanted = [field.name for field in fields(Tile)]
    if not isinstance(values, dict) or values.keys() != set(wanted):
        raise ValueError(f"{name!r} needs exactly {', '.join(wanted)}")
    for field, value in values.items():
        if type(value) is not int or value < 0:
            raise ValueError(f"{field} of {name!r} is {value!r}, and not a count")
    for field, least in [("rows", 16), ("depth", 16), ("columns", 16), ("num_warps", 1)]:
        size = values[field]
        if getattr(DEFAULT_TILES[name], field) and (size < least or size.bit_count() != 1):
            raise ValueError(f"{field} of {name!r} is {size}, and not a power of two from {least}")
    return Tile(**values)
