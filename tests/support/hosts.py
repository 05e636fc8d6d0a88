"""A real Ray cluster whose nodes are network namespaces, joined by a bridge that leads nowhere."""

import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from tempfile import TemporaryDirectory

from octavo.cluster.local.embedded_ray import quiet_environment

# The new process namespace ends everything in it, however its first process ends.
ISOLATED = "unshare --map-root-user --net --pid --fork --kill-child --mount-proc".split()
HEAD = "10.99.0.1"
ADDRESS = f"{HEAD}:6379"


def why_impossible():
    """None if this machine lets a test make namespaces and links."""
    script = """ip link add name bridge0 type bridge
        ip link add name link2 type veth peer name eth0
        nsenter --net=/proc/1/ns/net true"""
    try:
        trial = subprocess.run([*ISOLATED, "sh", "-ec", script], capture_output=True, text=True)
    except FileNotFoundError as error:
        return str(error)
    return trial.stderr.strip() if trial.returncode else None


@dataclass
class Host:
    link: str
    ray: subprocess.Popen

    def cut_off(self):
        _ip(f"link set {self.link} down")


@contextmanager
def hosts(count):
    """Starts the head here, and yields the workers. Each has one CPU. Only under `ISOLATED`."""
    assert os.getpid() == 1
    _ip("link set lo up")
    _ip("link add name bridge0 type bridge")
    _ip(f"address add {HEAD}/24 dev bridge0")
    _ip("link set bridge0 up")
    with quiet_environment(), TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        del os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]  # it holds Ray to loopback
        # Ray notes its address there, and `--address auto` must find no other cluster's.
        os.environ["RAY_TMPDIR"] = folder
        os.environ["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"] = "630"  # as in configs/kuberay.yaml
        head = _ray_start(HEAD, "--head --num-cpus=1 --include-dashboard=false")
        subprocess.run(head, check=True)
        yield [_start_worker(number, folder) for number in range(2, 2 + count)]


def _start_worker(number, folder):
    link, address = f"link{number}", f"10.99.0.{number}"
    holding = ["unshare", "--net", "sh", "-c", "echo; exec sleep infinity"]
    holder = subprocess.Popen(holding, stdout=subprocess.PIPE)
    holder.stdout.readline()  # the namespace exists
    inside = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]
    _ip(f"link add name {link} type veth peer name eth0 netns {holder.pid}")
    _ip(f"link set {link} master bridge0 up")
    for command in ("link set lo up", f"address add {address}/24 dev eth0", "link set eth0 up"):
        _ip(command, inside)
    # In one folder, nodes that start together would pick the same names for their sockets.
    flags = f"--address={ADDRESS} --temp-dir={folder}/{number} --num-cpus=1 --block"
    start = _ray_start(address, flags)
    return Host(link, subprocess.Popen([*inside, *start]))


def _ray_start(address, flags):
    small = f"--node-ip-address={address} --num-gpus=0 --object-store-memory={100 * 2**20}"
    small += " --include-log-monitor=false"
    return [sys.executable, "-m", "ray.scripts.scripts", "start", *small.split(), *flags.split()]


def _ip(command, inside=()):
    subprocess.run([*inside, "ip", *command.split()], check=True)
