"""Stands in for `torch.cuda` and for Triton's launcher, and counts what is asked of them."""

import weakref
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from triton.runtime.interpreter import InterpretedFunction

from tests.support.simulated_cuda.calls import Calls
from tests.support.simulated_cuda.hardware import (
    Block,
    Device,
    Event,
    Graph,
    Pool,
    SimulatedCudaError,
    caller,
)
from tests.support.simulated_cuda.operations import Operations
from tests.support.simulated_cuda.tensors import HOST, meta, plain_torch, tensors_in

_ALIGNMENT = 512  # torch's


@dataclass
class Counts:
    stalls: Counter = field(default_factory=Counter)  # waits for the whole queue, by their cause
    event_waits: int = 0
    launches: Counter = field(default_factory=Counter)  # of "torch", "triton" and "graph"
    compiled: list = field(default_factory=list)  # a kernel's name, for each new variant
    captures: int = 0


class SimulatedCuda:
    def __init__(self, capacity=2**30):
        self.counts = Counts()
        self.placement = None  # the `device=` of the torch call in progress
        self._devices = [Device(capacity), Device(capacity)]
        self._current = 0
        self._blocks = {}  # by address
        self._variants = set()
        self.is_dry = False

    @contextmanager
    def installed(self):
        """For this thread. Its tensors keep their values from one such block to the next."""
        interpret = InterpretedFunction.run

        def launch(kernel, *args, grid, warmup, **keywords):
            self._check_launch(kernel, args, keywords)
            work = partial(interpret, kernel, grid=grid, warmup=warmup)
            self.enqueue("cuda", work, args, keywords, kind="triton")

        with (
            patch.multiple(torch.cuda, **self._cuda_functions()),
            patch.object(torch, "Generator", _generator_class(self)),
            patch.object(InterpretedFunction, "run", launch),
            Calls(self),
            Operations(self),
        ):
            yield self

    @contextmanager
    def dry_run(self):
        """Launches are checked and counted, and take their memory, but they compute nothing."""
        self.is_dry = True
        try:
            yield
        finally:
            self.is_dry = False

    def count_afresh(self):
        self.counts = Counts()
        return self.counts

    def resolve(self, device):
        device = torch.device(device)
        is_unnumbered = device.type == "cuda" and device.index is None
        return torch.device("cuda", self._current) if is_unnumbered else device

    def device(self, name="cuda"):
        return self._devices[self.resolve(name).index]

    def block_of(self, tensor):
        with plain_torch():
            return self._blocks.get(tensor.untyped_storage().data_ptr())

    def device_of(self, tensor):
        block = self.block_of(tensor)
        return HOST if block is None else block.device

    def allocate(self, like, device):
        """An unwritten tensor on a device, or in pinned memory."""
        with plain_torch():
            size = (meta(like).untyped_storage().nbytes() // _ALIGNMENT + 1) * _ALIGNMENT
            pool = Pool() if device == HOST else self.device(device).take(size)
            data = torch.full((size,), 0xFF, dtype=torch.uint8)
            # The caller's storage is a second one over these bytes: queued work must not keep it.
            storage = torch.from_numpy(data.numpy()).untyped_storage()
            self._blocks[data.data_ptr()] = Block(data.untyped_storage(), device, pool)
            weakref.finalize(storage, self._free, data.data_ptr(), size)
            return torch.empty(0, dtype=like.dtype).set_(storage, 0, like.shape, like.stride())

    def enqueue(self, name, function, args, keywords, kind="torch"):
        device = self.device(name)
        blocks = set()

        def bind(tensor):
            block = self.block_of(tensor)
            if block is None:
                return tensor.clone()  # a host scalar goes by value
            blocks.add(block)
            layout = (tensor.storage_offset(), tensor.shape, tensor.stride())
            return torch.empty(0, dtype=tensor.dtype).set_(block.storage, *layout)

        with plain_torch():
            args, keywords = tree_map_only(Tensor, bind, (args, keywords))
        work = partial(function, *args, **keywords)
        if device.capturing:
            device.capturing.work.append(work)
            device.capturing.blocks |= blocks
            return
        self.counts.launches[kind] += 1
        device.queue.append(_do_nothing if self.is_dry else work)
        for block in blocks:
            block.last_use = device.mark()

    def synchronize(self, cause, name="cuda"):
        device = self.device(name)
        if device.capturing:
            raise SimulatedCudaError(f"the host waits during a graph capture, for {cause}")
        self.counts.stalls[f"{cause} in {caller()}"] += 1
        device.mark().reach()

    def check_host_access(self, tensor, access):
        block = self.block_of(tensor)
        if block is not None and block.last_use is not None and not block.last_use.is_passed:
            raise SimulatedCudaError(f"pinned memory is {access} before its copy has finished")

    def _cuda_functions(self):
        device = self.device
        return {
            "device_count": lambda: len(self._devices),
            "get_device_capability": lambda device=None: (0, 0),  # which has no table of tiles
            "device": self._selected,
            "synchronize": lambda: self.synchronize("synchronize()"),
            "Event": partial(Event, self),
            "Stream": object,
            "CUDAGraph": partial(Graph, self),
            "graph": Graph.capture,
            "graph_pool_handle": Pool,
            "empty_cache": lambda: device().empty_cache(),
            "memory_allocated": lambda: device().pool.used,
            "memory_reserved": lambda: device().reserved,
            "max_memory_reserved": lambda: device().peak,
            "reset_peak_memory_stats": lambda: setattr(device(), "peak", device().reserved),
            "mem_get_info": lambda: (device().capacity - device().reserved, device().capacity),
        }

    def _free(self, address, size):
        block = self._blocks.pop(address)
        block.is_freed = True
        block.pool.used -= size

    @contextmanager
    def _selected(self, device):
        before = self._current
        self._current = self.resolve(device).index
        try:
            yield
        finally:
            self._current = before

    def _check_launch(self, kernel, args, keywords):
        """Triton launches on the current device, wherever its arguments are."""
        current = self.resolve("cuda")
        name = kernel.fn.__name__
        for tensor in tensors_in(args, keywords):
            device = self.device_of(tensor)
            if device != current:
                raise SimulatedCudaError(f"{name} runs on {current} with a tensor on {device}")
        values = dict(zip(kernel.arg_names, args, strict=False)) | keywords
        with plain_torch():
            variant = (name, *(_specialised(kernel, *item) for item in values.items()))
        if variant in self._variants:
            return
        if self.device().capturing:
            raise SimulatedCudaError(f"{name} is compiled during a graph capture")
        self._variants.add(variant)
        self.counts.compiled.append(name)


def _do_nothing():
    pass


def _generator_class(gpu):
    class Generator(torch.Generator):
        """Gives the CPU's numbers, so that random weights can be compared."""

        def __new__(cls, device=HOST):
            return super().__new__(cls)

        def __init__(self, device=HOST):
            self._device = gpu.resolve(device)

        @property
        def device(self):
            return self._device

    return Generator


def _specialised(kernel, name, value):
    """What Triton compiles in: constants, types, whether an integer is 1, and alignment to 16."""
    if name not in kernel.arg_names or "constexpr" in str(kernel.fn.__annotations__.get(name)):
        return value
    is_exempt = name in (kernel.kwargs.get("do_not_specialize") or ())
    if isinstance(value, Tensor):
        return value.dtype, is_exempt or value.data_ptr() % 16 == 0
    if type(value) is int and not is_exempt:
        return 1 if value == 1 else (int, value % 16 == 0)
    return type(value)
