"""Placement groups for engines that span nodes, since Ray Data places only single actors."""

import time
import uuid
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from octavo.replicas.serve.placement import STRATEGY, Placement, this_node

_POLL_S = 1
_CLAIM_S = 30  # Ray Data makes an actor as soon as it has its options


def actor_options(placement: Placement) -> dict[str, Any]:
    """For one new actor of an engine's stage."""
    name = f"octavo-batch-{uuid.uuid4().hex}"
    if placement.num_nodes == 1:
        return {"name": name}
    group = ray.util.placement_group(placement.bundles, STRATEGY)
    release: Any = ray.remote(_release_after)
    release.options(num_cpus=0, label_selector=this_node()).remote(name, group)
    return {"name": name, "scheduling_strategy": PlacementGroupSchedulingStrategy(group, 0)}


def _release_after(actor_name: str, group: PlacementGroup) -> None:
    """Ray would keep the group until the driver exits, and a Dataset does not say when it ends."""
    give_up = time.monotonic() + _CLAIM_S
    while not _exists(actor_name) and time.monotonic() < give_up:
        time.sleep(_POLL_S)
    while _exists(actor_name):
        time.sleep(_POLL_S)
    ray.util.remove_placement_group(group)


def _exists(actor_name: str) -> bool:
    """Also while it waits for its resources, or restarts."""
    try:
        ray.get_actor(actor_name)
    except ValueError:
        return False
    return True
