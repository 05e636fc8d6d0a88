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
from octavo.protocols.kserve.tensors import Tensors, read_inputs


@dataclass(frozen=True)
class Inference:
    """One row of the input tensors."""

    request: Request
    outputs: list[str]
    streams: bool
    echoes_prompt: bool
    batch_index: int


class _Row:
    def __init__(self, tensors: Tensors, index: int) -> None:
        """A tensor with one row serves the whole batch."""
        self.arrays = {name: array[index % len(array)] for name, array in tensors.items()}

    def __call__(self, name: str, default: Any = None) -> Any:
        return self.arrays[name].item() if name in self.arrays else default

    def ids(self, name: str, length_name: str) -> list[int]:
        array = self.arrays[name]
        if not 0 <= (length := self(length_name, len(array))) <= len(array):
            raise InvalidRequestError(
                length_name, f"is {length}, but {name} has {len(array)} columns"
            )
        token_ids: list[int] = array[:length].tolist()
        return token_ids

    def words(self, name: str) -> list[list[int]]:
        """Row 0 holds the words' tokens, and row 1 where each ends, and then -1."""
        if name not in self.arrays:
            return []
        token_ids, offsets = self.arrays[name]
        ends = offsets[offsets >= 0]
        lengths = np.diff(ends, prepend=0)
        if (lengths < 0).any() or ends.max(initial=0) > len(token_ids):
            raise InvalidRequestError(name, "has offsets that go backwards or past its tokens")
        if len(ends) > MAX_PHRASES or lengths.max(initial=0) > MAX_PHRASE_LENGTH:
            raise InvalidRequestError(
                name, f"may have {MAX_PHRASES} words of {MAX_PHRASE_LENGTH} tokens"
            )
        return [word.tolist() for word in np.split(token_ids, ends)[:-1] if len(word)]


def read_inferences(
    call: InferRequest, target: Target, builder: RequestBuilder, key: str
) -> list[Inference]:
    """`key` names the requests: the client's own id need not be unique."""
    tensors = read_inputs(call)
    batch_size = _batch_size(tensors)
    requested = list(dict.fromkeys(output.name for output in call.message.outputs))
    for name in requested:
        if name not in OUTPUTS:
            raise InvalidRequestError(
                name[:200], f"is not an output; these are: {', '.join(OUTPUTS)}"
            )
    lengths = tensors["input_lengths"].clip(0, tensors["input_ids"].shape[1])
    adapters = RowAdapters(tensors, target, builder.limits)
    inferences = []
    for index in range(batch_size):
        row = _Row(tensors, index)
        outputs = requested or _default_outputs(row, batch_size)
        request = _request(row, outputs, builder, f"{key}-{index}")
        if index == 0:
            check_call_size(request, batch_size, _sum_over_rows(lengths, batch_size))
        request.adapter = adapters.of_row(index, row("lora_task_id"))
        builder.limits.check(request)
        echoes = not row("exclude_input_in_output") and not row("streaming")
        inferences.append(Inference(request, outputs, row("streaming", False), echoes, index))
    return inferences


def _batch_size(tensors: Tensors) -> int:
    for name in REQUIRED:
        if name not in tensors:
            raise InvalidRequestError(name, "is missing")
    if not 0 < (size := len(tensors["input_ids"])) <= MAX_BATCH_SIZE:
        raise InvalidRequestError("input_ids", f"must have 1 to {MAX_BATCH_SIZE} rows, got {size}")
    for name, array in tensors.items():
        if len(array) not in (1, size):
            raise InvalidRequestError(name, f"has {len(array)} rows, but input_ids has {size}")
    for name in tensors.keys() & {"num_return_sequences", "beam_width"}:
        if (total := _sum_over_rows(tensors[name], size)) > MAX_CHOICES:
            problem = f"asks for {total} sequences in all rows; the limit is {MAX_CHOICES}"
            raise InvalidRequestError(name, problem)
    return size


def _sum_over_rows(counts: np.ndarray, batch_size: int) -> int:
    return int(np.broadcast_to(counts, (batch_size, 1)).sum(dtype=np.int64))


def _default_outputs(row: _Row, batch_size: int) -> list[str]:
    outputs = [
        "output_ids",
        "sequence_length",
        *(n for n, switch in SWITCHES.items() if row(switch)),
    ]
    several = {"sequence_index": row("num_return_sequences", 1), "batch_index": batch_size}
    return outputs + [name for name, count in several.items() if count > 1]


def _request(row: _Row, outputs: list[str], builder: RequestBuilder, request_id: str) -> Request:
    prompt = {
        "prompt_token_ids": row.ids("input_ids", "input_lengths"),
        "draft_token_ids": row.arrays.get("draft_input_ids"),
        "prompt_embedding_table": row.arrays.get("prompt_embedding_table"),
    }
    request = builder.build(request_id, prompt, _params(row, outputs, builder.limits))
    decoder_prompt = request.prompt_token_ids
    if "decoder_input_ids" in row.arrays:
        if not request.encoder_token_ids:
            raise InvalidRequestError("decoder_input_ids", "needs an encoder-decoder model")
        decoder_prompt = row.ids("decoder_input_ids", "decoder_input_lengths")
    elif request.encoder_token_ids and row("pad_id", -1) != -1:
        builder.limits.check_ids("pad_id", decoder_prompt := [row("pad_id")])
    return replace(
        request,
        prompt_token_ids=decoder_prompt,
        bad_word_ids=row.words("bad_words_list"),
        stop_word_ids=row.words("stop_words_list"),
    )


def _params(row: _Row, outputs: list[str], limits: Limits) -> SamplingParams:
    if row("beam_search_diversity_rate"):
        raise InvalidRequestError("beam_search_diversity_rate", "is not supported unless it is 0")
    end_id, min_length = row("end_id", -1), row("min_length", 1)
    return SamplingParams(
        **_search(row),
        max_tokens=row("request_output_len"),
        min_tokens=min(min_length, row("request_output_len")) if min_length > 1 else 0,
        stop_token_ids=[] if end_id == -1 else [end_id],
        ignore_eos=True,  # `end_id` is the only one
        seed=row("random_seed", 0),
        repetition_penalty=row("repetition_penalty", 1),
        presence_penalty=row("presence_penalty", 0),
        frequency_penalty=row("frequency_penalty", 0),
        logit_bias=_bias(row.arrays.get("embedding_bias"), limits.vocab_size),
        logprobs=0 if {"cum_log_probs", "output_log_probs"} & set(outputs) else None,
        return_logits="generation_logits" in outputs,
        return_prompt_logits="context_logits" in outputs,
        detokenize=False,
    )


def _search(row: _Row) -> dict[str, Any]:
    """Only top-k and top-p turn sampling on, and beams turn it off."""
    width, count = row("beam_width", 1), row("num_return_sequences", 1)
    if width != 1:
        if row("streaming"):
            raise InvalidRequestError("streaming", "is not supported in a beam search")
        if count != 1:
            raise InvalidRequestError("num_return_sequences", "must be 1: all beams are returned")
        SamplingParams(beam_width=width)  # so that a bad width is not blamed on `n`
        penalty, early = row("len_penalty", 0), row("early_stopping", False)
        return {"n": width, "beam_width": width, "length_penalty": penalty, "early_stopping": early}
    top_k, top_p = row("runtime_top_k", 0), row("runtime_top_p", 0)
    if top_k == 1 or (top_k == 0 and top_p <= 0):
        return {"n": count, "temperature": 0}
    return {
        "n": count,
        "temperature": row("temperature", 1),
        "top_k": top_k,
        "top_p": 1 if top_p <= 0 else top_p,
    }


def _bias(bias: np.ndarray | None, vocab_size: int) -> dict[int, float] | None:
    if bias is None:
        return None
    if len(bias) != vocab_size:
        raise InvalidRequestError("embedding_bias", f"has {len(bias)} columns, not {vocab_size}")
    token_ids = np.flatnonzero(bias)
    return dict(zip(token_ids.tolist(), bias[token_ids].clip(-100, 100).tolist(), strict=True))
