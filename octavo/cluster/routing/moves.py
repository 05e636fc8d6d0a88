"""Which queued requests should move to a replica with no queue, such as a new one."""

from collections.abc import Collection, Iterator
from operator import attrgetter

import numpy as np

from octavo.cluster.routing.caches import Caches
from octavo.cluster.routing.info import RoutingInfo
from octavo.cluster.routing.load import SAMPLE_LOAD, SHORT_WAIT, UNCACHED_TOKEN_COST, ReplicaLoad

MOVE_PERIOD_S = 0.1
_BLOCKED_WAIT = 4096  # in prompt tokens, until a running sample ends and makes room


def plan_moves(
    replicas: Collection[ReplicaLoad], caches: Caches, now: float
) -> Iterator[tuple[RoutingInfo, str]]:
    """Each with its new replica, where its first token would come sooner. Longest queue first."""
    targets = [replica for replica in replicas if replica.has_no_queue(now)]
    if not targets:
        return
    columns = [replica.column for replica in targets]
    # [targets], as they will be after the moves so far
    queued_there = np.zeros(len(targets), int)
    decoding_there = np.array([replica.decode_load for replica in targets])

    for source in sorted(replicas, key=attrgetter("own_tokens"), reverse=True):
        decoding_here = source.decode_load
        for routing, tokens_ahead, is_blocked in _waiting(source):
            uncached_there = caches.uncached_tokens(routing, columns)
            recomputed = uncached_there - source.queue[routing]
            price = np.where(decoding_there, UNCACHED_TOKEN_COST, 1)  # an idle one delays nobody
            gains = tokens_ahead - queued_there - np.maximum(price * recomputed, recomputed)
            own_decoding = SAMPLE_LOAD * routing.num_samples
            gains -= SHORT_WAIT
            if is_blocked:  # a replica that runs as many may have no room either
                fewer_there = decoding_here - own_decoding - decoding_there
                gains += np.where(fewer_there > 0, _BLOCKED_WAIT + fewer_there, 0)
            best = int(gains.argmax())
            if gains[best] > 0:
                queued_there[best] += uncached_there[best]
                decoding_there[best] += own_decoding
                decoding_here -= own_decoding
                yield routing, targets[best].name


def _waiting(replica: ReplicaLoad) -> Iterator[tuple[RoutingInfo, int, bool]]:
    """Those that may move, last first: with the tokens ahead, and whether they lack room."""
    tokens_ahead = replica.own_tokens  # the other gateways' may be behind
    in_order = sorted(replica.queue, key=attrgetter("priority"))
    for num_behind, routing in enumerate(reversed(in_order)):
        tokens_ahead -= replica.queue[routing]
        is_blocked = num_behind < replica.num_blocked
        if not is_blocked and tokens_ahead <= SHORT_WAIT:  # it has probably begun
            return
        if routing.may_move and routing.is_accepted:
            yield routing, tokens_ahead, is_blocked
