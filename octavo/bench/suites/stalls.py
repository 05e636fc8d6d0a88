"""How long one heavy call holds up a gateway, and what memory it takes. For docs/performance.md.

python scripts/measure_stalls.py [PART OF A CALL'S NAME]

The model is tiny, so that the engine leaves the cores to the server. Another process asks
`ServerLive` all the time, which the gateway answers on its own loop, and `/health`, which also
crosses Serve's proxy.
"""

import json
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from http.client import HTTPConnection
from itertools import chain
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import grpc
import msgpack
import numpy as np
import psutil
from measure_serving import free_port, serving
from tritonclient.grpc import service_pb2

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 49152,
    "max_position_embeddings": 2**15,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 1,
    "num_hidden_layers": 1,
}
SERVICE = "/inference.GRPCInferenceService"
PROBE_PERIOD_S = 0.02
WORDS = "The quick brown fox jumps over the lazy dog. "

Call = Callable[[], tuple[Any, int]]  # gives the status, and the bytes of the reply


def http_calls(port: int) -> Iterator[tuple[str, Call]]:
    def post(body: Any, route: str = "/v1/completions", kind: str = "json", **options: Any) -> Call:
        if not isinstance(body, bytes):
            body = msgpack.packb(body) if kind == "msgpack" else json.dumps(body).encode()
        return partial(send_http, port, route, body, kind, **options)

    ids, one = list(range(100, 2100)), {"max_tokens": 1}
    many = {"prompt": ["a"] * 2048, "ignore_eos": True}
    bad_words = [f"word number {index}" for index in range(256)]
    chat = {"messages": [{"role": "user", "content": "a"}] * 20_000}
    logits = one | {"prompt_token_ids": ids, "return_prompt_logits": True}
    scores = {"max_tokens": 64, "n": 256, "logprobs": 20, "ignore_eos": True, "prompt": "a"}

    yield "60 MB of empty lists", post(b'{"metadata": [%s[]]}' % (b"[]," * 20_000_000))
    yield "60 MB of token ids", post(b'{"prompt": [%s1]}' % (b"12345," * 10_000_000))
    yield "60 MB of text", post({"prompt": WORDS * 1_333_000})
    yield "15 MB of text", post({"prompt": WORDS * 333_000})
    yield "1 MB of text", post({"prompt": WORDS * 22_000})
    yield "2 million token ids", post({"prompt": [12345] * 2_000_000})
    yield "2,048 prompts, the last too long", post({"prompt": [WORDS * 99] * 2047 + [WORDS * 9999]})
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
    yield "/tokenize, 1.5 MB", post({"prompt": WORDS * 33_000}, "/tokenize")
    yield "/detokenize, 1.5 million", post({"tokens": ids * 750}, "/detokenize")
    perplexity = {"prompt": WORDS * 180_000, "window": 16, "stride": 1}
    yield "perplexity of 8 MB, too many windows", post(perplexity, "/v1/perplexity")
    perplexity = {"prompt": WORDS * 10_000, "window": 512}
    yield "perplexity of 450 kB", post(perplexity, "/v1/perplexity")


def grpc_calls(port: int) -> Iterator[tuple[str, Call]]:
    def infer(input_ids: Any, **others: Any) -> Call:
        lengths = {"input_lengths": len(input_ids[0]), "request_output_len": 1}
        request = service_pb2.ModelInferRequest(model_name="tensorrt_llm")
        for name, value in ({"input_ids": input_ids} | lengths | others).items():
            array = np.atleast_2d(np.asarray(value, bool if value is True else np.int32))
            kind = "BOOL" if value is True else "INT32"
            request.inputs.add(name=name, datatype=kind, shape=array.shape)
            request.raw_input_contents.append(array.tobytes())
        return partial(send_grpc, port, request.SerializeToString())

    yield "gRPC, 2,048 rows x 1,024 samples", infer([[1]] * 2048, num_return_sequences=1024)
    yield "gRPC, 2,048 rows x 8 samples", infer([[1]] * 2048, num_return_sequences=8)
    yield "gRPC, 60 MB of token ids", infer(np.ones((1, 15_000_000)))
    yield "gRPC, 260 MB of token ids", infer(np.ones((2048, 32_000)))
    yield "gRPC, prompt logits", infer([range(100, 2100)], return_context_logits=True)


def send_http(
    port: int, route: str, body: bytes, kind: str, timeout_s: float = 600
) -> tuple[Any, int]:
    connection = HTTPConnection("127.0.0.1", port, timeout=timeout_s)
    try:
        connection.request("POST", route, body, {"Content-Type": f"application/{kind}"})
        response = connection.getresponse()
        return response.status, sum(map(len, iter(lambda: response.read(2**20), b"")))
    except TimeoutError:
        return "left", 0
    finally:
        connection.close()


def send_grpc(port: int, message: bytes) -> tuple[Any, int]:
    options = [("grpc.max_receive_message_length", -1)]
    with grpc.insecure_channel(f"127.0.0.1:{port}", options) as channel:
        responses = list(channel.stream_stream(f"{SERVICE}/ModelStreamInfer")(iter([message])))
    error = service_pb2.ModelStreamInferResponse.FromString(responses[-1]).error_message
    return error.partition(":")[0] or "OK", sum(map(len, responses))


def watch(read: Callable[[], float], orders: Connection) -> None:
    """Answers each order with the most that `read` has given since the last."""
    while True:
        most = read()
        while not orders.poll(PROBE_PERIOD_S):
            most = max(most, read())
        orders.recv()
        orders.send(most)


def watch_loop(port: int, orders: Connection) -> None:
    is_live = grpc.insecure_channel(f"127.0.0.1:{port}").unary_unary(f"{SERVICE}/ServerLive")
    watch(partial(seconds_of, partial(is_live, b"")), orders)


def watch_health(port: int, orders: Connection) -> None:
    def ask() -> None:
        connection.request("GET", "/health")
        connection.getresponse().read()

    connection = HTTPConnection("127.0.0.1", port)
    watch(partial(seconds_of, ask), orders)


def watch_memory(server_id: int, orders: Connection) -> None:
    watch(partial(memory_of, psutil.Process(server_id).children(recursive=True)), orders)


def seconds_of(action: Callable[[], Any]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def memory_of(processes: list[psutil.Process]) -> int:
    """Not that of the short-lived process that parses a large body."""
    total = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total


def start(watcher: Callable[[int, Connection], None], argument: int) -> Connection:
    ours, theirs = multiprocessing.Pipe()
    context = multiprocessing.get_context("spawn")
    context.Process(target=watcher, args=(argument, theirs), daemon=True).start()
    return ours


def ask_all(watchers: list[Connection]) -> list[float]:
    for watcher in watchers:
        watcher.send(None)
    return [watcher.recv() for watcher in watchers]


def main(folder: str, only: str) -> None:
    Path(folder, "config.json").write_text(json.dumps(MODEL))
    grpc_port = free_port()
    flags = f"--tokenizer {TOKENIZER} --load-format dummy --grpc-port {grpc_port}".split()
    with serving(folder, *flags, "--num-kv-blocks", "8192") as (url, server):
        port = int(url.rpartition(":")[2])
        watchers = [
            start(watch_loop, grpc_port),
            start(watch_health, port),
            start(watch_memory, server.pid),
        ]
        send_http(port, "/v1/completions", b'{"prompt": "a"}', "json")
        print("call | status | seconds | reply, MB | ServerLive, ms | /health, ms | memory, MB")
        for name, call in chain(http_calls(port), grpc_calls(grpc_port)):
            if only in name:
                measure(name, call, watchers)
        for watcher in multiprocessing.active_children():
            watcher.terminate()


def measure(name: str, call: Call, watchers: list[Connection]) -> None:
    ask_all(watchers)
    memory_before = ask_all(watchers)[2]
    started = time.perf_counter()
    status, num_bytes = call()
    seconds = time.perf_counter() - started
    time.sleep(2)  # cleaning up counts too
    loop_s, health_s, memory = ask_all(watchers)
    figures = num_bytes / 1e6, 1000 * loop_s, 1000 * health_s, (memory - memory_before) / 1e6
    rounded = " | ".join(f"{figure:.0f}" for figure in figures)
    print(f"{name} | {status} | {seconds:.2f} | {rounded}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder, " ".join(sys.argv[1:]))
