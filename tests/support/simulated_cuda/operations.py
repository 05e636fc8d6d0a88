"""Gives each of torch's operations on a device its unwritten results at once, and queues it."""

from functools import partial

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from tests.support.simulated_cuda.hardware import SimulatedCudaError
from tests.support.simulated_cuda.tensors import HOST, meta, tensors_in

aten = torch.ops.aten
_INDEXING = (aten.index.Tensor, aten.index_put_.default, aten.index_put.default)
_VALUE_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Operations(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        gpu = self._gpu
        keywords = kwargs or {}
        if operation is aten.copy_.default:
            return self._copy(*args, **keywords)
        tensors = tensors_in(args, keywords)
        devices = {gpu.placement or HOST, *map(gpu.device_of, tensors)} - {HOST}
        if not devices or gpu.placement == HOST:
            return operation(*args, **keywords)
        with self:  # in inference mode, `item`, `reshape` and their like arrive whole
            if operation is aten.mm.dtype:  # which has no CPU kernel
                return args[0].to(args[2]) @ args[1].to(args[2])
            result = operation.decompose(*args, **keywords)
        if result is not NotImplemented:
            return result
        if operation.is_view or torch.Tag.inplace_view in operation.tags:
            return operation(*args, **keywords)

        device = devices.pop()
        on_host = [tensor for tensor in tensors if gpu.device_of(tensor) == HOST]
        indices = tensors_in(args[1]) if operation in _INDEXING else []
        strays = [x for x in on_host if x.dim() and not any(x is index for index in indices)]
        if devices or strays:
            other = devices.pop() if devices else HOST
            raise SimulatedCudaError(f"{operation} mixes {device} and {other}")
        if operation in _INDEXING:  # host operands are copied over, and a mask calls `nonzero`
            waits = on_host or any(index.dtype == torch.bool for index in indices)
        else:
            waits = _VALUE_DEPENDENT.intersection(operation.tags)
        if waits:
            gpu.synchronize(operation, device)
        elif torch.Tag.nondeterministic_seeded in operation.tags:
            gpu.device(device).mark().reach()  # the generator may be seeded again meanwhile
        else:
            return self._later(device, operation, args, keywords)
        return self._now(device, operation, args, keywords)

    def _now(self, device, operation, args, keywords):
        gpu = self._gpu

        def on_device(result):
            return result if gpu.block_of(result) else gpu.allocate(result, device).copy_(result)

        return tree_map_only(Tensor, on_device, operation(*args, **keywords))

    def _later(self, device, operation, args, keywords):
        gpu = self._gpu
        if operation._schema.is_mutable:
            gpu.enqueue(device, operation, args, keywords)
            return keywords.get("out", args[0])
        placed = keywords | {"device": "meta"} if "device" in keywords else keywords
        meta_args, meta_keywords = tree_map_only(Tensor, meta, (args, placed))
        shapes = operation(*meta_args, **meta_keywords)
        results = tree_map_only(Tensor, partial(gpu.allocate, device=device), shapes)

        def compute(outputs, *args, **keywords):
            values = tensors_in(operation(*args, **keywords))
            for output, value in zip(outputs, values, strict=True):
                output.copy_(value)

        if "empty" not in operation.__name__:
            gpu.enqueue(device, compute, (tensors_in(results), *args), keywords)
        return results

    def _copy(self, target, source, non_blocking=False):
        gpu = self._gpu
        to = gpu.device_of(target)
        devices = {to, gpu.device_of(source)} - {HOST}
        is_within_device = len(devices) == 1 and to == gpu.device_of(source)
        is_pinned = gpu.block_of(target) and gpu.block_of(source)
        if is_within_device or (non_blocking and is_pinned and len(devices) == 1):
            gpu.enqueue(devices.pop(), Tensor.copy_, (target, source), {})
            return target
        for device in devices:
            gpu.synchronize(f"a blocking copy to {to.type}", device)
        gpu.check_host_access(target, "overwritten")
        gpu.check_host_access(source, "read")
        return target.copy_(source)
