"""Float arithmetic that vectorises: half types handled as bits, and polynomials for exp, log and atan.

Numba has no half types, and calls the C library for each exp, which is ten times slower than this.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.extending import overload
from numpy import float32, int32, uint32
from numpy.polynomial import Chebyshev, Polynomial

from anchorkit.kernels.cpu.compiler import Array, fusing_inline, inline, loose_inline

ZERO, HALF, ONE = float32(0), float32(0.5), float32(1)


def fit(function: Callable[[Array], Array], degree: int, low: float, high: float) -> tuple[Any, ...]:
    """Return the float32 coefficients, highest first, of a polynomial that is near `function` on a range."""
    series = Chebyshev.interpolate(function, degree, domain=[low, high]).convert(kind=Polynomial)
    return tuple(series.coef[::-1].astype(float32))


# Each has a relative error under 2e-7.
_EXP2 = fit(np.exp2, 5, -0.5, 0.5)
_LOG1P_OVER_X = fit(lambda x: np.log1p(x) / x, 8, 0, 1)
_ATAN_OVER_X = fit(lambda square: np.arctan(square**0.5) / square**0.5, 8, 0, 1)
_LOG2_E = float32(math.log2(math.e))
_LN_2 = float32(math.log(2))
_RIGHT_ANGLE = float32(math.pi / 2)
_EXP_LIMIT = float32(87)
_ROUNDER = float32(1.5 * 2**23)  # added to a small number, leaves the nearest integer in the low bits


@inline
def bits_of(value: Any) -> Any:
    """Return a float32's bits as an int32."""
    return float32(value).view(int32)


@inline
def from_bits(bits: Any) -> Any:
    """Return the float32 that has these bits."""
    return int32(bits).view(float32)


@loose_inline
def exp(x: Any) -> Any:
    """Return eˣ for a float32 in [-87, 87]."""
    power = x * _LOG2_E
    whole = np.rint(power)
    c = _EXP2
    f = power - whole
    fraction = ((((c[0] * f + c[1]) * f + c[2]) * f + c[3]) * f + c[4]) * f + c[5]
    return fraction * from_bits((int32(whole) + 127) << 23)


@fusing_inline
def falling_exp(x: Any, limit: Any) -> Any:
    """Return e^−min(|x|, limit) in half the steps of `exp`. The limit is at most 80, and NaN counts as it."""
    x = from_bits(min(uint32(bits_of(x) | 0x80000000), uint32(bits_of(-limit))))
    shifted = x * _LOG2_E + _ROUNDER
    c = _EXP2
    f = x * _LOG2_E - (shifted - _ROUNDER)
    fraction = ((((c[0] * f + c[1]) * f + c[2]) * f + c[3]) * f + c[4]) * f + c[5]
    return from_bits(bits_of(fraction) + (bits_of(shifted) << 23))


@loose_inline
def log1p(x: Any) -> Any:
    """Return ln(1 + x) for a float32 in [0, 1]."""
    c = _LOG1P_OVER_X
    high = (((c[0] * x + c[1]) * x + c[2]) * x + c[3]) * x + c[4]
    return ((((high * x + c[5]) * x + c[6]) * x + c[7]) * x + c[8]) * x


@loose_inline
def log(x: Any) -> Any:
    """Return ln x for a finite float32 of 1 or more."""
    bits = bits_of(x)
    return float32(int32(bits >> 23) - 127) * _LN_2 + log1p(from_bits((bits & 0x7FFFFF) | (127 << 23)) - ONE)


@inline
def sigmoid(x: Any) -> Any:
    """Return σ(x) for a float32, or 0 for NaN."""
    live = x > -_EXP_LIMIT
    return (ONE if live else ZERO) / (ONE + exp((-x if x < _EXP_LIMIT else -_EXP_LIMIT) if live else ZERO))


@inline
def aspect_angle(width: Any, height: Any) -> Any:
    """Return atan(width / height), or 0 for a point."""
    across, down = abs(width), abs(height)
    shorter, longer = (down, across) if across > down else (across, down)
    ratio = shorter / longer if longer > 0 else ZERO
    c = _ATAN_OVER_X
    x = ratio * ratio
    high = (((c[0] * x + c[1]) * x + c[2]) * x + c[3]) * x + c[4]
    angle = ((((high * x + c[5]) * x + c[6]) * x + c[7]) * x + c[8]) * ratio
    angle = _RIGHT_ANGLE - angle if across > down else angle
    return -angle if (width < 0) != (height < 0) else angle


def load(values: Array, index: Any) -> Any:
    """Read a float32 from an array of float32, of bfloat16 held as uint16, or of float16 held as int16."""
    raise NotImplementedError("Only compiled code can call this.")


def store(values: Array, index: int, value: Any) -> None:
    """Write a float32 to such an array, rounding to the nearest even."""
    raise NotImplementedError("Only compiled code can call this.")


@overload(load, jit_options={"forceinline": True})
def _load(values: Any, index: Any) -> Any:
    widen = {types.float32: _unchanged, types.uint16: _from_bfloat16, types.int16: _from_float16}[
        values.dtype
    ]

    def implementation(values: Any, index: Any) -> Any:
        return widen(values[index])

    return implementation


@overload(store, jit_options={"forceinline": True})
def _store(values: Any, index: Any, value: Any) -> Any:
    narrow = {types.float32: _unchanged, types.uint16: _to_bfloat16, types.int16: _to_float16}[values.dtype]

    def implementation(values: Any, index: Any, value: Any) -> None:
        values[index] = narrow(float32(value))

    return implementation


@inline
def _unchanged(value: Any) -> Any:
    return value


@inline
def _from_bfloat16(half: Any) -> Any:
    return from_bits(int32(half) << 16)


@inline
def _to_bfloat16(value: Any) -> Any:
    bits = bits_of(value)
    return int32(0x7FC0) if value != value else int32(int32(bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)


@inline
def _from_float16(half: Any) -> Any:
    size = int32(half & 0x7FFF)
    normal = int32((size << 13) + ((224 if size >= 0x7C00 else 112) << 23))  # move the exponent's bias
    bits = bits_of(float32(size) * float32(2.0**-24)) if size < 0x0400 else normal
    return from_bits(bits | ((half & 0x8000) << 16))


@inline
def _to_float16(value: Any) -> Any:
    size = int32(bits_of(value) & 0x7FFFFFFF)
    normal = int32(int32(size - (112 << 23) + 0xFFF + ((size >> 13) & 1)) >> 13)
    subnormal = int32(bits_of(from_bits(size) + HALF) - bits_of(HALF))  # the addition does the rounding
    half = subnormal if size < (113 << 23) else min(normal, int32(0x7C00))
    return int32((int32(0x7E00) if value != value else half) | ((bits_of(value) >> 16) & 0x8000))
