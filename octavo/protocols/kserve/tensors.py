"""From a request's tensors to arrays."""

import math
from typing import Any

import numpy as np

from octavo.calls.lora import from_bfloat16
from octavo.engine.config import unknown_option_message
from octavo.engine.errors import InvalidRequestError
from octavo.protocols.kserve.contract import ALIASES, DTYPES, INPUTS, MAX_BATCH_SIZE, UNSUPPORTED
from octavo.protocols.kserve.messages import InferRequest

Tensors = dict[str, np.ndarray]

MAX_IDS = 2**21  # in a row; they become a list in one step
_VALUES_PER_COPY = 2**16
_CONTENTS = {
    "BOOL": "bool_contents",
    "INT32": "int_contents",
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
}


def asks_to_stop(request: InferRequest) -> bool:
    """Reads nothing else: the other tensors of a stop request are uninitialised."""
    for index, tensor in enumerate(request.message.inputs):
        if tensor.name == "stop":
            if tensor.shape and tensor.shape[0] > MAX_BATCH_SIZE:
                raise InvalidRequestError("stop", f"has more than {MAX_BATCH_SIZE} rows")
            return bool(_read(request, index).any())
    return False


def count_rows(request: InferRequest) -> int:
    """As the message claims, before any tensor is read."""
    shapes = (tensor.shape for tensor in request.message.inputs if tensor.name == "input_ids")
    claimed = next((shape[0] for shape in shapes if shape), 1)
    return claimed if 0 < claimed <= MAX_BATCH_SIZE else 1  # it will be refused for that


def read_inputs(request: InferRequest) -> Tensors:
    tensors: Tensors = {}
    for index, tensor in enumerate(request.message.inputs):
        if (name := ALIASES.get(tensor.name, tensor.name)) in tensors:
            raise InvalidRequestError(tensor.name, "is given twice")
        tensors[name] = _read(request, index)
    if len(request.raw_input_contents) > len(tensors):
        raise InvalidRequestError("raw_input_contents", "has more entries than there are inputs")
    return tensors


def _read(request: InferRequest, index: int) -> np.ndarray:
    tensor = request.message.inputs[index]
    name, kind, shape = tensor.name[:200], tensor.datatype, tensor.shape[:8]
    _check(name, kind, shape)
    if tensor.parameters:
        raise InvalidRequestError(
            name, "has parameters, such as shared memory, which are not supported"
        )
    raw = request.raw_input_contents
    data = next(iter(raw[index:]), b"") if raw else _typed_contents(tensor)
    if len(data) != (size := math.prod(shape) * np.dtype(DTYPES[kind]).itemsize):
        raise InvalidRequestError(name, f"has {len(data)} bytes, but {kind} {shape} takes {size}")
    array = from_bfloat16(data) if kind == "BF16" else np.frombuffer(data, DTYPES[kind])
    return array.reshape(shape)


def _typed_contents(tensor: Any) -> bytes:
    """As raw bytes. Converted a part at a time, so that other threads run."""
    kind = tensor.datatype
    values = getattr(tensor.contents, _CONTENTS[kind]) if kind in _CONTENTS else []
    starts = range(0, len(values), _VALUES_PER_COPY)
    parts = (values[start : start + _VALUES_PER_COPY] for start in starts)
    return b"".join(np.array(part, DTYPES[kind]).tobytes() for part in parts)


def _check(name: str, kind: str, shape: list[int]) -> None:
    if name in UNSUPPORTED:
        raise InvalidRequestError(name, "is not supported")
    if (spec := INPUTS.get(ALIASES.get(name, name))) is None:
        raise InvalidRequestError(name, f"is not an input: {unknown_option_message(name, INPUTS)}")
    if kind not in spec.types:
        raise InvalidRequestError(name, f"must be {' or '.join(spec.types)}, got {kind[:20]}")
    wanted = [-1, *spec.shape]
    if len(shape) != len(wanted) or any(
        not 0 <= size < 2**31 or expected not in (-1, size)
        for size, expected in zip(shape, wanted, strict=True)
    ):
        raise InvalidRequestError(name, f"must have shape {wanted}, got {shape}")
    if kind == "INT32" and math.prod(shape[1:]) > MAX_IDS:
        raise InvalidRequestError(name, f"has more than {MAX_IDS:,} values in a row")
