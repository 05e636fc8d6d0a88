"""Plugs `RoutingPolicy` into Ray Serve. Each gateway has one instance per model."""

import logging
from asyncio import Future
from functools import partial

from ray.serve.request_router import (
    PendingRequest,
    ReplicaID,
    ReplicaResult,
    RequestRouter,
    RunningReplica,
)

from octavo.cluster.routing.info import RoutingInfo
from octavo.cluster.routing.policy import RoutingPolicy
from octavo.cluster.routing.replica_set import replica_set_of
from octavo.replicas.serve import ray_internals

logger = logging.getLogger("ray.serve")


class PrefixRouter(RequestRouter):
    # Serve skips a replica that answers its probe late. At the default 0.1 s, a busy one would
    # lose the requests whose prefixes it holds.
    queue_len_response_deadline_s = 2.0

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        """Serve also calls this whenever a replica's routing stats change."""
        super().update_replicas(replicas)
        try:
            replica_set = replica_set_of(ray_internals.deployment_of(self))
            replica_set.update({r.replica_id.unique_id: r.routing_stats for r in replicas})
        except Exception:
            logger.exception("The replicas' routing stats could not be read.")

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True  # or Serve probes in a busy loop
        routing = pending_request.kwargs.get("routing")
        if routing is None:
            wanted = pending_request.kwargs.get("replica")
            named = [each for each in candidate_replicas if each.replica_id.unique_id == wanted]
            return [named or candidate_replicas]
        policy = replica_set_of(ray_internals.deployment_of(self)).policy
        routing.is_sent = False  # again, if a replica has turned it down
        pending_request.future.add_done_callback(partial(_note_sent, policy, routing))
        try:
            replicas = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
            ranked = [name for name in policy.rank(routing) if name in replicas]
            policy.dispatch(routing, ranked[0])
        except Exception:  # Serve would leave the request hanging
            logger.exception("Routing failed; using the shortest queue.")
            return [candidate_replicas]
        return [[replicas[name]] for name in ranked]  # within a rank, Serve would choose for itself

    def on_request_routed(
        self, pending_request: PendingRequest, replica_id: ReplicaID, result: ReplicaResult | None
    ) -> None:
        """Serve calls this once the replica has answered that it takes the request."""
        routing = pending_request.kwargs.get("routing")
        if routing is not None:
            routing.is_accepted = True


def _note_sent(policy: RoutingPolicy, routing: RoutingInfo, choice: Future[RunningReplica]) -> None:
    """Moves the charge if the first choice did not answer.

    `on_request_routed` would be too late: it waits for the replica, which may be cut off.
    """
    if not choice.cancelled():
        policy.dispatch(routing, choice.result().replica_id.unique_id)
        routing.is_sent = True
