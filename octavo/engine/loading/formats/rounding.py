"""Quantizes a plain weight as it is loaded: to nearest, with one scale for each output."""

import torch
from torch import Tensor

from octavo.kernels.packing import FP8_MAX, MIDDLES, Encoding, Packed, to_fp8

_LARGEST = {"int8": 127.0, "fp8": FP8_MAX}


def quantize(rows: Tensor, encoding: Encoding, columns: slice, device: torch.device) -> Packed:
    """Scales come from whole rows, so that any number of ranks holds the same weights."""
    rows = rows.to(device)
    peaks = rows.abs().amax(dim=1, keepdim=True).float()
    scales = (peaks / _LARGEST[encoding]).clamp(min=torch.finfo(torch.float32).tiny)
    scaled = rows[:, columns] / scales
    if encoding == "fp8":
        codes = to_fp8(scaled).view(torch.uint8)
    else:
        codes = scaled.round_().add_(MIDDLES[encoding]).to(torch.uint8)
    groups = torch.zeros(codes.shape[1], dtype=torch.int32, device=device)
    return Packed(encoding, codes, groups, scales, None, torch.ones_like(scales))
