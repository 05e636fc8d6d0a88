"""What compiled code does to a run of values in whole vectors."""

from typing import Any

from numba import types
from numba.extending import intrinsic

from octavo.kernels.cpu import vectors
from octavo.kernels.cpu.jit import Pointer, helper
from octavo.kernels.cpu.vectors import INT32, LANES


@helper
def padded(size: int) -> int:
    return (size + LANES - 1) // LANES * LANES


@helper
def vector_sum(values: Pointer, count: int) -> float:
    """A vectorised float32 sum, whose order is the same on every machine."""
    whole = count - count % LANES
    result: float = _sum_of_vectors(values, whole // LANES)
    for i in range(whole, count):
        result += values[i]
    return result


@intrinsic
def _sum_of_vectors(_: Any, values: Any, count: Any) -> Any:
    def build(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.extract_element(vectors.total(builder, *args), INT32(0))

    return types.float32(values, types.intp), build


@intrinsic
def copy_vector(_: Any, target: Any, source: Any) -> Any:
    def build(context: Any, builder: Any, __: Any, args: Any) -> None:
        vector = vectors.load(builder, args[1], context.get_data_type(source.dtype))
        vectors.store(builder, vector, args[0])

    return types.void(target, source), build


@intrinsic
def scale_vector(_: Any, values: Any, factor: Any) -> Any:
    def build(_: Any, builder: Any, __: Any, args: Any) -> None:
        vector = vectors.load(builder, args[0], args[1].type)
        vectors.store(builder, builder.fmul(vector, vectors.broadcast(builder, args[1])), args[0])

    return types.void(values, types.float32), build


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Into the second level of cache."""

    def build(_: Any, builder: Any, __: Any, args: Any) -> None:
        vectors.prefetch(builder, args[0], to_first_level=False)

    return types.void(address), build
