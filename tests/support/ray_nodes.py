"""A real Ray of several local nodes, and ways to look at what runs on it."""

import time
import urllib.request
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

import psutil
import ray
from prometheus_client.parser import text_string_to_metric_families
from ray import serve
from ray.cluster_utils import Cluster

from octavo.bench.server import free_port
from octavo.cluster.application import build_app
from octavo.cluster.local.embedded_ray import ending_new_processes, quiet_environment

ENGINE = "octavo.replicas.process.main"
_SMALL = {"object_store_memory": 100 * 2**20, "include_log_monitor": False}


class LocalCluster:
    """Its head has four CPUs and one logical GPU, so two ranks with GPUs need another node."""

    def __init__(self):
        dashboard_port = free_port()
        head = {
            "num_cpus": 4,
            "num_gpus": 1,
            "include_dashboard": True,  # for the Jobs API
            "dashboard_host": "127.0.0.1",
            "dashboard_port": dashboard_port,
            "no_monitor": True,
            # A killed node refuses five checks at once. A slow one still has 10 s for each.
            "_system_config": {"health_check_period_ms": 500},
        }
        self.nodes = Cluster(True, head_node_args=head | _SMALL)
        self.address = self.nodes.address
        self.jobs_address = f"http://127.0.0.1:{dashboard_port}"

    @cached_property
    def port(self):
        """Of Serve, which starts when this is first read."""
        return start_serve()

    @contextmanager
    def application(self, args):
        """Yields the port."""
        port = self.port
        try:
            serve.run(build_app(args), name="octavo")
            yield port
        finally:
            serve.delete("octavo")

    @contextmanager
    def node(self, **resources):
        """On leaving, Ray no longer counts the node's resources."""
        node = self.nodes.add_node(**resources, **_SMALL)
        try:
            yield node
        finally:
            if node in self.nodes.worker_nodes:
                self.kill(node)
            while any(each["Alive"] for each in ray.nodes() if each["NodeID"] == node.node_id):
                time.sleep(0.2)

    def kill(self, node):
        self.nodes.remove_node(node, allow_graceful=False)

    def logs(self):
        paths = Path(self.nodes.head_node.get_logs_dir_path()).rglob("*.*")
        return "".join(path.read_text(errors="replace") for path in paths if path.is_file())


@contextmanager
def running_ray():
    with quiet_environment(), ending_new_processes() as before_shutdown:
        cluster = LocalCluster()
        try:
            ray.init(cluster.address, log_to_driver=False)
            yield cluster
        finally:
            before_shutdown()
            serve.context._set_global_client(None)
            ray.shutdown()
            cluster.nodes.shutdown()


def start_serve():
    """Returns its port."""
    port = free_port()
    serve.start("HeadOnly", http_options={"host": "127.0.0.1", "port": port})
    return port


def processes(module):
    """The processes that Ray's actors started to run `module`, oldest first."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if module in process.cmdline() and _is_under_ray(process):
                found.append(process)
    return sorted(found, key=psutil.Process.create_time)


def _is_under_ray(process):
    return any(parent.name() == "raylet" for parent in process.parents())


@contextmanager
def suspended(processes):
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.resume()


def metrics_text(port):
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as response:
        return response.read().decode()


def metric(port, name, **labels):
    """The sum over the samples that have `labels`."""
    return sum(
        sample.value
        for family in text_string_to_metric_families(metrics_text(port))
        for sample in family.samples
        if sample.name == f"octavo:{name}" and sample.labels.items() >= labels.items()
    )
