"""`LLM`'s arguments may each be one value or several. These make lists of them."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

from octavo.calls.lora import LoRARequest, adapter_of
from octavo.calls.origin import as_priority
from octavo.engine.adapters import Adapter
from octavo.engine.errors import InvalidRequestError
from octavo.engine.sampling_params import SamplingParams

OneOrManyParams = SamplingParams | Sequence[SamplingParams] | None
OneOrManyLoras = LoRARequest | Sequence[LoRARequest | None] | None


def as_prompts(given: Any) -> list[Any]:
    """A flat list of token ids is one prompt."""
    if hasattr(given, "tolist"):  # an array or a tensor
        given = given.tolist()
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        return [given]
    items = list(given)
    is_token_ids = bool(items) and isinstance(items[0], Integral)
    return [items] if is_token_ids else items


def as_conversations(messages: Any) -> Sequence[Any]:
    """A flat list of messages is one conversation."""
    is_list = isinstance(messages, list | tuple)
    if is_list and any(isinstance(each, list | tuple) for each in messages):
        return list(messages)
    return [messages]


def one_per_prompt(param: str, given: Any, num_prompts: int) -> Sequence[Any]:
    if isinstance(given, str) or not isinstance(given, Sequence):
        return [given] * num_prompts
    if len(given) != num_prompts:
        raise InvalidRequestError(param, f"has {len(given)} entries for {num_prompts} prompts")
    return given


def priority_per_prompt(given: Any, num_prompts: int) -> list[int]:
    if hasattr(given, "tolist"):
        given = given.tolist()
    return [as_priority(each) for each in one_per_prompt("priority", given, num_prompts)]


def adapter_per_prompt(given: OneOrManyLoras, num_prompts: int) -> list[Adapter | None]:
    """Prompts that share a `LoRARequest` share its weights, which are read and hashed once."""
    loras = one_per_prompt("lora_request", given, num_prompts)
    adapters: dict[int, Adapter | None] = {}  # by identity: bad input need not be hashable
    for lora in loras:
        if id(lora) not in adapters:
            adapters[id(lora)] = adapter_of(lora)
    return [adapters[id(lora)] for lora in loras]
