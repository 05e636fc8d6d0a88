"""Routing tokens to experts, and adding up what the experts return."""

import numpy as np
import torch
from torch import Tensor

from octavo.kernels.cpu.jit import exp, floats, helper, integers, kernel, prange
from octavo.kernels.interface import Routing, RoutingSpec

Logits = tuple[int, int, int, int]  # their address, its stride, tokens, experts
Choice = tuple[int, bool, int, int]  # top k, renormalize, the first local expert, how many


def route(logits: Tensor, spec: RoutingSpec, num_unpadded: Tensor) -> Routing:
    num_tokens, num_experts = logits.shape
    weights = logits.new_empty((num_tokens, spec.top_k))
    places = torch.empty_like(weights, dtype=torch.int32)
    tokens = places.new_zeros(places.numel())
    starts = places.new_zeros(len(spec.local_experts) + 1)
    _route(
        (weights.data_ptr(), places.data_ptr(), tokens.data_ptr(), starts.data_ptr()),
        (logits.data_ptr(), logits.stride(0), num_tokens, num_experts),
        (spec.top_k, spec.renormalize, spec.local_experts.start, len(spec.local_experts)),
        num_unpadded.data_ptr(),
    )
    return Routing(weights, places, tokens, starts)


def combine(rows: Tensor, routing: Routing) -> Tensor:
    num_tokens, top_k = routing.places.shape
    width = rows.shape[1]
    wide = rows.float()
    out = wide.new_empty((num_tokens, width))
    _combine(
        (out.data_ptr(), wide.data_ptr(), wide.stride(0), width),
        (routing.weights.data_ptr(), routing.places.data_ptr(), top_k),
        num_tokens,
    )
    return out if wide is rows else out.to(rows.dtype)


@kernel
def _route(
    routing: tuple[int, int, int, int], logits: Logits, choice: Choice, unpadded: int
) -> None:
    weights, places, tokens, starts = routing
    _, _, num_tokens, _ = logits
    for token in prange(num_tokens):
        _choose(np.intp(token), weights, places, logits, choice)
    _sort(places, tokens, starts, num_tokens, integers(unpadded)[0], choice)


@helper
def _choose(token: int, weights: int, chosen: int, logits: Logits, choice: Choice) -> None:
    """Writes a token's best experts, and their weights. A NaN logit makes those NaN."""
    address, stride, _, num_experts = logits
    top_k, renormalize, _, _ = choice
    scores = floats(address) + token * stride
    own_weights = floats(weights) + token * top_k
    own_experts = integers(chosen) + token * top_k
    is_taken = np.zeros(num_experts, np.bool_)
    for i in range(top_k):
        best = -1
        for expert in range(num_experts):
            if not is_taken[expert] and (best < 0 or scores[expert] > scores[best]):
                best = expert
        is_taken[best] = True
        own_experts[i] = best

    peak = scores[own_experts[0]]
    total = np.float32(0)
    for expert in range(num_experts):
        is_counted = is_taken[expert] or not renormalize
        total += exp(scores[expert] - peak) * np.float32(is_counted)
    for i in range(top_k):
        own_weights[i] = exp(scores[own_experts[i]] - peak) / total


@helper
def _sort(
    places: int, tokens: int, starts: int, num_tokens: int, num_unpadded: int, choice: Choice
) -> None:
    """A counting sort. `places` holds each pair's expert before, and its row after."""
    top_k, _, first_local, num_local = choice
    pairs = integers(places)
    firsts = integers(starts)
    for pair in range(num_tokens * top_k):
        expert = pairs[pair] - first_local
        has_place = 0 <= expert < num_local and pair < num_unpadded * top_k
        pairs[pair] = expert if has_place else -1
        if pairs[pair] >= 0:
            firsts[expert + 1] += 1
    next_rows = np.empty(num_local, np.int32)
    for expert in range(num_local):
        next_rows[expert] = firsts[expert]
        firsts[expert + 1] += firsts[expert]
    for pair in range(num_tokens * top_k):
        expert = pairs[pair]
        if expert >= 0:
            pairs[pair] = next_rows[expert]
            integers(tokens)[next_rows[expert]] = pair // top_k
            next_rows[expert] += 1


@kernel
def _combine(
    tensors: tuple[int, int, int, int], routing: tuple[int, int, int], num_tokens: int
) -> None:
    for token in prange(num_tokens):
        _combine_token(np.intp(token), tensors, routing)


@helper
def _combine_token(
    token: int, tensors: tuple[int, int, int, int], routing: tuple[int, int, int]
) -> None:
    out, rows, stride, width = tensors
    weights, places, top_k = routing
    total = floats(out) + token * width
    for i in range(width):
        total[i] = 0
    for pair in range(token * top_k, (token + 1) * top_k):
        place = integers(places)[pair]
        if place >= 0:
            weight = floats(weights)[pair]
            row = floats(rows) + place * stride
            for i in range(width):
                total[i] += weight * row[i]
