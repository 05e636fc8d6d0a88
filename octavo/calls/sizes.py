"""About how much memory a call's requests and output take, and the limits on the requests."""

from collections import Counter
from collections.abc import Iterable

from octavo.engine.errors import InvalidRequestError
from octavo.engine.request import Delta, Request

MAX_CHOICES = 2**14  # prompts times samples
MAX_SETTINGS_BYTES = 2**25  # of one request, which crosses the gateway's loop in one piece
MAX_CALL_BYTES = 2**30

ID_BYTES = 32  # in a Python list
# In a stream of JSON:
TOKEN_BYTES = 256
LOGPROB_BYTES = 64
NUMBER_BYTES = 20

_SMALL_BYTES = 2**15  # a few milliseconds of rendering


def request_bytes(request: Request) -> int:
    return ID_BYTES * len(request.input_token_ids) + sum(_settings_bytes(request).values())


def check_call_size(first: Request, num_requests: int, num_prompt_tokens: int = 0) -> None:
    """Before the others are built: each will take its own copy of the settings to its replica."""
    sizes = _settings_bytes(first)
    each = sum(sizes.values())
    if each > MAX_SETTINGS_BYTES:
        raise InvalidRequestError(
            max(sizes, key=sizes.__getitem__),
            f"makes a request's settings take {each:,} bytes; the limit is {MAX_SETTINGS_BYTES:,}",
        )
    totals = {param: size * num_requests for param, size in sizes.items()}
    totals["prompt"] = ID_BYTES * num_prompt_tokens
    total = sum(totals.values())
    if total > MAX_CALL_BYTES:
        raise InvalidRequestError(
            max(totals, key=totals.__getitem__),
            f"makes the call's {num_requests} requests take {total:,} bytes; the limit is"
            f" {MAX_CALL_BYTES:,}. Send fewer at a time.",
        )


def prompt_output_bytes(requests: Iterable[Request], vocab_size: int) -> Counter[str]:
    """The output that is about the prompts, and so known in advance; by the option that asks."""
    sizes: Counter[str] = Counter()
    for request in requests:
        num_tokens = len(request.prompt_token_ids)
        top_k = request.params.prompt_logprobs
        if top_k is not None:
            sizes["prompt_logprobs"] += LOGPROB_BYTES * num_tokens * (1 + top_k)
        if request.params.return_prompt_logits:
            sizes["return_prompt_logits"] += 4 * num_tokens * vocab_size
    return sizes


def output_bytes(deltas: Iterable[Delta]) -> int:
    """The output that is about generated tokens."""
    total = 0
    for delta in deltas:
        total += TOKEN_BYTES * len(delta.token_ids)
        if delta.scores is not None:
            total += LOGPROB_BYTES * delta.scores.logprobs.size
        if delta.logits is not None:
            total += delta.logits.nbytes
    return total


def is_small(deltas: list[tuple[int, Delta]], prompt_bytes: int) -> bool:
    """Whether an update's deltas may be rendered on the loop, which saves the wait for a thread."""
    envelope_bytes = TOKEN_BYTES * len(deltas)
    token_bytes = output_bytes(delta for _, delta in deltas)
    return prompt_bytes + envelope_bytes + token_bytes < _SMALL_BYTES


def _settings_bytes(request: Request) -> dict[str, int]:
    params = request.params
    table = request.prompt_table
    decoder_prompt = request.prompt_token_ids if request.encoder_token_ids else ()
    return {
        "bad_words": ID_BYTES * sum(map(len, request.bad_word_ids)),
        "cache_salt": len(request.cache_salt or ""),
        "decoder_prompt_token_ids": ID_BYTES * len(decoder_prompt),
        "draft_token_ids": ID_BYTES * len(request.draft_token_ids),
        "logit_bias": 3 * ID_BYTES * len(params.logit_bias or ()),
        "prompt_embedding_table": 0 if table is None else table.nbytes,
        "stop": sum(map(len, params.stop or ())) + 3 * ID_BYTES * len(request.stop_pieces),
        "stop_token_ids": ID_BYTES * len(params.stop_token_ids or ()),
        "stop_words_list": ID_BYTES * sum(map(len, request.stop_word_ids)),
        "structured_outputs": sum(map(len, (params.structured_outputs or {}).values())),
    }
