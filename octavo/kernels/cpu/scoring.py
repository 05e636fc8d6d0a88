"""What logprobs need from a row of logits, read in place while it is in the cache."""

import numpy as np
import torch
from torch import Tensor

from octavo.kernels.cpu.jit import Pointer, exp, floats, helper, kernel, maximum, prange
from octavo.kernels.cpu.runs import vector_sum
from octavo.kernels.interface import Survey

_CHUNK = 256


def survey(logits: Tensor, thresholds: Tensor) -> Survey:
    rows, width = logits.shape
    peaks = logits.new_empty(rows)
    log_sums = logits.new_empty(rows)
    num_above = torch.empty(rows, dtype=torch.int32)
    _survey(
        peaks.numpy(),
        log_sums.numpy(),
        num_above.numpy(),
        thresholds.contiguous().numpy(),
        logits.data_ptr(),
        logits.stride(0),
        width,
    )
    return Survey(peaks, log_sums, num_above)


def best_tokens(logits: Tensor) -> tuple[Tensor, Tensor]:
    """NumPy's argmax is vectorised, and torch's is not."""
    values = logits.numpy()
    token_ids = values.argmax(axis=1)
    peaks = values[np.arange(len(values)), token_ids]
    return torch.from_numpy(peaks), torch.from_numpy(token_ids)


def top_tokens(logits: Tensor, count: int) -> Tensor:
    out = torch.empty(len(logits), count, dtype=torch.int64)
    _top_tokens(out.numpy(), logits.data_ptr(), logits.stride(0), logits.shape[1])
    return out


@kernel
def _survey(
    peaks: np.ndarray,
    log_sums: np.ndarray,
    num_above: np.ndarray,
    thresholds: np.ndarray,
    logits: int,
    stride: int,
    width: int,
) -> None:
    for row in prange(len(peaks)):
        found = _survey_row(logits, np.intp(row) * stride, width, thresholds[row])
        peaks[row], log_sums[row], num_above[row] = found


@helper
def _survey_row(
    logits: int, offset: int, width: int, threshold: float
) -> tuple[float, float, np.intp]:
    row = floats(logits) + offset
    peak = _peak(row, width)
    mass = np.float64(0)
    num_above = np.intp(0)
    weights = np.empty(_CHUNK, np.float32)
    for start in range(0, width, _CHUNK):  # short float32 sums, added up in float64
        chunk = row + start
        size = min(_CHUNK, width - start)
        count = np.int32(0)
        for i in range(size):
            weights[i] = exp(chunk[i] - peak)
            # Counted without a branch and in 32 bits, so that the loop vectorises.
            count = np.int32(count + (chunk[i] > threshold))
        mass += vector_sum(floats(weights.ctypes.data), size)
        num_above += count
    return peak, np.log(mass), num_above


@kernel
def _top_tokens(out: np.ndarray, logits: int, stride: int, width: int) -> None:
    for row in prange(len(out)):
        _select(out[row], logits, np.intp(row) * stride, width)


@helper
def _select(best: np.ndarray, logits: int, offset: int, width: int) -> None:
    """An insertion sort that skips every chunk whose peak is too low, which soon is nearly all."""
    row = floats(logits) + offset
    count = len(best)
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
