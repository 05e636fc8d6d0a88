"""What all engines in a comparison are given."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Setting:
    model: str | None = None  # instead of the workload's own
    dtype: str = "float32"
    quantization: str | None = None
    openvino: Path | None = None  # its virtual environment
    llama_cpp: Path | None = None  # its source, built in `build`

    @property
    def precision(self) -> str:
        return self.quantization or self.dtype
