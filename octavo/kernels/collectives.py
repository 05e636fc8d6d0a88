"""Communication among the ranks of one model: NCCL on GPUs, gloo on CPUs."""

import os
import threading
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

_START_TIMEOUT = timedelta(minutes=30)  # ranks load their weights at different speeds


class Group:
    """Every rank must make the same calls in the same order. `Group()` is one rank on its own."""

    def __init__(self, rank: int = 0, size: int = 1, backend: Any = None) -> None:
        self.rank = rank
        self.size = size
        self.aborted = False
        self._backend = backend
        self._aborting = threading.Lock()

    @classmethod
    def connect(cls, rendezvous_file: str, rank: int, size: int, device: torch.device) -> Self:
        """Leaves torch's default process group alone, since the caller's program may use it."""
        store = dist.FileStore(rendezvous_file, size)
        options: Any
        if device.type == "cuda":
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")  # all ranks are on one machine
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = _START_TIMEOUT
            return cls(rank, size, dist.ProcessGroupNCCL(store, rank, size, options))
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._timeout = _START_TIMEOUT
        options._devices = [gloo.create_device(hostname="127.0.0.1")]
        return cls(rank, size, gloo(store, rank, size, options))

    def set_timeout(self, seconds: float) -> None:
        self._backend._set_default_timeout(timedelta(seconds=seconds))

    def sum(self, x: Tensor) -> Tensor:
        """All-reduce. It may overwrite `x`."""
        if self.size > 1:
            x = x.contiguous()
            self._backend.allreduce([x]).wait()  # on a GPU, the stream waits and the host goes on
        return x

    def gather(self, x: Tensor) -> list[Tensor]:
        """All-gather: every rank's `x`, in order."""
        if self.size == 1:
            return [x]
        parts = list(x.new_empty((self.size, *x.shape)))
        self._backend.allgather([parts], [x.contiguous()]).wait()
        return parts

    def broadcast(self, x: Tensor) -> None:
        """Overwrite `x` with rank 0's."""
        if self.size > 1:
            self._backend.broadcast([x]).wait()

    def abort(self) -> None:
        """Thread-safe. Pending collectives then return garbage, so check `aborted` after them."""
        with self._aborting:
            if self._backend is not None and not self.aborted:
                self.aborted = True
                self._backend.abort()
