"""Between protobuf messages and arrays."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from tritonclient.grpc import service_pb2

from octavo.cluster.kserve.contract import ALIASES, INPUTS, OUTPUTS, UNSUPPORTED
from octavo.engine.config import unknown_option_message
from octavo.engine.errors import InvalidRequestError
from octavo.replicas.lora import from_bfloat16

Tensors = dict[str, np.ndarray]

_DTYPES = {
    "BOOL": "?",
    "INT32": "<i4",
    "UINT64": "<u8",
    "FP16": "<f2",
    "FP32": "<f4",
    "BF16": "<u2",
}
_CONTENTS = {
    "BOOL": "bool_contents",
    "INT32": "int_contents",
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
}


def asks_to_stop(request: Any) -> bool:
    """Reads nothing else: the other tensors of a stop request are uninitialised."""
    for index, tensor in enumerate(request.inputs):
        if tensor.name == "stop":
            return bool(_read(request, index).any())
    return False


def read_inputs(request: Any) -> Tensors:
    tensors: Tensors = {}
    for index, tensor in enumerate(request.inputs):
        if (name := ALIASES.get(tensor.name, tensor.name)) in tensors:
            raise InvalidRequestError(tensor.name, "is given twice")
        tensors[name] = _read(request, index)
    if len(request.raw_input_contents) > len(tensors):
        raise InvalidRequestError("raw_input_contents", "has more entries than there are inputs")
    return tensors


def response_to(request: Any, tensors: Mapping[str, Any]) -> Any:
    """`tensors` lack the batch axis."""
    response = service_pb2.ModelInferResponse(
        model_name=request.model_name, model_version="1", id=request.id
    )
    for name, values in tensors.items():
        [kind] = OUTPUTS[name].types
        array = np.asarray(values, _DTYPES[kind])
        response.outputs.add(name=name, datatype=kind, shape=(1, *array.shape))
        response.raw_output_contents.append(array.tobytes())
    return response


def _read(request: Any, index: int) -> np.ndarray:
    tensor = request.inputs[index]
    name, kind, shape = tensor.name[:200], tensor.datatype, list(tensor.shape)
    _check(name, kind, shape)
    if tensor.parameters:
        raise InvalidRequestError(
            name, "has parameters, such as shared memory, which are not supported"
        )
    if request.raw_input_contents:
        data = b"".join(request.raw_input_contents[index : index + 1])
    else:
        values = getattr(tensor.contents, _CONTENTS.get(kind, "fp32_contents"))
        data = np.array(values if kind in _CONTENTS else [], _DTYPES[kind]).tobytes()
    if len(data) != (size := math.prod(shape) * np.dtype(_DTYPES[kind]).itemsize):
        raise InvalidRequestError(name, f"has {len(data)} bytes, but {kind} {shape} takes {size}")
    array = from_bfloat16(data) if kind == "BF16" else np.frombuffer(data, _DTYPES[kind])
    return array.reshape(shape)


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
        raise InvalidRequestError(name, f"must have shape {wanted}, got {shape[:8]}")
