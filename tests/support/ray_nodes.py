"""A real Ray of several local nodes, and ways to look at what runs on it."""

import os
import urllib.request
from contextlib import contextmanager, suppress

import psutil
import ray
from prometheus_client.parser import text_string_to_metric_families
from ray import serve
from ray.cluster_utils import Cluster

from octavo.cluster.local.embedded_ray import ending_new_processes, quiet_environment
from tests.support.local_server import free_port

SMALL = {"object_store_memory": 100 * 2**20}


@contextmanager
def ray_nodes(**head):
    """Yields the cluster, whose head has no resources."""
    with quiet_environment(), ending_new_processes() as before_shutdown:
        options = {"num_cpus": 0, "include_dashboard": False, **SMALL, **head}
        cluster = Cluster(True, head_node_args=options)
        try:
            ray.init(cluster.address, log_to_driver=False)
            yield cluster
        finally:
            before_shutdown()
            serve.context._set_global_client(None)
            ray.shutdown()
            cluster.shutdown()


def start_serve():
    """Returns its port."""
    port = free_port()
    serve.start("HeadOnly", http_options={"host": "127.0.0.1", "port": port})
    return port


def processes(module):
    """This test run's processes that run `module`, oldest first; not those of other fixtures."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if module in process.cmdline() and process.ppid() != os.getpid():
                found.append(process)
    return sorted(found, key=psutil.Process.create_time)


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
