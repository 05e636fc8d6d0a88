"""The cases of matrix products: plain and packed, for one weight and for experts."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from octavo.kernels.conformance.inputs import Inputs
from octavo.kernels.interface import Kernels, LinearSpec, RoutingSpec
from octavo.kernels.packing import BITS, FP8, Packed, Packing

_OUTPUTS = 200  # neither a power of two nor a whole number of vectors
_EXPERT_OUTPUTS = 40
_LOCAL_EXPERTS = range(2, 5)  # of 6

# The weight of a product is `_DEPTH` deep, and a group is as long as its packing's run.
_DEPTH = 160
PACKINGS = {
    "int8": Packing("int8"),
    "int8 with zeros": Packing("int8", has_zeros=True),
    "int4": Packing("int4", 2, 128, torch.bfloat16),
    "int4 with zeros": Packing("int4", 5, 32, torch.float16, has_zeros=True),
    "int4 reordered": Packing("int4", 5, 1, torch.float16, has_zeros=True),
    "fp8": Packing("fp8"),
    "fp8 blocks": Packing("fp8", 2, 128),
    "fp4": Packing("fp4", 10, 16, FP8),
}
_COMMON = ("int8", "int4 with zeros", "int4 reordered", "fp8 blocks", "fp4")


def _spec(
    inputs: Inputs, outputs: int, depth: int, packing: Packing | None, experts: int = 1
) -> LinearSpec:
    setup = inputs.setup
    has_bias = experts == 1 or packing is None
    stored = torch.bfloat16
    return LinearSpec(outputs, depth, has_bias, setup.dtype, stored, setup.device, packing, experts)


def _random_weight(
    inputs: Inputs, outputs: int, depth: int, packing: Packing | None
) -> Callable[[slice], Tensor | Packed]:
    """Gives a range of its rows."""
    if packing is None:
        weight = inputs.normal(outputs, depth, dtype=torch.bfloat16) * depth**-0.5
        return weight.__getitem__
    levels = 2 ** BITS[packing.encoding]
    codes = inputs.bytes(levels, outputs, depth)
    if packing.encoding == "fp8":
        codes -= (codes & 0x7F == 0x7F).byte()  # NaN
    in_order = torch.arange(depth, device=codes.device) // packing.run
    groups = (in_order if packing.run > 1 else inputs.shuffled(depth)) % packing.num_groups
    zeros = inputs.bytes(levels, outputs, packing.num_groups)
    # With powers of two, a backend that rounds the scaled weight to 16 bits loses nothing.
    scales = (0.5 ** inputs.bytes(3, outputs, packing.num_groups)).to(packing.scale_dtype)
    row_scales = inputs.normal(outputs, 1, dtype=torch.float32) * depth**-0.5 / levels

    def rows(at: slice) -> Packed:
        own_zeros = zeros[at] if packing.has_zeros else None
        return Packed(packing.encoding, codes[at], groups, scales[at], own_zeros, row_scales[at])

    return rows


def _linear(
    rows: int, depth: int, packing: Packing | None, kernels: Kernels, inputs: Inputs
) -> list[Tensor]:
    weight = _random_weight(inputs, _OUTPUTS, depth, packing)
    bias = inputs.normal(_OUTPUTS)
    linear = kernels.allocate_linear(_spec(inputs, _OUTPUTS, depth, packing))
    assert linear.bias is not None
    for at in (slice(75, _OUTPUTS), slice(0, 70), slice(70, 75)):  # as a fused product is loaded
        linear.weight.write(at, weight(at))
        linear.bias.write(at, bias[at])

    x = inputs.normal(rows, depth + 3)[:, 3:] if packing is None else inputs.normal(rows, depth)
    return [linear(x), linear.unrounded(x), linear.rows(inputs.shuffled(_OUTPUTS))]


def _route(renormalize: bool, kernels: Kernels, inputs: Inputs) -> list[Tensor]:
    """Some logits tie, one token's are NaN, two are padding, and the pairs fill several tiles."""
    logits = inputs.normal(90, 23, dtype=torch.float32)[:, 3:] * 3
    logits[:9] = logits[:9].round()
    logits[9] = torch.nan
    scales = inputs.normal(20, dtype=torch.float32) if renormalize else None
    spec = RoutingSpec(12, renormalize, range(3, 17), scales)
    routing = kernels.route(logits, spec, inputs.tensor([88]))
    is_used = torch.arange(len(routing.tokens), device=logits.device) < routing.starts[-1]
    tokens = routing.tokens.where(is_used, -1)
    return [routing.weights.nan_to_num(nan=-1), routing.places, tokens, routing.starts]


def _experts(
    num_tokens: int, packing: Packing | None, kernels: Kernels, inputs: Inputs
) -> list[Tensor]:
    """One local expert gets no token, and is never written, so nothing may depend on it."""
    linear = kernels.allocate_grouped_linear(
        _spec(inputs, _EXPERT_OUTPUTS, _DEPTH, packing, len(_LOCAL_EXPERTS))
    )
    for expert in (2, 0):
        weight = _random_weight(inputs, _EXPERT_OUTPUTS, _DEPTH, packing)
        start = expert * linear.stride
        at = slice(start, start + _EXPERT_OUTPUTS)
        linear.weight.write(at, weight(slice(None)))
        if linear.bias is not None:
            linear.bias.write(at, inputs.normal(_EXPERT_OUTPUTS))
    logits = inputs.normal(num_tokens, 6, dtype=torch.float32)
    logits[:, _LOCAL_EXPERTS[1]] = -100
    routing = kernels.route(
        logits, RoutingSpec(4, True, _LOCAL_EXPERTS), inputs.tensor([num_tokens])
    )

    by_token = linear(inputs.normal(num_tokens, _DEPTH), routing.starts, routing.tokens)
    by_row = linear(inputs.normal(4 * num_tokens, _DEPTH), routing.starts)
    return [kernels.combine(by_token, routing), kernels.combine(by_row, routing)]


PRODUCT_CASES: dict[str, Callable[[Kernels, Inputs], list[Tensor]]] = {
    **{f"linear {rows} rows": partial(_linear, rows, 40, None) for rows in (1, 2, 3, 4, 5)},
    "linear deep": partial(_linear, 19, 1100, None),
    **{f"packed {name}": partial(_linear, 2, _DEPTH, each) for name, each in PACKINGS.items()},
    **{f"packed {name} prefill": partial(_linear, 50, _DEPTH, PACKINGS[name]) for name in _COMMON},
    "packed deep": partial(_linear, 7, 640, Packing("int4", 5, 128, has_zeros=True)),
    "packed deep and odd": partial(_linear, 13, 1031, Packing("int4", 9, 128)),
    "route": partial(_route, False),
    "route renormalized": partial(_route, True),
    "experts": partial(_experts, 2, None),
    "experts prefill": partial(_experts, 100, None),
    "experts packed": partial(_experts, 3, PACKINGS["int4 reordered"]),
    "experts packed prefill": partial(_experts, 40, PACKINGS["fp8 blocks"]),
}
