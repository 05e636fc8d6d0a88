"""Communication among the ranks of one model: NCCL on GPUs, gloo on CPUs."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, Self

import psutil
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import AllgatherOptions

LOOPBACK = "127.0.0.1"

_START_TIMEOUT = timedelta(minutes=30)  # ranks load their weights at different speeds
_ABORT_POLL = timedelta(seconds=0.25)
# Or torch's own watchdogs would answer a lost rank by ending the caller's process.
_LEAVE_FAULTS_TO_US = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "TORCH_NCCL_ENABLE_MONITORING": "0"}
_ENVIRONMENT_LOCK = threading.Lock()


class Group:
    """Every rank must make the same calls in the same order. `Group()` is one rank on its own."""

    def __init__(
        self,
        rank: int = 0,
        size: int = 1,
        backend: Any = None,
        ordered: bool = False,
        num_hosts: int = 1,
    ) -> None:
        """If `ordered`, every element of a sum is added up in the order of the ranks.

        Each of `num_hosts` machines has equally many ranks, and they are consecutive.
        """
        self.rank = rank
        self.size = size
        self.num_hosts = num_hosts
        self.local_size = size // num_hosts
        self.local_rank = rank % self.local_size
        self.aborted = False
        self.num_collectives = 0
        self.on_abort: Callable[[], None] | None = None  # it must free the graphs
        self._backend = backend
        self._ordered = ordered
        self._abort_lock = threading.Lock()
        self._aborting: threading.Thread | None = None

    @classmethod
    def connect(
        cls,
        store: dist.Store,
        rank: int,
        size: int,
        device: torch.device,
        *,
        ordered: bool,
        num_hosts: int,
        address: str,
    ) -> Self:
        """This rank listens on `address`.

        It leaves torch's default process group alone, since the caller's program may use it.
        """
        if device.type != "cuda":
            return cls(rank, size, _connect_gloo(store, rank, size, address), ordered, num_hosts)
        group = cls(rank, size, _connect_nccl(store, rank, size, address), ordered, num_hosts)
        # NCCL connects in its first collective, and no abort can end that one.
        with torch.cuda.device(device):
            group.broadcast(torch.zeros(1, device=device))
        return group

    def set_timeout(self, seconds: float) -> None:
        self._backend._set_default_timeout(timedelta(seconds=seconds))

    def sum(self, x: Tensor) -> Tensor:
        """All-reduce. It may overwrite `x`."""
        if self.size == 1:
            return x
        # A ring starts each piece of a tensor at another rank. With two, the order cannot matter.
        if self._ordered and self.size > 2:
            first, *others = self.gather(x)
            total = first.float()
            for part in others:
                total += part
            return total.to(x.dtype)
        x = x.contiguous()
        self._run(self._backend.allreduce, dist.AllreduceOptions(), [x])
        return x

    def gather(self, x: Tensor) -> list[Tensor]:
        """All-gather: every rank's `x`, in order."""
        if self.size == 1:
            return [x]
        parts = list(x.new_empty((self.size, *x.shape)))
        self._run(self._backend.allgather, AllgatherOptions(), [parts], [x.contiguous()])
        return parts

    def broadcast(self, x: Tensor) -> None:
        """Overwrite `x` with rank 0's."""
        if self.size > 1:
            self._run(self._backend.broadcast, dist.BroadcastOptions(), [x])

    def check(self) -> None:
        """After an abort, pending collectives end with garbage. So call this before reading one."""
        if self.aborted:
            raise RuntimeError("a rank was lost")

    def abort(self) -> None:
        """Thread-safe, and it does not wait.

        NCCL's abort first ends the pending collectives. Then it waits until every CUDA graph that
        has captured one is freed, and a new collective would wait behind it.
        """
        with self._abort_lock:
            if self._backend is None or self.aborted:
                return
            self.aborted = True
            self._aborting = threading.Thread(target=self._backend.abort, daemon=True)
            self._aborting.start()
        if self.on_abort is not None:
            self.on_abort()
            self.on_abort = None  # it refers to what refers to this group

    def wait_for_abort(self, timeout: float) -> bool:
        """Whether it has ended."""
        if self._aborting is None:
            return True
        self._aborting.join(timeout)
        return not self._aborting.is_alive()

    def _run(self, collective: Callable[..., Any], options: Any, *tensors: Any) -> None:
        self.check()
        options.asyncOp = False  # NCCL then runs on the current stream, and the host goes on
        work = collective(*tensors, options)
        if work is not None:
            if self.num_hosts > 1 and tensors[-1][0].is_cpu:
                self._wait_unless_aborted(work)
            work.wait()
        self.num_collectives += 1

    def _wait_unless_aborted(self, work: Any) -> None:
        """gloo gives up only when a socket closes, and a lost machine closes none."""
        while not work.is_completed():
            self.check()
            with suppress(RuntimeError):  # a timeout; any other error is raised again later
                work.wait(_ABORT_POLL)


def _connect_nccl(store: dist.Store, rank: int, size: int, address: str) -> Any:
    interface = _interface_with(address)
    if interface is not None:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")  # exactly that name
    options: Any = dist.ProcessGroupNCCL.Options()
    options._timeout = _START_TIMEOUT
    with _ENVIRONMENT_LOCK, _environment(_LEAVE_FAULTS_TO_US):  # for this group alone
        return dist.ProcessGroupNCCL(store, rank, size, options)


def _connect_gloo(store: dist.Store, rank: int, size: int, address: str) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._timeout = _START_TIMEOUT
    options._devices = [gloo.create_device(hostname=address)]
    return gloo(store, rank, size, options)


def _interface_with(address: str) -> str | None:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return str(name)
    return None


@contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    earlier = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(earlier)
