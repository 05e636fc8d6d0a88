"""Which queued requests should move to a replica with no queue, such as a new one."""

from collections.abc import Collection, Iterator
from itertools import islice
from operator import attrgetter

import numpy as np

from octavo.cluster.routing.caches import Caches
from octavo.cluster.routing.info import RoutingInfo
from octavo.cluster.routing.load import SAMPLE_LOAD, SHORT_WAIT, UNCACHED_TOKEN_COST, ReplicaLoad

MOVE_PERIOD_S = 0.1
_BLOCKED_WAIT = 4096  # in prompt tokens, until a running sample ends and makes room
_MAX_EXAMINED = 32  # of each queue, since this runs on the gateway's loop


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
        staying: list[RoutingInfo] = []
        for routing, tokens_ahead in islice(_waiting(source), _MAX_EXAMINED):
            uncached_here = source.queue[routing]
            if any(later.relies_on(routing, uncached_here) for later in staying):
                continue
            uncached_there = caches.uncached_tokens(routing, columns)
            recomputed = uncached_there - uncached_here
            price = np.where(decoding_there, UNCACHED_TOKEN_COST, 1)  # an idle one delays nobody
            gains = tokens_ahead - queued_there - np.maximum(price * recomputed, recomputed)
            own_decoding = SAMPLE_LOAD * routing.num_samples
            gains -= SHORT_WAIT
            if routing.request_id in source.blocked:
                # A replica that runs as many may have no room either.
                fewer_there = decoding_here - own_decoding - decoding_there
                gains += np.where(fewer_there > 0, _BLOCKED_WAIT + fewer_there, 0)
            best = int(gains.argmax())
            if gains[best] <= 0:
                staying.append(routing)
                continue
            queued_there[best] += uncached_there[best]
            decoding_there[best] += own_decoding
            decoding_here -= own_decoding
            yield routing, targets[best].name


def _waiting(replica: ReplicaLoad) -> Iterator[tuple[RoutingInfo, int]]:
    """Those that may move, last first, each with the tokens ahead of it."""
    tokens_ahead = replica.own_tokens  # the other gateways' may be behind
    in_order = sorted(replica.queue, key=attrgetter("priority"))
    for routing in reversed(in_order):
        tokens_ahead -= replica.queue[routing]
        has_not_begun = tokens_ahead > SHORT_WAIT or routing.request_id in replica.blocked
        if has_not_begun and routing.may_move and routing.is_accepted:
            yield routing, tokens_ahead
