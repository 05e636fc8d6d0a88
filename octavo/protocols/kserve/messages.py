"""Inference messages as bytes.

protobuf would copy every tensor several times while it holds the GIL. So this module cuts the raw
tensors out of a request before protobuf parses it, and appends them to a response afterwards.
"""

import io
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2

from octavo.calls.errors import BodyError
from octavo.protocols.kserve.contract import DTYPES, OUTPUTS

MAX_FIELDS = 1024
MAX_TYPED_BYTES = 2**22  # all but raw_input_contents; protobuf parses them in one step

_RAW_INPUT = service_pb2.ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER
_RAW_OUTPUT = service_pb2.ModelInferResponse.RAW_OUTPUT_CONTENTS_FIELD_NUMBER
_RESPONSE = service_pb2.ModelStreamInferResponse.INFER_RESPONSE_FIELD_NUMBER
_COPY_BYTES = 2**20

# protobuf's wire types. A field's tag is its number times 8, plus its wire type.
_VARINT = 0
_LENGTH_DELIMITED = 2
_FIXED_SIZES = {1: 8, 5: 4}  # bytes, by wire type
_MAX_VARINT_BYTES = 10


class InferRequest:
    """A `ModelInferRequest`, with its raw tensors as views of the bytes that came in."""

    def __init__(self, data: bytes = b"") -> None:
        self.raw_input_contents: list[memoryview] = []
        other_fields = []
        try:
            for number, field, content in _fields(memoryview(data)):
                if number == _RAW_INPUT:
                    self.raw_input_contents.append(content)
                else:
                    other_fields.append(field)
            if sum(map(len, other_fields)) > MAX_TYPED_BYTES:
                raise BodyError(f"only raw_input_contents may pass {MAX_TYPED_BYTES:,} bytes")
            self.message = service_pb2.ModelInferRequest.FromString(b"".join(other_fields))
        except (DecodeError, LookupError):
            raise BodyError("the message is not a ModelInferRequest") from None


def unary_response(
    request: InferRequest, tensors: Mapping[str, Any], weight_version: str | None = None
) -> bytes:
    """`tensors` lack the batch axis."""
    return _joined(_response_parts(request, tensors, {}, weight_version))


def stream_response(
    request: InferRequest,
    tensors: Mapping[str, Any],
    is_last: bool,
    error: str = "",
    weight_version: str | None = None,
) -> bytes:
    parameters = {"triton_final_response": {"bool_param": is_last}}
    parts = _response_parts(request, tensors, parameters, weight_version)
    wrapper = service_pb2.ModelStreamInferResponse(error_message=error).SerializeToString()
    header = _field_header(_RESPONSE, sum(map(len, parts)))
    return _joined([wrapper, header, *parts])


def _response_parts(
    request: InferRequest,
    tensors: Mapping[str, Any],
    parameters: dict[str, Any],
    weight_version: str | None,
) -> list[Any]:
    """Buffers that join to a `ModelInferResponse`."""
    if weight_version is not None:
        parameters = parameters | {"weight_version": {"string_param": weight_version}}
    response = service_pb2.ModelInferResponse(
        model_name=request.message.model_name,
        model_version="1",
        id=request.message.id,
        parameters=parameters,
    )
    raw_fields: list[Any] = []
    for name, values in tensors.items():
        [dtype] = OUTPUTS[name].types
        array = np.ascontiguousarray(values, DTYPES[dtype])
        response.outputs.add(name=name, datatype=dtype, shape=(1, *array.shape))
        raw_fields.append(_field_header(_RAW_OUTPUT, array.nbytes))
        raw_fields.append(array.ravel().view(np.uint8).data)
    return [response.SerializeToString(), *raw_fields]


def _joined(parts: list[Any]) -> bytes:
    """Like `b"".join`, but a little at a time, so that other threads run."""
    whole = io.BytesIO()
    for part in parts:
        for start in range(0, len(part), _COPY_BYTES):
            whole.write(part[start : start + _COPY_BYTES])
    return whole.getvalue()


def _fields(data: memoryview) -> Iterator[tuple[int, memoryview, memoryview]]:
    """Each top-level field's number, all of its bytes, and its content."""
    for _ in range(MAX_FIELDS + 1):
        if not data:
            return
        tag, start = _read_varint(data, 0)
        number, wire_type = divmod(tag, 8)
        if wire_type == _LENGTH_DELIMITED:
            size, start = _read_varint(data, start)
            end = start + size
        elif wire_type == _VARINT:
            _, end = _read_varint(data, start)
        else:
            end = start + _FIXED_SIZES[wire_type]
        if end > len(data):
            raise DecodeError
        yield number, data[:end], data[start:end]
        data = data[end:]
    raise BodyError(f"the message has more than {MAX_FIELDS} fields")


def _read_varint(data: memoryview, start: int) -> tuple[int, int]:
    """Its value, and where it ends. Each byte has 7 bits of it, and a flag that more follow."""
    value = 0
    for index in range(_MAX_VARINT_BYTES):
        byte = data[start + index]
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, start + index + 1
    raise DecodeError


def _field_header(number: int, size: int) -> bytes:
    """The tag of a length-delimited field, and its size as a varint."""
    header = [8 * number + _LENGTH_DELIMITED]  # one byte, for numbers below 16
    while size >= 0x80:
        header.append((size & 0x7F) | 0x80)
        size >>= 7
    return bytes([*header, size])
