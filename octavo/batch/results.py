"""The columns that a row gains, as JSON values and as Arrow types."""

from collections.abc import Container
from typing import Any

import numpy as np
import pyarrow as pa

from octavo.calls.logprobs import Logprobs
from octavo.calls.outputs import RequestOutput
from octavo.engine.errors import InvalidRequestError

Json = dict[str, Any]

_IDS, _LOGPROBS = pa.list_(pa.int32()), pa.list_(pa.float64())
_SCORES = {
    "logprobs": _LOGPROBS,
    "top_token_ids": pa.list_(_IDS),
    "top_logprobs": pa.list_(_LOGPROBS),
}
_SAMPLE = pa.struct(
    {
        "text": pa.string(),
        "token_ids": _IDS,
        "finish_reason": pa.string(),
        "cumulative_logprob": pa.float64(),
        **_SCORES,
    }
)
_SCORE = pa.struct(
    {
        "logprob": pa.float64(),
        "num_tokens": pa.int64(),
        "is_greedy": pa.bool_(),
        "perplexity": pa.float64(),
    }
)
_ERROR = pa.struct(
    dict.fromkeys(["code", "message", "param", "file", "input"], pa.string()) | {"line": pa.int64()}
)

RESULT_TYPES: dict[str, dict[str, pa.DataType]] = {
    "generate": {
        "prompt_token_ids": _IDS,
        **{f"prompt_{name}": kind for name, kind in _SCORES.items()},
        "outputs": pa.list_(_SAMPLE),
        "error": _ERROR,
    },
    "score": {"score": _SCORE, "error": _ERROR},
    "openai": {"response": pa.json_(), "error": _ERROR},
}
_NO_RESULT: dict[str, Json] = {
    "generate": {"outputs": []},
    "score": {"score": None},
    "openai": {"response": None},
}


def passed_name(name: str, kind: str, others: Container[str] = ()) -> str:
    """An input column gives way to a result. What was asked of the prompt is replaced by it."""
    clashes = name in RESULT_TYPES[kind] and name not in ("prompt_token_ids", "prompt_logprobs")
    while clashes:
        name = f"input_{name}"
        clashes = name in others
    return printable(name)


def generation_result(output: RequestOutput) -> Json:
    prompt = {f"prompt_{name}": rows for name, rows in _scores(output.prompt_logprobs).items()}
    for rows in prompt.values():
        rows[0] = None  # nothing predicts the first token
    samples = [
        {"text": sample.text, "token_ids": sample.token_ids, "finish_reason": sample.finish_reason}
        | ({} if sample.logprobs is None else {"cumulative_logprob": sample.cumulative_logprob})
        | _scores(sample.logprobs)
        for sample in output.outputs
    ]
    return {
        "prompt_token_ids": output.prompt_token_ids,
        **prompt,
        "outputs": samples,
        "error": None,
    }


def error_result(error: Exception, kind: str) -> Json:
    """The job adds where the row came from."""
    refused = isinstance(error, InvalidRequestError)
    details = {
        "code": "invalid_request_error" if refused else "server_error",
        "message": printable(str(error)),
        "param": printable(error.param) if isinstance(error, InvalidRequestError) else None,
    }
    return _NO_RESULT[kind] | {"error": details}


def printable(text: str) -> str:
    """Without lone surrogates, which no file format can hold."""
    return text.encode(errors="backslashreplace").decode()


def _scores(logprobs: Logprobs | None) -> dict[str, list[Any]]:
    if logprobs is None:
        return {}
    arrays = logprobs.arrays
    values = np.maximum(arrays.logprobs, -9999)  # JSON has no infinity
    chosen = {"logprobs": values[:, 0].tolist()}
    if not arrays.top_k:
        return chosen
    return chosen | {
        "top_token_ids": arrays.token_ids[:, 1:].tolist(),
        "top_logprobs": values[:, 1:].tolist(),
    }
