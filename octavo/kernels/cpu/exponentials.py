"""Softmax and sigmoid in whole vectors. LLVM's own would use half of AVX-512's width."""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.polynomial import Chebyshev, Polynomial

from octavo.kernels.cpu import vectors
from octavo.kernels.cpu.vectors import FLOATS, INT32, INT64, LANES, WORDS, splat

_LOWEST = -100.0  # smaller powers of two are 0, so that their products are never denormal
_ROUNDER = 1.5 * 2**23 + 127  # adding it leaves a rounded, biased exponent in the low bits
_SERIES = Chebyshev.interpolate(np.exp2, 5, domain=(-0.5, 0.5))
_COEFFICIENTS = [round(float(each), 10) for each in _SERIES.convert(kind=Polynomial).coef]


@intrinsic
def raised_peak(_: Any, scores: Any, num_vectors: Any, peak: Any) -> Any:
    """The greatest of `peak` and the scores. It ignores NaN, which `exponentiate` passes on."""

    def build(_: Any, builder: Any, __: Any, args: Any) -> Any:
        peaks = vectors.broadcast(builder, args[2])
        best = cgutils.alloca_once_value(builder, peaks)
        with cgutils.for_range(builder, args[1]) as loop:
            vector = vectors.load(builder, _vector_at(builder, args[0], loop.index), FLOATS.element)
            builder.store(_greater(builder, vector, builder.load(best)), best)
        is_higher = builder.fcmp_ordered(">", builder.load(best), peaks)
        is_raised = cgutils.is_not_null(builder, builder.bitcast(is_higher, ir.IntType(LANES)))
        with builder.if_then(is_raised, likely=False):
            result = builder.load(best)
            for partners in vectors.BUTTERFLY:
                result = _greater(builder, builder.shuffle_vector(result, result, partners), result)
            builder.store(result, best)
        return builder.extract_element(builder.load(best), INT32(0))

    return types.float32(scores, types.intp, types.float32), build


@intrinsic
def exponentiate(
    _: Any, weights: Any, scores: Any, num_vectors: Any, peak: Any, scale: Any, totals: Any
) -> Any:
    """weights = exp(scale * (scores - peak)), which is also added to the `LANES` totals."""

    def build(_: Any, builder: Any, __: Any, args: Any) -> None:
        peaks = vectors.broadcast(builder, args[3])
        factor = builder.fmul(vectors.broadcast(builder, args[4]), splat(FLOATS, math.log2(math.e)))
        total = cgutils.alloca_once_value(builder, vectors.load(builder, args[5], FLOATS.element))
        with cgutils.for_range(builder, args[2]) as loop:
            vector = vectors.load(builder, _vector_at(builder, args[1], loop.index), FLOATS.element)
            powers = _exp2(builder, builder.fmul(builder.fsub(vector, peaks), factor))
            builder.store(builder.fadd(builder.load(total), powers), total)
            narrowed = vectors.narrowed(builder, powers, weights.dtype)
            vectors.store(builder, narrowed, _vector_at(builder, args[0], loop.index))
        vectors.store(builder, builder.load(total), args[5])

    return types.void(weights, scores, types.intp, types.float32, types.float32, totals), build


@intrinsic
def times_sigmoid(_: Any, values: Any, linear: Any, cubic: Any) -> Any:
    """x * sigmoid(linear * x + cubic * x^3) for `LANES` values, in place."""

    def build(_: Any, builder: Any, __: Any, args: Any) -> None:
        x = vectors.load(builder, args[0], FLOATS.element)
        linears, cubics = (vectors.broadcast(builder, each) for each in args[1:])
        slope = vectors.multiply_add(builder, builder.fmul(x, x), cubics, linears)
        exponent = builder.fmul(builder.fmul(x, splat(FLOATS, -math.log2(math.e))), slope)
        exponent = builder.fneg(_greater(builder, builder.fneg(exponent), splat(FLOATS, _LOWEST)))
        inverse = builder.fadd(_exp2(builder, exponent), splat(FLOATS, 1))
        vectors.store(builder, builder.fdiv(x, inverse), args[0])

    return types.void(values, types.float32, types.float32), build


def _exp2(builder: Any, x: Any) -> Any:
    """To 2 ulp, for x < 128. 2^x = 2^n * 2^r, and 2^r is a polynomial."""
    biased = builder.fadd(x, splat(FLOATS, _ROUNDER))
    r = builder.fsub(x, builder.fsub(biased, splat(FLOATS, _ROUNDER)))
    series = splat(FLOATS, _COEFFICIENTS[-1])
    for coefficient in reversed(_COEFFICIENTS[:-1]):
        series = vectors.multiply_add(builder, series, r, splat(FLOATS, coefficient))
    exponent = builder.shl(builder.bitcast(biased, WORDS), splat(WORDS, 23))
    is_tiny = builder.fcmp_ordered("<", x, splat(FLOATS, _LOWEST))
    power = builder.fmul(series, builder.bitcast(exponent, FLOATS))
    return builder.select(is_tiny, FLOATS(None), power)


def _greater(builder: Any, a: Any, b: Any) -> Any:
    """`b` if `a` is NaN."""
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _vector_at(builder: Any, base: Any, index: Any) -> Any:
    return builder.gep(base, [builder.mul(index, INT64(LANES))])
