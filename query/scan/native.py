"""The inner loops that decide a scan's speed, compiled by Numba and cached on disk.

Each gathers, widens and copies, multiplies or adds in one pass, without the GIL. Doing that in torch takes several
passes and dozens of calls for each batch that DuckDB hands over, which is over twice as slow.
None checks its indices: the callers do. A `chunk` is [rows, width] as stored, and `offsets` picks rows of it.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from actdb._util.arrays import NDArray

_FAST = {"reassoc", "contract"}  # sums may be vectorised; NaN and infinity keep their meaning
BIN_SHIFT = 22  # drops all but the first of a float32's 23 mantissa bits


def compiled(function: Callable[..., Any]) -> Any:
    try:
        return numba.njit(function, nogil=True, cache=True, fastmath=_FAST)
    except RuntimeError:  # neither the package's folder nor the home can be written, so each process compiles
        return numba.njit(function, nogil=True, fastmath=_FAST)


def for_numba(chunk: NDArray) -> NDArray:
    """Numba has no 16-bit floats, so float16 is passed as int16. bfloat16 is held as uint16 already."""
    return chunk.view(np.int16) if chunk.dtype == np.float16 else chunk


def _float16_from_bits(bits: Any) -> Any:
    """A float16 has a sign, 5 bits of exponent with a bias of 15, and 10 of mantissa. A float32: 8, 127 and 23."""
    sign, exponent, mantissa = (bits >> 15) & 1, (bits >> 10) & 0x1F, bits & 0x3FF
    if exponent == 0:  # zero, or a subnormal number
        return np.float32((1.0 - 2 * sign) * mantissa * 2.0**-24)
    wide_exponent = 0xFF if exponent == 0x1F else exponent - 15 + 127  # all ones means infinity or NaN
    return np.uint32(sign << 31 | wide_exponent << 23 | mantissa << 13).view(np.float32)


@intrinsic
def _widened(context: Any, value: Any) -> Any:
    """A stored number as float32. A bfloat16 is the upper half of a float32, so a shift widens it."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (bits,) = arguments
        if value == numba.int16:
            triple, _, features = context.codegen().magic_tuple()
            if "+f16c" in features or triple.startswith(("aarch64", "arm64")):
                return builder.fpext(builder.bitcast(bits, ir.HalfType()), ir.FloatType())
            # With no instruction for it, LLVM would call a library function that Numba does not link, and crash.
            return context.compile_internal(builder, _float16_from_bits, signature, arguments)
        if value == numba.uint16:
            return builder.bitcast(builder.shl(builder.zext(bits, ir.IntType(32)), ir.IntType(32)(16)), ir.FloatType())
        return bits

    return numba.float32(value), generate


@compiled
def copy_rows(chunk: NDArray, offsets: NDArray, places: NDArray, out: NDArray) -> None:
    """out[places] = chunk[offsets]"""
    for i in range(len(offsets)):
        row, target = chunk[offsets[i]], out[places[i]]
        for j in range(len(target)):
            target[j] = _widened(row[j])


@compiled
def dot_rows(chunk: NDArray, offsets: NDArray, vector: NDArray) -> NDArray:
    """chunk[offsets] @ vector"""
    out = np.empty(len(offsets))
    for i in range(len(offsets)):
        row, total = chunk[offsets[i]], np.float32(0)
        for j in range(len(vector)):
            total += _widened(row[j]) * vector[j]
        out[i] = total
    return out


@compiled
def add_rows(chunk: NDArray, offsets: NDArray, groups: NDArray, totals: NDArray) -> None:
    """Add each row to its group's line of `totals`, which is [groups, width]."""
    for i in range(len(offsets)):
        row, total = chunk[offsets[i]], totals[groups[i]]
        for j in range(len(total)):
            total[j] += _widened(row[j])


@compiled
def count_bins(bits: NDArray, first: int, groups: NDArray, histogram: NDArray) -> None:
    """Count positive float32 values, given as their bits, into `histogram`, which is [groups, bins].

    A value's exponent and leading mantissa bit are its bin, less `first`. So each power of two has two bins.
    """
    for i in range(len(bits)):
        histogram[groups[i], min(max((bits[i] >> BIN_SHIFT) - first, 0), histogram.shape[1] - 1)] += 1


@compiled
def compare_rows(
    a: NDArray, a_offsets: NDArray, b: NDArray, b_offsets: NDArray, groups: NDArray, shifts: NDArray
) -> NDArray:
    """Each pair's cosine and |b - a| / |a|, or NaN where a zero row has none. Adds b - a to its group's shift."""
    out = np.full((2, len(groups)), np.nan)
    for i in range(len(groups)):
        first, second, shift = a[a_offsets[i]], b[b_offsets[i]], shifts[groups[i]]
        xx = yy = xy = dd = np.float32(0)  # sums of products, where d is y - x
        for j in range(len(shift)):
            x, y = _widened(first[j]), _widened(second[j])
            xx += x * x
            yy += y * y
            xy += x * y
            dd += (y - x) * (y - x)
            shift[j] += y - x
        if xx > 0 and yy > 0:
            out[0, i] = min(max(xy / np.sqrt(np.float64(xx) * yy), -1.0), 1.0)
        if xx > 0 or dd == 0:
            out[1, i] = np.sqrt(np.float64(dd) / xx) if dd else 0.0
    return out
