"""One device's memory and queue of work, and the events and graphs that refer to them."""

import traceback
import weakref
from collections import deque
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch

from tests.support.simulated_cuda.tensors import plain_torch


class SimulatedCudaError(RuntimeError):
    """A real device would raise here, hang, or silently compute nonsense."""

    def __init__(self, problem):
        super().__init__(f"{problem}, in {caller()}")


def caller():
    """The innermost line of Octavo on the stack."""
    for frame, line in traceback.walk_stack(None):
        if frame.f_globals.get("__name__", "").startswith("octavo."):
            return f"{Path(frame.f_code.co_filename).name}:{line}"
    return "the test"


@dataclass(eq=False)
class Pool:
    """As in torch's allocator, freed memory stays reserved."""

    used: int = 0
    reserved: int = 0


@dataclass(eq=False)
class Device:
    capacity: int
    pool: Pool = field(default_factory=Pool)
    graph_pools: weakref.WeakSet = field(default_factory=weakref.WeakSet)
    peak: int = 0
    queue: deque = field(default_factory=deque)
    num_done: int = 0
    capturing: "Graph | None" = None
    is_stuck: bool = False  # as in a collective that lacks a rank

    @property
    def reserved(self):
        return self.pool.reserved + sum(pool.reserved for pool in self.graph_pools)

    def empty_cache(self):
        self.pool.reserved = self.pool.used

    def take(self, size):
        """Returns the pool that the memory came from."""
        pool = self.capturing.pool if self.capturing else self.pool
        if pool.used + size - pool.reserved > self.capacity - self.reserved:
            self.empty_cache()
        free = self.capacity - self.reserved
        if pool.used + size - pool.reserved > free:
            raise torch.OutOfMemoryError(f"CUDA out of memory: {size} bytes, with {free} free")
        pool.used += size
        pool.reserved = max(pool.reserved, pool.used)
        self.peak = max(self.peak, self.reserved)
        return pool

    def mark(self):
        return Mark(self, self.num_done + len(self.queue))

    def run_until(self, position):
        if self.is_stuck:
            raise SimulatedCudaError("the host would wait for ever")
        with plain_torch(), torch.inference_mode():
            while self.num_done < position:
                self.num_done += 1
                work = self.queue.popleft()
                work()


@dataclass(frozen=True)
class Mark:
    """A place in a device's queue."""

    device: Device
    position: int

    @property
    def is_passed(self):
        return self.device.num_done >= self.position

    def reach(self):
        self.device.run_until(self.position)


@dataclass(eq=False)
class Block:
    """One allocation."""

    storage: torch.UntypedStorage
    device: torch.device  # the host, if this is pinned memory
    pool: Pool
    is_freed: bool = False
    last_use: Mark | None = None


class Event:
    def __init__(self, gpu):
        self._gpu = gpu
        self._mark = None

    def record(self):
        self._mark = self._gpu.device().mark()

    def synchronize(self):
        self._gpu.counts.event_waits += 1
        self._mark.reach()

    def query(self):
        """A host that polls is waiting too."""
        if not self._mark.device.is_stuck:
            self.synchronize()
        return self._mark.is_passed


class Graph:
    """Launches, with the addresses and the Python numbers that they had at capture."""

    def __init__(self, gpu):
        self._gpu = gpu
        self.work = []
        self.blocks = set()

    @contextmanager
    def capture(self, pool=None, stream=None, capture_error_mode="global"):
        self.pool = pool or Pool()
        self._device = self._gpu.device()
        self._gpu.counts.captures += 1
        self._gpu.synchronize("a graph capture")
        self._device.empty_cache()
        self._device.graph_pools.add(self.pool)
        self._device.capturing = self
        try:
            yield
        finally:
            self._device.capturing = None

    def replay(self):
        if any(block.is_freed and block.pool is not self.pool for block in self.blocks):
            raise SimulatedCudaError("a graph uses memory that was freed after its capture")
        self._gpu.counts.launches["graph"] += 1
        if not self._gpu.is_dry:
            self._device.queue.extend(self.work)
