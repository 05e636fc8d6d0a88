"""From input tensors to requests."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from octavo.calls.catalog import Target
from octavo.calls.prompts import RequestBuilder
from octavo.calls.sizes import MAX_CHOICES, check_call_size
from octavo.engine.errors import InvalidRequestError
from octavo.engine.limits import Limits
from octavo.engine.request import Request
from octavo.engine.sampling_params import MAX_PHRASE_LENGTH, MAX_PHRASES, SamplingParams
from octavo.protocols.kserve.contract import MAX_BATCH_SIZE, OUTPUTS, REQUIRED, SWITCHES
from octavo.protocols.kserve.messages import InferRequest
from octavo.protocols.kserve.row_adapters import RowAdapters
from octavo.protocols.kserve.tensors import Tensors, read_inputs, row_of

_NO_TOKEN = -1  # as `end_id` or `pad_id`
_MAX_BIAS = 100  # as in OpenAI's `logit_bias`


@dataclass(frozen=True)
class Inference:
    """One row of the input tensors."""

    request: Request
    outputs: list[str]
    streams: bool
    echoes_prompt: bool
    batch_index: int


class _Row:
    """One request's part of each input tensor."""

    def __init__(self, tensors: Tensors, index: int) -> None:
        self.arrays = {name: row_of(array, index) for name, array in tensors.items()}

    def scalar(self, name: str, default: Any = None) -> Any:
        return self.arrays[name].item() if name in self.arrays else default

    def token_ids(self, name: str, length_name: str) -> list[int]:
        """Without the padding, which starts where the tensor `length_name` says."""
        array = self.arrays[name]
        length = self.scalar(length_name, len(array))
        if not 0 <= length <= len(array):
            problem = f"is {length}, but {name} has {len(array)} columns"
            raise InvalidRequestError(length_name, problem)
        token_ids: list[int] = array[:length].tolist()
        return token_ids

    def words(self, name: str) -> list[list[int]]:
        """[2, n]: all the words' tokens, and the offset at which each ends, padded with -1."""
        if name not in self.arrays:
            return []
        token_ids, offsets = self.arrays[name]
        ends = offsets[offsets >= 0]
        lengths = np.diff(ends, prepend=0)
        if (lengths < 0).any() or ends.max(initial=0) > len(token_ids):
            raise InvalidRequestError(name, "has offsets that go backwards or past its tokens")
        if len(ends) > MAX_PHRASES or lengths.max(initial=0) > MAX_PHRASE_LENGTH:
            problem = f"may have {MAX_PHRASES} words of {MAX_PHRASE_LENGTH} tokens"
            raise InvalidRequestError(name, problem)
        *words, _padding = np.split(token_ids, ends)
        return [word.tolist() for word in words if len(word)]


def read_inferences(
    call: InferRequest, target: Target, builder: RequestBuilder, key: str
) -> list[Inference]:
    """`key` names the requests: the client's own id need not be unique."""
    tensors = read_inputs(call)
    batch_size = _batch_size(tensors)
    requested_outputs = _requested_outputs(call)
    adapters = RowAdapters(tensors, target, builder.limits)
    inferences = []
    for index in range(batch_size):
        row = _Row(tensors, index)
        outputs = requested_outputs or _default_outputs(row, batch_size)
        request = _request(row, outputs, builder, f"{key}-{index}")
        if index == 0:
            check_call_size(request, batch_size, _count_prompt_tokens(tensors, batch_size))
        request.adapter = adapters.of_row(index, row.scalar("lora_task_id"))
        builder.limits.check(request)
        streams = row.scalar("streaming", False)
        echoes_prompt = not streams and not row.scalar("exclude_input_in_output")
        inferences.append(Inference(request, outputs, streams, echoes_prompt, index))
    return inferences


def _batch_size(tensors: Tensors) -> int:
    for name in REQUIRED:
        if name not in tensors:
            raise InvalidRequestError(name, "is missing")
    size = len(tensors["input_ids"])
    if not 0 < size <= MAX_BATCH_SIZE:
        raise InvalidRequestError("input_ids", f"must have 1 to {MAX_BATCH_SIZE} rows, got {size}")
    for name, array in tensors.items():
        if len(array) not in (1, size):
            raise InvalidRequestError(name, f"has {len(array)} rows, but input_ids has {size}")
    for name in ("num_return_sequences", "beam_width"):
        total = _sum_over_rows(tensors[name], size) if name in tensors else 0
        if total > MAX_CHOICES:
            problem = f"asks for {total} sequences in all rows; the limit is {MAX_CHOICES}"
            raise InvalidRequestError(name, problem)
    return size


def _count_prompt_tokens(tensors: Tensors, batch_size: int) -> int:
    """Later rows have not been checked yet, so their lengths may be out of range."""
    num_columns = tensors["input_ids"].shape[1]
    return _sum_over_rows(tensors["input_lengths"].clip(0, num_columns), batch_size)


def _sum_over_rows(counts: np.ndarray, batch_size: int) -> int:
    return int(np.broadcast_to(counts, (batch_size, 1)).sum(dtype=np.int64))


def _requested_outputs(call: InferRequest) -> list[str]:
    names = list(dict.fromkeys(output.name for output in call.message.outputs))
    for name in names:
        if name not in OUTPUTS:
            problem = f"is not an output; these are: {', '.join(OUTPUTS)}"
            raise InvalidRequestError(name[:200], problem)
    return names


def _default_outputs(row: _Row, batch_size: int) -> list[str]:
    outputs = ["output_ids", "sequence_length"]
    outputs += [name for name, switch in SWITCHES.items() if row.scalar(switch)]
    if row.scalar("num_return_sequences", 1) > 1:
        outputs.append("sequence_index")
    if batch_size > 1:
        outputs.append("batch_index")
    return outputs


def _request(row: _Row, outputs: list[str], builder: RequestBuilder, request_id: str) -> Request:
    prompt = {
        "prompt_token_ids": row.token_ids("input_ids", "input_lengths"),
        "draft_token_ids": row.arrays.get("draft_input_ids"),
        "prompt_embedding_table": row.arrays.get("prompt_embedding_table"),
    }
    params = _sampling_params(row, outputs, builder.limits)
    request = builder.build(request_id, prompt, params)
    return replace(
        request,
        prompt_token_ids=_decoder_prompt(row, request, builder.limits),
        bad_word_ids=request.bad_word_ids + row.words("bad_words_list"),
        stop_word_ids=row.words("stop_words_list"),
    )


def _decoder_prompt(row: _Row, request: Request, limits: Limits) -> list[int]:
    """TensorRT-LLM starts an encoder-decoder model's decoder with `pad_id`, unless told more."""
    is_encoder_decoder = bool(request.encoder_token_ids)
    if "decoder_input_ids" in row.arrays:
        if not is_encoder_decoder:
            raise InvalidRequestError("decoder_input_ids", "needs an encoder-decoder model")
        return row.token_ids("decoder_input_ids", "decoder_input_lengths")
    pad_id = row.scalar("pad_id", _NO_TOKEN)
    if is_encoder_decoder and pad_id != _NO_TOKEN:
        limits.check_ids("pad_id", [pad_id])
        return [pad_id]
    return request.prompt_token_ids


def _sampling_params(row: _Row, outputs: list[str], limits: Limits) -> SamplingParams:
    if row.scalar("beam_search_diversity_rate"):
        raise InvalidRequestError("beam_search_diversity_rate", "is not supported unless it is 0")
    is_beam_search = row.scalar("beam_width", 1) != 1
    strategy = _beam_settings(row) if is_beam_search else _sampling_settings(row)
    max_tokens = row.scalar("request_output_len")
    min_length = row.scalar("min_length", 1)
    end_id = row.scalar("end_id", _NO_TOKEN)
    wants_logprobs = "cum_log_probs" in outputs or "output_log_probs" in outputs
    return SamplingParams(
        **strategy,
        max_tokens=max_tokens,
        min_tokens=min(min_length, max_tokens) if min_length > 1 else 0,
        stop_token_ids=[] if end_id == _NO_TOKEN else [end_id],
        ignore_eos=True,  # only `end_id` ends a sequence
        seed=row.scalar("random_seed", 0),
        repetition_penalty=row.scalar("repetition_penalty", 1),
        presence_penalty=row.scalar("presence_penalty", 0),
        frequency_penalty=row.scalar("frequency_penalty", 0),
        logit_bias=_logit_bias(row.arrays.get("embedding_bias"), limits.vocab_size),
        logprobs=0 if wants_logprobs else None,
        return_logits="generation_logits" in outputs,
        return_prompt_logits="context_logits" in outputs,
        detokenize=False,
    )


def _beam_settings(row: _Row) -> dict[str, Any]:
    """A beam search ignores the temperature, top-k and top-p."""
    if row.scalar("streaming"):
        raise InvalidRequestError("streaming", "is not supported in a beam search")
    if row.scalar("num_return_sequences", 1) != 1:
        raise InvalidRequestError("num_return_sequences", "must be 1: all beams are returned")
    width = row.scalar("beam_width")
    SamplingParams(beam_width=width)  # checked alone, so that a bad width is not blamed on `n`
    return {
        "n": width,
        "beam_width": width,
        "length_penalty": row.scalar("len_penalty", 0),
        "early_stopping": row.scalar("early_stopping", False),
    }


def _sampling_settings(row: _Row) -> dict[str, Any]:
    """As in TensorRT-LLM, decoding is greedy unless top-k or top-p is set."""
    num_samples = row.scalar("num_return_sequences", 1)
    top_k = row.scalar("runtime_top_k", 0)
    top_p = row.scalar("runtime_top_p", 0)
    if top_k == 1 or (top_k == 0 and top_p <= 0):
        return {"n": num_samples, "temperature": 0}
    return {
        "n": num_samples,
        "temperature": row.scalar("temperature", 1),
        "top_k": top_k,
        "top_p": 1 if top_p <= 0 else top_p,
    }


def _logit_bias(bias: np.ndarray | None, vocab_size: int) -> dict[int, float] | None:
    """`bias` is [vocab_size]."""
    if bias is None:
        return None
    if len(bias) != vocab_size:
        raise InvalidRequestError("embedding_bias", f"has {len(bias)} columns, not {vocab_size}")
    token_ids = np.flatnonzero(bias)
    values = bias[token_ids].clip(-_MAX_BIAS, _MAX_BIAS)
    return dict(zip(token_ids.tolist(), values.tolist(), strict=True))
