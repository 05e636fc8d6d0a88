"""Fills a step's token budget: running sequences first, oldest first; then waiting ones."""

import math

from octavo.engine.cache.manager import CacheManager
from octavo.engine.scheduling.planning import PlanBuilder
from octavo.engine.scheduling.request_queue import RequestQueue
from octavo.engine.scheduling.sequence import Sequence


def fill_step(step: PlanBuilder, queue: RequestQueue, cache: CacheManager, is_alone: bool) -> None:
    """`is_alone` if no other step is in flight."""
    preemptions_before = queue.num_preemptions
    _add_running(step, queue, cache)
    if queue.num_preemptions == preemptions_before:
        _admit_waiting(step, queue)
    # All that run may be waiting for siblings, which in turn wait for their rows or blocks.
    while step.is_empty and is_alone and queue.running:
        queue.preempt_youngest()
        _admit_waiting(step, queue)


def _add_running(step: PlanBuilder, queue: RequestQueue, cache: CacheManager) -> None:
    running = list(queue.running)
    for place, sequence in enumerate(running, 1):
        allocation = sequence.allocation
        # Preemption takes the youngest, so if this one has lost its blocks, so have the rest.
        if allocation is None or step.budget <= 0:
            return
        if allocation.num_computed < allocation.fast_path_end:
            step.decodes.append(sequence)
            step.budget -= 1
            continue
        length = min(sequence.num_uncomputed, step.budget)
        if length > 0 and sequence.is_ready and _make_room(sequence, length, queue, cache):
            step.add(sequence, length, reserved=len(running) - place)


def _make_room(sequence: Sequence, length: int, queue: RequestQueue, cache: CacheManager) -> bool:
    """Preempt the youngest until `length` more tokens fit. False if that reached this one."""
    allocation = sequence.allocation
    assert allocation is not None
    while not cache.can_grow(allocation, allocation.num_computed + length):
        if queue.preempt_youngest() is sequence:
            return False
    return True


def _admit_waiting(step: PlanBuilder, queue: RequestQueue) -> None:
    # An encoder's input cannot be chunked, so the first admission of a step may overdraw.
    encoder_budget = math.inf
    while step.budget > 0 and (sequence := queue.next_waiting()) is not None:
        if not step.may_chunk and sequence.length > step.budget:
            break
        allocation = queue.admit(sequence, encoder_budget)
        if allocation is not None:
            step.budget -= allocation.num_to_encode
            length = min(sequence.num_uncomputed, max(step.budget, 1))
            step.add(sequence, length, reserved=0)
            encoder_budget = step.budget
        elif sequence in queue.waiting:  # unless it was deferred, nobody may pass it
            break
    queue.recall_deferred()
