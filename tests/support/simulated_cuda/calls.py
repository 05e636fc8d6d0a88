"""Python calls that name a device, ask for one, or read memory without an operation."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tests.support.simulated_cuda.hardware import SimulatedCudaError
from tests.support.simulated_cuda.tensors import HOST, dense_meta


class Calls(TorchFunctionMode):
    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_function__(self, function, types, args=(), kwargs=None):
        gpu = self._gpu
        keywords = dict(kwargs or {})
        if args and isinstance(args[0], Tensor) and args[0].is_meta:  # it is on no device
            return function(*args, **keywords)
        name = getattr(function, "__name__", "")
        if name == "__get__":  # a property
            name = function.__self__.__name__
        match name:
            case "device" if function is not torch.device:
                return gpu.device_of(args[0])
            case "is_cuda" | "is_cpu":
                return name == f"is_{gpu.device_of(args[0]).type}"
            case "to":
                return self._to(*args, **keywords)
            case "cpu" | "cuda":
                return self._to(args[0], name)
            case "pin_memory":
                return self._pinned(args[0])
            case "numpy" | "__array__":
                device = gpu.device_of(args[0])
                if device != HOST:
                    raise SimulatedCudaError(f"a tensor on {device} cannot become a NumPy array")
                gpu.check_host_access(args[0], "read")
            case "tolist" | "__repr__":
                args = (self._to(args[0], HOST),)
                gpu.check_host_access(args[0], "read")
        if keywords.pop("pin_memory", False):
            return self._pinned(function(*args, **keywords))
        if keywords.get("device") is None or torch.device(keywords["device"]).type == "meta":
            return function(*args, **keywords)
        return self._create(name, function, args, keywords)

    def _create(self, name, function, args, keywords):
        gpu = self._gpu
        target = gpu.resolve(keywords["device"])
        keywords["device"] = HOST
        if name in ("tensor", "as_tensor", "asarray"):
            return self._to(function(*args, **keywords), target)
        gpu.placement = target
        try:
            return function(*args, **keywords)
        finally:
            gpu.placement = None

    def _pinned(self, tensor):
        return self._gpu.allocate(dense_meta(tensor), HOST).copy_(tensor)

    def _to(self, tensor, *args, copy=False, **keywords):
        gpu = self._gpu
        target, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **keywords)
        if target is not None and target.type == "meta":
            return dense_meta(tensor, dtype or tensor.dtype)
        if args and isinstance(args[0], Tensor):
            target = gpu.device_of(args[0])
        source = gpu.device_of(tensor)
        target = gpu.resolve(target or source)
        dtype = dtype or tensor.dtype
        if target == source:
            return tensor.to(dtype, copy=copy)
        like = dense_meta(tensor, dtype)
        if target == HOST and not non_blocking:
            return torch.empty_like(like, device=HOST).copy_(tensor)
        return gpu.allocate(like, target).copy_(tensor, non_blocking)
