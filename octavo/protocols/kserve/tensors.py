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

MAX_IDS = 2**21  # in a row, which becomes a list without releasing the GIL
_VALUES_PER_COPY = 2**16
_TYPED_FIELDS = {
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
    """The batch size that the message claims, or 1 if it is going to be refused for its size."""
    for tensor in request.message.inputs:
        if tensor.name == "input_ids" and tensor.shape:
            num_rows: int = tensor.shape[0]
            return num_rows if 0 < num_rows <= MAX_BATCH_SIZE else 1
    return 1


def row_of(tensor: np.ndarray, index: int) -> np.ndarray:
    """A tensor with one row serves the whole batch."""
    return tensor[0] if len(tensor) == 1 else tensor[index]


def read_inputs(request: InferRequest) -> Tensors:
    tensors: Tensors = {}
    for index, tensor in enumerate(request.message.inputs):
        name = ALIASES.get(tensor.name, tensor.name)
        if name in tensors:
            raise InvalidRequestError(tensor.name, "is given twice")
        tensors[name] = _read(request, index)
    if len(request.raw_input_contents) > len(tensors):
        raise InvalidRequestError("raw_input_contents", "has more entries than there are inputs")
    return tensors


def _read(request: InferRequest, index: int) -> np.ndarray:
    tensor = request.message.inputs[index]
    # Cut to a length that no valid tensor has, since errors repeat them.
    name = tensor.name[:200]
    shape = tensor.shape[:8]
    dtype = tensor.datatype
    _check(name, dtype, shape)
    if tensor.parameters:
        problem = "has parameters, such as shared memory, which are not supported"
        raise InvalidRequestError(name, problem)

    data = _contents(request, index)
    size = math.prod(shape) * np.dtype(DTYPES[dtype]).itemsize
    if len(data) != size:
        raise InvalidRequestError(name, f"has {len(data)} bytes, but {dtype} {shape} takes {size}")
    array = from_bfloat16(data) if dtype == "BF16" else np.frombuffer(data, DTYPES[dtype])
    return array.reshape(shape)


def _contents(request: InferRequest, index: int) -> bytes | memoryview:
    """A message has all of its tensors as raw bytes, or all in typed fields."""
    raw = request.raw_input_contents
    if not raw:
        return _typed_contents(request.message.inputs[index])
    return raw[index] if index < len(raw) else b""


def _typed_contents(tensor: Any) -> bytes:
    """As raw bytes. Converted a part at a time, so that other threads run."""
    if tensor.datatype not in _TYPED_FIELDS:
        return b""
    values = getattr(tensor.contents, _TYPED_FIELDS[tensor.datatype])
    parts = []
    for start in range(0, len(values), _VALUES_PER_COPY):
        part = np.array(values[start : start + _VALUES_PER_COPY], DTYPES[tensor.datatype])
        parts.append(part.tobytes())
    return b"".join(parts)


def _check(name: str, dtype: str, shape: list[int]) -> None:
    if name in UNSUPPORTED:
        raise InvalidRequestError(name, "is not supported")
    spec = INPUTS.get(ALIASES.get(name, name))
    if spec is None:
        raise InvalidRequestError(name, f"is not an input: {unknown_option_message(name, INPUTS)}")
    if dtype not in spec.types:
        raise InvalidRequestError(name, f"must be {' or '.join(spec.types)}, got {dtype[:20]}")
    expected_shape = [-1, *spec.shape]
    if not _shape_matches(shape, expected_shape):
        raise InvalidRequestError(name, f"must have shape {expected_shape}, got {shape}")
    if dtype == "INT32" and math.prod(shape[1:]) > MAX_IDS:
        raise InvalidRequestError(name, f"has more than {MAX_IDS:,} values in a row")


def _shape_matches(shape: list[int], expected_shape: list[int]) -> bool:
    if len(shape) != len(expected_shape):
        return False
    return all(
        0 <= size < 2**31 and expected in (-1, size)
        for size, expected in zip(shape, expected_shape, strict=True)
    )
