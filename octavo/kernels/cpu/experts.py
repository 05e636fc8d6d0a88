"""Routing tokens to experts, and adding up what the experts return."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from octavo.kernels.cpu.elements import read, write
from octavo.kernels.cpu.jit import Pointer, exp, helper, is_null
from octavo.kernels.cpu.program import NO_FLOATS, Operation, Share, rows_of
from octavo.kernels.interface import Routing, RoutingSpec


class _Route(NamedTuple):
    rows: int
    routing: Any  # a `Routing` of pointers
    logits: Pointer
    stride: int
    num_experts: int
    top_k: int
    renormalize: bool
    first_local: int
    num_local: int
    num_unpadded: Pointer
    scales: Pointer


class _Combination(NamedTuple):
    rows: int
    out: Pointer
    pairs: Pointer
    stride: int
    width: int
    routing: Any
    top_k: int
    scratch: Pointer


def route(logits: Tensor, spec: RoutingSpec, num_unpadded: Tensor) -> Routing:
    num_tokens, num_experts = logits.shape
    local = spec.local_experts
    routing = Routing(
        weights=logits.new_empty((num_tokens, spec.top_k)),
        places=logits.new_empty((num_tokens, spec.top_k), dtype=torch.int32),
        tokens=logits.new_empty(num_tokens * spec.top_k, dtype=torch.int32),
        starts=logits.new_empty(len(local) + 1, dtype=torch.int32),
    )
    scales = NO_FLOATS if spec.scales is None else spec.scales
    choice = (spec.top_k, spec.renormalize, local.start, len(local), num_unpadded, scales)
    arguments = _Route(num_tokens, routing, logits, logits.stride(0), num_experts, *choice)
    _choose_all(arguments)
    _sort(arguments)
    return routing


def combine(rows: Tensor, routing: Routing) -> Tensor:
    num_tokens, top_k = routing.places.shape
    width = rows.shape[1]
    out = rows.new_empty((num_tokens, width))
    scratch = NO_FLOATS.new_empty((torch.get_num_threads(), width))
    _combine(_Combination(num_tokens, out, rows, rows.stride(0), width, routing, top_k, scratch))
    return out


@Operation
def _choose_all(boxed: Pointer, share: Share) -> None:
    for token in rows_of(share, boxed[0].rows):
        _choose(boxed[0], token)


@helper
def _choose(args: _Route, token: int) -> None:
    """Writes a token's best experts, and their weights. A NaN logit makes those NaN."""
    num_experts = args.num_experts
    top_k = args.top_k
    scores = args.logits + token * args.stride
    own_weights = args.routing.weights + token * top_k
    own_experts = args.routing.places + token * top_k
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
        is_counted = is_taken[expert] or not args.renormalize
        total += exp(scores[expert] - peak) * np.float32(is_counted)
    for i in range(top_k):
        own_weights[i] = exp(scores[own_experts[i]] - peak) / total
        if not is_null(args.scales):
            own_weights[i] *= args.scales[own_experts[i]]


@Operation
def _sort(boxed: Pointer, share: Share) -> None:
    """One thread's counting sort. `places` holds each pair's expert before, and its row after."""
    if share.number > 0:
        return
    args: _Route = boxed[0]
    _, places, tokens, starts = args.routing
    next_rows = np.zeros(args.num_local, np.int32)
    for pair in range(args.rows * args.top_k):
        expert = places[pair] - args.first_local
        has_place = 0 <= expert < args.num_local and pair < args.num_unpadded[0] * args.top_k
        places[pair] = expert if has_place else -1
        tokens[pair] = 0  # a spare row is gathered too
        if has_place:
            next_rows[expert] += 1
    starts[0] = 0
    for expert in range(args.num_local):
        starts[expert + 1] = starts[expert] + next_rows[expert]
        next_rows[expert] = starts[expert]
    for pair in range(args.rows * args.top_k):
        expert = places[pair]
        if expert >= 0:
            places[pair] = next_rows[expert]
            tokens[next_rows[expert]] = pair // args.top_k
            next_rows[expert] += 1


@Operation
def _combine(boxed: Pointer, share: Share) -> None:
    args: _Combination = boxed[0]
    weights, places, _, _ = args.routing
    total = args.scratch + share.number * args.width
    for token in rows_of(share, args.rows):
        for i in range(args.width):
            total[i] = 0
        for pair in range(token * args.top_k, (token + 1) * args.top_k):
            if places[pair] >= 0:
                weight = weights[pair]
                row = args.pairs + places[pair] * args.stride
                for i in range(args.width):
                    total[i] += weight * read(row, i)
        for i in range(args.width):
            write(args.out, token * args.width + i, total[i])
