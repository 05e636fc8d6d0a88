"""Finds the decoding spans whose block tables begin alike, so that attention reads those once."""

from itertools import pairwise

import numpy as np

MIN_SPANS = 4  # fewer gain too little to pay for looking, or for another launch
_MIN_KEYS = 64


def find_shared_prefixes(
    tables: np.ndarray, kv_lengths: np.ndarray, is_decoding: np.ndarray, block_size: int
) -> np.ndarray:
    """The fields of `SharedPrefixes`, as [3, spans + 1], from [spans, blocks] tables."""
    found = np.zeros((3, len(tables) + 1), np.int32)
    members, starts, lengths = found
    candidates = np.flatnonzero(is_decoding & (kv_lengths > _MIN_KEYS))
    if len(set(tables[candidates, 0].tolist())) == len(candidates):
        return found

    # Any order of the tables' bytes puts common beginnings side by side.
    as_bytes = np.ascontiguousarray(tables[candidates]).view(f"V{tables[0].nbytes}")
    order = candidates[as_bytes[:, 0].argsort(kind="stable")]
    links = _common_blocks(tables[order], (kv_lengths[order] - 1) // block_size) * block_size
    # A long prefix of a few is worth more than a short one of all, so cut where a link is weak.
    neighbours = np.maximum(np.append(links[1:], 0), np.append(0, links[:-1]))
    is_cut = (links < _MIN_KEYS) | (2 * links < neighbours)
    bounds = [0, *np.flatnonzero(is_cut) + 1, len(order)]

    num_cohorts = 0
    for first, end in pairwise(bounds):
        if end - first > 1:
            cohort = order[first:end]
            start = starts[num_cohorts]
            members[start : start + len(cohort)] = cohort
            lengths[cohort] = links[first : end - 1].min()
            num_cohorts += 1
            starts[num_cohorts:] = start + len(cohort)
    return found


def _common_blocks(tables: np.ndarray, num_full: np.ndarray) -> np.ndarray:
    """Of each table and the next: how many leading blocks are the same, and full in both."""
    is_same = np.logical_and.accumulate(tables[1:] == tables[:-1], axis=1)
    return np.minimum(is_same.sum(axis=1), np.minimum(num_full[1:], num_full[:-1]))
