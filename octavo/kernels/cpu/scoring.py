"""What logprobs need from a row of logits, read in place while it is in the cache."""

import numpy as np
import torch
from torch import Tensor

from octavo.kernels.cpu.jit import Pointer, exp, floats, helper, kernel, maximum, prange
from octavo.kernels.cpu.tile import total
from octavo.kernels.interface import Survey

_CHUNK = 256


def survey(logits: Tensor, bars: Tensor) -> Survey:
    rows, width = logits.shape
    out = Survey(
        logits.new_empty(rows), logits.new_empty(rows), torch.empty(rows, dtype=torch.int32)
    )
    arrays = (tensor.numpy() for tensor in (*out, bars.contiguous()))
    _survey(*arrays, logits.data_ptr(), logits.stride(0), width)
    return out


def top_tokens(logits: Tensor, count: int) -> Tensor:
    out = torch.empty(len(logits), count, dtype=torch.int64)
    _top_tokens(out.numpy(), logits.data_ptr(), logits.stride(0), logits.shape[1])
    return out


@kernel
def _survey(
    peaks: np.ndarray,
    log_sums: np.ndarray,
    num_above: np.ndarray,
    bars: np.ndarray,
    logits: int,
    stride: int,
    width: int,
) -> None:
    for row in prange(len(peaks)):
        found = _survey_row(logits, np.intp(row) * stride, width, bars[row])
        peaks[row], log_sums[row], num_above[row] = found


@helper
def _survey_row(logits: int, offset: int, width: int, bar: float) -> tuple[float, float, np.intp]:
    row = floats(logits) + offset
    peak, mass, num_above = _peak(row, width), np.float64(0), np.intp(0)
    weights = np.empty(_CHUNK, np.float32)
    for start in range(0, width, _CHUNK):  # short float32 sums, added up in float64
        chunk, size, count = row + start, min(_CHUNK, width - start), np.int32(0)
        for i in range(size):
            weights[i] = exp(chunk[i] - peak)
            count = np.int32(count + (chunk[i] > bar))
        mass += total(floats(weights.ctypes.data), size)
        num_above += count
    return peak, np.log(mass), num_above


@kernel
def _top_tokens(out: np.ndarray, logits: int, stride: int, width: int) -> None:
    for row in prange(len(out)):
        _select(out[row], logits, np.intp(row) * stride, width)


@helper
def _select(best: np.ndarray, logits: int, offset: int, width: int) -> None:
    """An insertion sort that skips every chunk whose peak is too low, which soon is nearly all."""
    row, count = floats(logits) + offset, len(best)
    for start in range(0, width, _CHUNK):
        size = min(_CHUNK, width - start)
        if start >= count and _peak(row + start, size) <= row[best[-1]]:
            continue
        for token in range(start, start + size):
            if token < count or row[token] > row[best[-1]]:
                place = min(token, count - 1)
                while place and row[token] > row[best[place - 1]]:
                    best[place] = best[place - 1]
                    place -= 1
                best[place] = token


@helper
def _peak(values: Pointer, count: int) -> float:
    peak: float = values[0]
    for i in range(count):
        peak = maximum(peak, values[i])
    return peak
