"""TensorRT-LLM's tensors through the real tritonclient."""

import queue
from contextlib import contextmanager

import numpy as np
import tritonclient.grpc as triton
from tritonclient.utils import np_to_triton_dtype

_DTYPES = {bool: np.bool_, int: np.int32, float: np.float32}


def tensors(input_ids, request_output_len=8, **others):
    """Arrays go as they are. Anything else gets a batch axis and its usual type."""
    lengths = {"input_lengths": len(input_ids), "request_output_len": request_output_len}
    inputs = []
    for name, value in ({"input_ids": input_ids} | lengths | others).items():
        if not isinstance(value, np.ndarray):
            dtype = (
                np.uint64
                if name.endswith(("seed", "task_id"))
                else _DTYPES.get(type(value), np.int32)
            )
            value = np.array([np.atleast_1d(value)], dtype)
        inputs.append(triton.InferInput(name, value.shape, np_to_triton_dtype(value.dtype)))
        inputs[-1].set_data_from_numpy(value)
    return inputs


def stop_tensors():
    return tensors([-12345], 0, input_lengths=0, stop=True)


def arrays(result):
    """Without the batch axis."""
    return {
        output.name: result.as_numpy(output.name)[0] for output in result.get_response().outputs
    }


def infer(client, *arguments, model="tensorrt_llm", **options):
    return arrays(client.infer(model, tensors(*arguments, **options)))


@contextmanager
def streaming(client, cancel=False):
    """Yields a queue of results and errors. Leaving waits for the last of them."""
    results = queue.Queue()
    client.start_stream(lambda result, error: results.put(error or result))
    try:
        yield results
    finally:
        client.stop_stream(cancel_requests=cancel)


def stream(client, *arguments, **options):
    with streaming(client) as results:
        client.async_stream_infer("tensorrt_llm", tensors(*arguments, **options))
    return list(map(arrays, results.queue))
