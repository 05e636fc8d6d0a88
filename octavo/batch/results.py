"""The columns that a row gains, as JSON values and as Arrow types."""

from collections.abc import Container
from typing import Any

import numpy as np
import pyarrow as pa

from octavo.calls.logprobs import Logprobs, score_columns
from octavo.calls.outputs import CompletionOutput, RequestOutput
from octavo.engine.errors import InvalidRequestError

Json = dict[str, Any]

_IDS = pa.list_(pa.int32())
_LOGPROBS = pa.list_(pa.float64())
_VECTOR = pa.list_(pa.float32())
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
    {
        "code": pa.string(),
        "message": pa.string(),
        "param": pa.string(),
        "file": pa.string(),
        "input": pa.string(),
        "line": pa.int64(),
    }
)

RESULT_TYPES: dict[str, dict[str, pa.DataType]] = {
    "generate": {
        "prompt_token_ids": _IDS,
        **{f"prompt_{name}": kind for name, kind in _SCORES.items()},
        "outputs": pa.list_(_SAMPLE),
        "error": _ERROR,
    },
    "score": {"score": _SCORE, "error": _ERROR},
    "embed": {"embedding": _VECTOR, "error": _ERROR},
    "classify": {"predicted_label": pa.string(), "probs": _VECTOR, "error": _ERROR},
    "rerank": {"relevance_score": pa.float32(), "error": _ERROR},
    "openai": {"response": pa.json_(), "error": _ERROR},
}
_NO_RESULT: dict[str, Json] = {
    "generate": {"outputs": []},
    "score": {"score": None},
    "embed": {"embedding": None},
    "classify": {"predicted_label": None, "probs": None},
    "rerank": {"relevance_score": None},
    "openai": {"response": None},
}


def passed_name(name: str, kind: str, others: Container[str] = ()) -> str:
    """The output's name for an input column. One that has a result's name gains `input_`.

    The exceptions are the two that ask about the prompt, which their results replace.
    """
    clashes = name in RESULT_TYPES[kind] and name not in ("prompt_token_ids", "prompt_logprobs")
    while clashes:
        name = f"input_{name}"
        clashes = name in others
    return printable(name)


def generation_result(output: RequestOutput) -> Json:
    result: Json = {"prompt_token_ids": output.prompt_token_ids}
    if output.prompt_logprobs is not None:
        for name, rows in _score_lists(output.prompt_logprobs).items():
            rows[0] = None  # nothing predicts the first token
            result[f"prompt_{name}"] = rows
    result["outputs"] = [_sample_result(sample) for sample in output.outputs]
    result["error"] = None
    return result


def pooling_result(task: str, data: np.ndarray, labels: list[str]) -> Json:
    result: Json = {"embedding": data.tolist()}
    if task == "classify":
        result = {"predicted_label": labels[data.argmax()], "probs": data.tolist()}
    elif task == "rerank":
        result = {"relevance_score": data.item()}
    return result | {"error": None}


def error_result(error: Exception, kind: str) -> Json:
    """The job adds where the row came from."""
    details = {"code": "server_error", "message": printable(str(error)), "param": None}
    if isinstance(error, InvalidRequestError):
        details["code"] = "invalid_request_error"
        details["param"] = printable(error.param)
    return _NO_RESULT[kind] | {"error": details}


def printable(text: str) -> str:
    """Without lone surrogates, which no file format can hold."""
    return text.encode(errors="backslashreplace").decode()


def _sample_result(sample: CompletionOutput) -> Json:
    result: Json = {
        "text": sample.text,
        "token_ids": sample.token_ids,
        "finish_reason": sample.finish_reason,
    }
    if sample.logprobs is not None:
        result["cumulative_logprob"] = sample.cumulative_logprob
        result |= _score_lists(sample.logprobs)
    return result


def _score_lists(logprobs: Logprobs) -> dict[str, list[Any]]:
    columns = score_columns(logprobs.arrays)
    return {name: column.tolist() for name, column in columns.items() if name in _SCORES}
