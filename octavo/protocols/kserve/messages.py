"""Inference messages as bytes.

protobuf would copy every tensor several times while it holds the interpreter lock, so the fields
with raw tensors are cut out of a request, and appended to a response, here.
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
_VARINT, _WITH_LENGTH = 0, 2  # wire types
_FIXED_SIZES = {1: 8, 5: 4}
_COPY_BYTES = 2**20


class InferRequest:
    def __init__(self, data: bytes = b"") -> None:
        self.raw_input_contents: list[memoryview] = []
        others = []
        try:
            for number, field, content in _fields(memoryview(data)):
                if number == _RAW_INPUT:
                    self.raw_input_contents.append(content)
                else:
                    others.append(field)
            if sum(map(len, others)) > MAX_TYPED_BYTES:
                raise BodyError(f"only raw_input_contents may pass {MAX_TYPED_BYTES:,} bytes")
            self.message = service_pb2.ModelInferRequest.FromString(b"".join(others))
        except (DecodeError, LookupError):
            raise BodyError("the message is not a ModelInferRequest") from None


def unary_response(request: InferRequest, tensors: Mapping[str, Any]) -> bytes:
    """`tensors` lack the batch axis."""
    return _joined(_response_parts(request, tensors, {}))


def stream_response(
    request: InferRequest, tensors: Mapping[str, Any], is_last: bool, error: str = ""
) -> bytes:
    parts = _response_parts(request, tensors, {"triton_final_response": {"bool_param": is_last}})
    wrapper = service_pb2.ModelStreamInferResponse(error_message=error).SerializeToString()
    return _joined([wrapper, _field_header(_RESPONSE, sum(map(len, parts))), *parts])


def _response_parts(
    request: InferRequest, tensors: Mapping[str, Any], parameters: dict[str, Any]
) -> list[Any]:
    given = request.message
    response = service_pb2.ModelInferResponse(
        model_name=given.model_name, model_version="1", id=given.id, parameters=parameters
    )
    contents = []
    for name, values in tensors.items():
        [kind] = OUTPUTS[name].types
        array = np.ascontiguousarray(values, DTYPES[kind])
        response.outputs.add(name=name, datatype=kind, shape=(1, *array.shape))
        contents += [_field_header(_RAW_OUTPUT, array.nbytes), array.ravel().view(np.uint8).data]
    return [response.SerializeToString(), *contents]


def _joined(parts: list[Any]) -> bytes:
    """A little at a time, so that other threads run."""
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
        if wire_type == _WITH_LENGTH:
            size, start = _read_varint(data, start)
        elif wire_type == _VARINT:
            size = _read_varint(data, start)[1] - start
        else:
            size = _FIXED_SIZES[wire_type]
        if (end := start + size) > len(data):
            raise DecodeError
        yield number, data[:end], data[start:end]
        data = data[end:]
    raise BodyError(f"the message has more than {MAX_FIELDS} fields")


def _read_varint(data: memoryview, start: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = 0
    for place in range(10):
        byte = data[start + place]
        value |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return value, start + place + 1
    raise DecodeError


def _field_header(number: int, size: int) -> bytes:
    header = [8 * number + _WITH_LENGTH]  # one byte, for numbers below 16
    while size >= 0x80:
        header.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*header, size])
