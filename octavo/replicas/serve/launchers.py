"""Ray actors that start an engine's ranks on the other nodes of its placement group.

They are called once per start. Steps go over the engine's own links.
"""

from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from octavo.engine.config import EngineConfig
from octavo.engine.ranks.hosts import Hosts, RemoteHost
from octavo.engine.ranks.launcher import Launcher
from octavo.replicas.serve.placement import Placement, sharing_host_memory

_LAUNCH_TIMEOUT_S = 60  # a rank that is stuck in a GPU's driver may never end


class NodeLauncher:
    """Its ranks inherit its GPUs and its share of the cores."""

    def __init__(self, config: EngineConfig, placement: Placement, timeout_s: float) -> None:
        self._config = sharing_host_memory(config, placement.cpus)
        self._num_ranks = config.tensor_parallel_size // placement.num_nodes
        self._threads_per_rank = max(1, placement.cpus // self._num_ranks)
        self._timeout_s = timeout_s
        self._launcher: Launcher | None = None

    def launch(self) -> RemoteHost:
        if self._launcher is not None:
            self._launcher.close()
        address = ray.util.get_node_ip_address()
        launcher = Launcher(address, self._num_ranks, self._threads_per_rank, self._timeout_s)
        self._launcher = launcher
        share = self._config.cpu_memory_utilization
        return RemoteHost(address, launcher.port, launcher.secret, share)

    def ping(self) -> None:
        pass


class OtherNodes:
    """For the actor in the first bundle. It owns the launchers, so they end when it does."""

    def __init__(
        self, config: EngineConfig, placement: Placement, silence_timeout_s: float
    ) -> None:
        """Returns once every launcher runs."""
        self._silence_timeout_s = silence_timeout_s
        group = ray.util.get_current_placement_group()
        assert group is not None
        actor_class: Any = ray.remote(NodeLauncher)
        self._launchers = [
            actor_class.options(
                num_cpus=placement.cpus,
                num_gpus=placement.gpus,
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, bundle_index),
            ).remote(config, placement, silence_timeout_s)
            for bundle_index in range(1, placement.num_nodes)
        ]
        ray.get([launcher.ping.remote() for launcher in self._launchers])

    def launch(self) -> Hosts:
        """For one start of the engine. It ends the ranks of the last."""
        launches = [launcher.launch.remote() for launcher in self._launchers]
        others = ray.get(launches, timeout=_LAUNCH_TIMEOUT_S)
        return Hosts(ray.util.get_node_ip_address(), others, self._silence_timeout_s)

    def are_reachable(self) -> bool:
        """Ray itself takes about a minute to miss a node that is cut off."""
        pings = [launcher.ping.remote() for launcher in self._launchers]
        try:
            ray.get(pings, timeout=self._silence_timeout_s)
        except ray.exceptions.RayError:
            return False
        return True
