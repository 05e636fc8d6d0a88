"""Fills a step's token budget: running sequences by priority and age, and then waiting ones.

A waiting sequence goes before them all if it outranks one, or if it is short and they are not.
"""

from collections import deque

from octavo.engine.cache.manager import CacheManager
from octavo.engine.scheduling.planning import PlanBuilder
from octavo.engine.scheduling.request_queue import RequestQueue
from octavo.engine.scheduling.sequence import Sequence

Unplanned = deque[Sequence]  # running, and not in the step yet. Only these can be preempted.


def fill_step(step: PlanBuilder, queue: RequestQueue, cache: CacheManager, is_alone: bool) -> None:
    """`is_alone` if no other step is in flight."""
    queue.charge_step()
    preemptions_before = queue.num_preemptions
    unplanned = deque(queue.running)
    _admit_overtaking(step, queue, unplanned)
    _add_running(step, queue, cache, unplanned)
    queue.is_full = queue.num_preemptions > preemptions_before
    if not queue.is_full:
        _admit_waiting(step, queue)
    queue.recall_deferred()
    # All that run may be waiting for siblings, which in turn wait for their rows or blocks.
    while step.is_empty and is_alone and queue.running:
        queue.preempt_youngest()
        _admit_waiting(step, queue)
        queue.recall_deferred()


def _admit_overtaking(step: PlanBuilder, queue: RequestQueue, unplanned: Unplanned) -> None:
    while (sequence := queue.next_waiting()) is not None and queue.has_rivals(sequence):
        budget = _budget_to_overtake(sequence, step, queue, unplanned)
        if not _can_start(sequence, step, budget):
            return
        if sequence.tokens.encoder_length > step.encoder_budget:  # no preemption would help
            return
        while not _admit(sequence, step, queue, budget):
            victim = queue.victim_for(sequence, unplanned)
            if victim is None or sequence not in queue.waiting:  # a deferred one has room
                return
            unplanned.remove(victim)
            queue.preempt(victim)


def _budget_to_overtake(
    sequence: Sequence, step: PlanBuilder, queue: RequestQueue, unplanned: Unplanned
) -> int:
    """The tokens that it may run before the running sequences get theirs."""
    priority = sequence.request.priority
    after_better = step.budget
    after_equal = step.budget
    for other in unplanned:
        if other.request.priority > priority:
            break
        after_equal -= other.num_uncomputed
        if other.request.priority < priority:
            after_better = after_equal

    # Short prompts pass a long one, which keeps half of the step. Long ones take turns: side by
    # side, they would all end late, and each compute the prefix that they share.
    most_passing = after_better - step.whole_budget // 2
    if after_equal < most_passing:
        num_uncached = queue.count_uncached(sequence)
        if after_equal < num_uncached <= most_passing:
            return num_uncached
    return 0 if queue.victim_for(sequence, unplanned) is None else after_equal


def _add_running(
    step: PlanBuilder, queue: RequestQueue, cache: CacheManager, unplanned: Unplanned
) -> None:
    while unplanned and step.budget > 0:
        sequence = unplanned.popleft()
        allocation = sequence.allocation
        assert allocation is not None
        if allocation.num_computed < allocation.fast_path_end:
            step.decodes.append(sequence)
            step.budget -= 1
            continue
        length = _chunk_length(sequence, step.budget, unplanned)
        can_run = length > 0 and sequence.is_ready
        if can_run and _make_room(sequence, length, queue, cache, unplanned):
            step.add(sequence, length, reserved=len(unplanned))


def _chunk_length(sequence: Sequence, budget: int, later: Unplanned) -> int:
    """A long prompt leaves a token for each of those that have passed it."""
    length = sequence.num_uncomputed
    if length > max(budget - len(later), 1):
        priority = sequence.request.priority
        budget -= sum(other.request.priority == priority for other in later)
    return min(length, max(budget, 1))


def _make_room(
    sequence: Sequence, length: int, queue: RequestQueue, cache: CacheManager, later: Unplanned
) -> bool:
    """Preempt until `length` more tokens fit. False if that reached this one."""
    allocation = sequence.allocation
    assert allocation is not None
    while not cache.can_grow(allocation, allocation.num_computed + length):
        victim = queue.next_victim([sequence, *later])
        queue.preempt(victim)
        if victim is sequence:
            return False
        later.remove(victim)
    return True


def _admit_waiting(step: PlanBuilder, queue: RequestQueue) -> None:
    while (sequence := queue.next_waiting()) and _can_start(sequence, step, step.budget):
        is_admitted = _admit(sequence, step, queue, step.budget)
        if not is_admitted and sequence in queue.waiting:  # unless deferred, nobody may pass it
            queue.is_full = True
            return


def _can_start(sequence: Sequence, step: PlanBuilder, budget: int) -> bool:
    # A preempted sequence is set up from its tokens, so they must all have arrived.
    if budget <= 0 or sequence.in_flight.num_spans:
        return False
    return step.may_chunk or sequence.length <= budget


def _admit(sequence: Sequence, step: PlanBuilder, queue: RequestQueue, budget: int) -> bool:
    allocation = queue.admit(sequence, step.encoder_budget)
    if allocation is None:
        return False
    reserved = step.budget - budget
    step.budget -= allocation.num_to_encode
    length = min(sequence.num_uncomputed, max(step.budget - reserved, 1))
    step.add(sequence, length, reserved)
    step.has_admitted = True
    return True
