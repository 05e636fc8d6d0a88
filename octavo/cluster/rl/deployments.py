"""The coordinator and the replicas that follow it, as Ray Serve runs them."""

from typing import Any
from urllib.parse import quote

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle
from ray.serve.schema import ApplicationStatus

from octavo.cluster.rl.coordinator import Coordinator
from octavo.cluster.rl.fetcher import Fetcher
from octavo.cluster.rl.link import Link
from octavo.cluster.rl.reconciler import Reconciler
from octavo.cluster.rl.store import CheckpointStore
from octavo.engine.config import EngineConfig
from octavo.engine.request import Request
from octavo.replicas.serve import ray_internals
from octavo.replicas.serve.deployment import Replica


class CoordinatorDeployment(Coordinator):
    def __init__(self, lease_s: float) -> None:
        context = serve.get_replica_context()
        self._application = context.app_name
        self._deployment = context.deployment
        name = quote(f"{context.app_name} {context.deployment}")
        node_id = ray.get_runtime_context().get_node_id()
        super().__init__(CheckpointStore(ray_internals.scratch_folder() / name, node_id), lease_s)

    def __del__(self) -> None:
        """The weights outlive a redeployment, but not their model or their application."""
        application = serve.status().applications.get(self._application)
        is_kept = (
            application is not None
            and application.status != ApplicationStatus.DELETING
            and self._deployment in application.deployments
        )
        if not is_kept:
            self._store.remove_all()


class FollowingReplica(Replica):
    """It has the current weights before Serve counts it as ready."""

    async def __init__(  # type: ignore[misc]
        self, config: EngineConfig, coordinator: DeploymentHandle, **options: Any
    ) -> None:
        super().__init__(config, **options)
        link = Link(coordinator)
        node_id = ray.get_runtime_context().get_node_id()
        fetcher = Fetcher(link, node_id, ray_internals.scratch_folder())
        lease_s = options["silence_timeout_s"]
        self._reconciler = Reconciler(self._client, link, self._name, lease_s, fetcher)
        await self._reconciler.wait_until_current()

    def check_may_serve(self, request: Request) -> None:
        self._reconciler.check_may_serve(request.weight_serial)

    async def __del__(self) -> None:  # type: ignore[override]
        super().__del__()
        if hasattr(self, "_reconciler"):
            await self._reconciler.stop()
