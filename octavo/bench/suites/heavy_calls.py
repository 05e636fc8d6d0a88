"""The largest calls that a gateway must serve or refuse without holding up the others."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from http.client import HTTPConnection
from typing import Any, NamedTuple

import grpc
import msgpack
import numpy as np
from tritonclient.grpc import service_pb2

from octavo.bench.server import HOST

GRPC_SERVICE = "/inference.GRPCInferenceService"

_WORDS = "The quick brown fox jumps over the lazy dog. "


class Reply(NamedTuple):
    status: str
    num_bytes: int


# Its body is already encoded, so that only the server's work is timed.
HeavyCall = Callable[[], Reply]


def http_calls(port: int) -> Iterator[tuple[str, HeavyCall]]:
    """Each with its name. They are built one at a time, since together they are large."""

    def post(
        body: Any, route: str = "/v1/completions", kind: str = "json", timeout_s: float = 600
    ) -> HeavyCall:
        if kind == "msgpack":
            body = msgpack.packb(body)
        elif not isinstance(body, bytes):
            body = json.dumps(body).encode()
        return partial(send_http, port, route, body, kind, timeout_s)

    ids = list(range(100, 2100))
    one = {"max_tokens": 1}
    many = {"prompt": ["a"] * 2048, "ignore_eos": True}
    last_too_long = [_WORDS * 99] * 2047 + [_WORDS * 9999]
    bad_words = [f"word number {index}" for index in range(256)]
    chat = {"messages": [{"role": "user", "content": "a"}] * 20_000}
    logits = one | {"prompt_token_ids": ids, "return_prompt_logits": True}
    scores = {"max_tokens": 64, "n": 256, "logprobs": 20, "ignore_eos": True, "prompt": "a"}

    yield "60 MB of empty lists", post(b'{"metadata": [%s[]]}' % (b"[]," * 20_000_000))
    yield "60 MB of token ids", post(b'{"prompt": [%s1]}' % (b"12345," * 10_000_000))
    yield "60 MB of text", post({"prompt": _WORDS * 1_333_000})
    yield "15 MB of text", post({"prompt": _WORDS * 333_000})
    yield "1 MB of text", post({"prompt": _WORDS * 22_000})
    yield "2 million token ids", post({"prompt": [12345] * 2_000_000})
    yield "2,048 prompts, the last too long", post({"prompt": last_too_long})
    yield "20,000 messages", post(chat, "/v1/chat/completions")
    yield "echo, n=1024", post(one | {"prompt": ids, "echo": True, "n": 1024})
    yield "echo, n=32, logprobs", post(one | {"prompt": ids, "echo": True, "n": 32, "logprobs": 5})
    yield "20 prompt logprobs", post(one | {"prompt": ids * 4, "prompt_logprobs": 20})
    yield "n=256, 20 logprobs", post(scores)
    yield "n=256, 20 logprobs, streamed", post(scores | {"stream": True})
    yield "2,048 prompts, 256 bad words", post(many | one | {"bad_words": bad_words})
    yield "2,048 prompts of 500 ids", post(one | {"prompt": [ids[:500]] * 2048})
    yield "2,048 prompts, then leaving", post(many | {"max_tokens": 999}, timeout_s=10)
    yield "prompt logits, msgpack", post(logits, "/generate", "msgpack")
    yield "prompt logits, JSON", post(logits | {"prompt_token_ids": ids[:160]}, "/generate")
    yield "/tokenize, 1.5 MB", post({"prompt": _WORDS * 33_000}, "/tokenize")
    yield "/detokenize, 1.5 million", post({"tokens": ids * 750}, "/detokenize")
    perplexity = {"prompt": _WORDS * 180_000, "window": 16, "stride": 1}
    yield "perplexity of 8 MB, too many windows", post(perplexity, "/v1/perplexity")
    perplexity = {"prompt": _WORDS * 10_000, "window": 512}
    yield "perplexity of 450 kB", post(perplexity, "/v1/perplexity")


def grpc_calls(port: int) -> Iterator[tuple[str, HeavyCall]]:
    def infer(input_ids: Any, **others: Any) -> HeavyCall:
        lengths = {"input_lengths": len(input_ids[0]), "request_output_len": 1}
        tensors = {"input_ids": input_ids} | lengths | others
        return partial(_send_grpc, port, _inference_message(tensors))

    yield "gRPC, 2,048 rows x 1,024 samples", infer([[1]] * 2048, num_return_sequences=1024)
    yield "gRPC, 2,048 rows x 8 samples", infer([[1]] * 2048, num_return_sequences=8)
    yield "gRPC, 60 MB of token ids", infer(np.ones((1, 15_000_000)))
    yield "gRPC, 260 MB of token ids", infer(np.ones((2048, 32_000)))
    yield "gRPC, prompt logits", infer([range(100, 2100)], return_context_logits=True)


def send_http(port: int, route: str, body: bytes, kind: str, timeout_s: float) -> Reply:
    connection = HTTPConnection(HOST, port, timeout=timeout_s)
    try:
        connection.request("POST", route, body, {"Content-Type": f"application/{kind}"})
        response = connection.getresponse()
        num_bytes = 0
        while piece := response.read(2**20):
            num_bytes += len(piece)
        return Reply(str(response.status), num_bytes)
    except TimeoutError:
        return Reply("left", 0)
    finally:
        connection.close()


def _inference_message(tensors: dict[str, Any]) -> bytes:
    request = service_pb2.ModelInferRequest(model_name="tensorrt_llm")
    for name, value in tensors.items():
        is_flag = isinstance(value, bool)
        array = np.atleast_2d(np.asarray(value, bool if is_flag else np.int32))
        request.inputs.add(name=name, datatype="BOOL" if is_flag else "INT32", shape=array.shape)
        request.raw_input_contents.append(array.tobytes())
    return bytes(request.SerializeToString())


def _send_grpc(port: int, message: bytes) -> Reply:
    options = [("grpc.max_receive_message_length", -1)]
    with grpc.insecure_channel(f"{HOST}:{port}", options) as channel:
        stream_infer = channel.stream_stream(f"{GRPC_SERVICE}/ModelStreamInfer")
        responses = list(stream_infer(iter([message])))
    error = service_pb2.ModelStreamInferResponse.FromString(responses[-1]).error_message
    status = error.partition(":")[0] or "OK"
    return Reply(status, sum(map(len, responses)))
