"""Computations that NumPy has no single call for, or no quick one. Arrays in, arrays out.

A large array costs its passes over memory and its temporaries. So these work in place where they
can, and on a block of rows at a time, which stays in the cache from one step to the next.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]
type Ints = tuple[int, ...]

LARGE = 1 << 12  # elements: below this, the number of NumPy calls is what costs
BLOCK = 1 << 16  # elements
_RUN = 512  # elements: rows this long are worth a loop of their own
_SHORT = 32  # NumPy takes as long to start on a row as to reduce about this many elements


def floating(x: Array) -> Array:
    return x if x.dtype.kind in "fc" else x.astype(np.result_type(x, np.float16))


def widened(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype for sums and counts. In float16, 2048 + 1 is 2048, and 65520 is infinite."""
    return np.dtype(np.float32) if dtype.char == "e" else dtype


def _wide(x: Array) -> Array:
    return x.astype(widened(x.dtype), copy=False)


def are_large_floats(first: Any, *others: Any) -> bool:
    """Whether these are large arrays of one shape, and all float32 or all float64."""
    if type(first) is not np.ndarray or first.size < LARGE:
        return False
    dtype, shape = first.dtype, first.shape
    alike = all(type(a) is np.ndarray and a.dtype == dtype and a.shape == shape for a in others)
    return alike and dtype.char in "fd" and dtype.isnative


def blocks(axis: int | None, *arrays: Array) -> Iterator[tuple[int, Sequence[Array]]]:
    """Matching parts of arrays of one shape, whole along ``axis``, and where that axis went."""
    first = arrays[0]
    if first.size <= BLOCK or not all(array.flags.c_contiguous for array in arrays):
        yield axis or 0, arrays
        return
    row = () if axis is None else first.shape[axis:]
    rows = [array.reshape(-1, *row) for array in arrays]
    step = max(BLOCK // math.prod(row), 1)
    for start in range(0, len(rows[0]), step):
        yield 1, [array[start : start + step] for array in rows]


# ---- Elementwise ----


def power(x: Any, y: Any) -> Any:
    if type(y) in (int, float) and y in (2, 3, 4) and x.dtype.char in "fd":
        result = x * x  # NumPy's pow() takes many times as long, above all for a negative base
        if y != 2:
            result *= x if y == 3 else result
        return result
    return np.power(x, y)


def sigmoid(x: Array) -> Any:
    x = floating(x)
    if x.dtype.kind == "c":
        right = x.real >= 0
        small = np.exp(np.where(right, -x, x))  # never overflows
        return np.where(right, 1, small) / (1 + small)
    result = np.empty_like(x, widened(x.dtype).type)
    with np.errstate(over="ignore"):  # 1 / inf is the right answer
        for _, (part, out) in blocks(None, x, result):
            np.exp(np.negative(part, out), out)
            np.divide(1, np.add(out, 1, out), out)
    return result.astype(x.dtype.type, copy=False)


def relu(x: Array) -> Any:
    # Against one number, clip() is vectorised and maximum() is not.
    return x.clip(0, np.inf) if are_large_floats(x) else np.maximum(x, 0)


def where(mask: Array, x: Any, y: Any) -> Any:
    if mask.size >= LARGE and mask.dtype.kind == "b":
        if type(y) is int and y == 0 and are_large_floats(x) and x.shape == mask.shape:
            return masked(x, mask, np.empty_like(x))
        if type(x) is int and x == 0 and are_large_floats(y) and y.shape == mask.shape:
            return masked(y, ~mask, np.empty_like(y))
    return np.where(mask, x, y)


def masked(x: Array, mask: Array, out: Array) -> Array:
    """Multiplies the bits, which needs no branch and turns even a NaN into zero."""
    bits = f"i{x.itemsize}"
    np.multiply(x.view(bits), mask, out.view(bits))
    return out


def rounded(x: Array, decimals: int) -> Any:
    if x.dtype.kind in "biu" and decimals >= 0:
        return x.copy()
    return np.round(_wide(x), decimals).astype(x.dtype.type, copy=False)


def expand(x: Array, shape: Ints) -> Array:
    """Broadcast into an array of its own, which later steps may keep or write to."""
    result = np.empty(shape, x.dtype)
    result[...] = x
    return result


# ---- Along axes ----


def total(x: Array, axes: Ints, keep: Any, _: Ints) -> Any:
    if x.dtype.char == "e":
        return np.add.reduce(x, axes, np.float32, keepdims=keep).astype(np.float16)
    return np.add.reduce(x, axes, keepdims=keep)


def running_total(x: Array, axis: int, reverse: bool) -> Any:
    sums = np.cumsum(np.flip(_wide(x), axis) if reverse else _wide(x), axis)
    sums = np.flip(sums, axis) if reverse else sums
    return sums.astype(np.float16) if x.dtype.char == "e" else sums


def are_short(x: Array, axes: Ints) -> bool:
    """Whether a reduction over these axes would spend its time on starting rows."""
    return x.size >= LARGE and x.ndim - 1 in axes and math.prod(x.shape[i] for i in axes) <= _SHORT


def in_front(x: Array, axes: Ints) -> Array:
    """A view with these axes first."""
    return x.transpose(*axes, *(i for i in range(x.ndim) if i not in axes))


def extreme(ufunc: np.ufunc, x: Array, axes: Ints, keep: bool, _: Any = None) -> Any:
    if not are_short(x, axes):
        return ufunc.reduce(x, axes, keepdims=keep)
    best = ufunc.reduce(np.ascontiguousarray(in_front(x, axes)), tuple(range(len(axes))))
    return np.expand_dims(best, axes) if keep else best


def _largest(x: Array, axis: int) -> Any:
    if are_short(x, (axis,)):
        return extreme(np.maximum, x, (axis,), True)
    return np.maximum.reduce(x, axis, keepdims=True, initial=-np.inf)


def row_sums(x: Array, axis: int) -> Any:
    """With the axis kept. einsum() is quicker than a reduction, and as exact over a short run."""
    if x.size < LARGE or axis != x.ndim - 1:
        return np.add.reduce(x, axis, keepdims=True)
    end = x.shape[axis] // _RUN * _RUN
    sums = np.einsum("...i->...", x[..., end:])
    if end:
        sums += np.einsum("...i->...", x[..., :end].reshape(*x.shape[:-1], -1, _RUN)).sum(-1)
    return sums[..., None]


def _shifted_exp(x: Array, axis: int, out: Array) -> Any:
    """Fills ``out`` with numbers in proportion to ``exp(x)``, and gives their sums."""
    np.exp(np.subtract(x, _largest(x, axis), out), out)
    return row_sums(out, axis)


def _unshifted_exp(x: Array, out: Array) -> Any:
    """The same for short rows. Finding their maxima takes longest, and most need no shift."""
    with np.errstate(over="ignore", under="ignore"):
        sums = row_sums(np.exp(x, out), x.ndim - 1)
    safe = (sums[..., 0] > 2.0**-10) & (sums[..., 0] < 2.0**100)
    if not safe.all():
        rows = x[~safe]
        sums[~safe] = _shifted_exp(rows, 1, rows)
        out[~safe] = rows
    return sums


def softmax(x: Array, axis: int) -> Any:
    x = floating(x)
    result = np.empty_like(x, widened(x.dtype).type)
    short = x.size >= LARGE and axis == x.ndim - 1 and x.shape[axis] <= _RUN and x.dtype.kind == "f"
    for along, (part, out) in blocks(axis, _wide(x), result):
        out /= _unshifted_exp(part, out) if short else _shifted_exp(part, along, out)
    return result.astype(x.dtype.type, copy=False)


def log_softmax(x: Array, axis: int) -> Any:
    x = floating(x)
    result = np.empty_like(x, widened(x.dtype).type)
    for along, (part, out) in blocks(axis, _wide(x), result) if x.size else ():
        np.subtract(part, _largest(part, along), out)
        out -= np.log(row_sums(np.exp(out), along))
    return result.astype(x.dtype.type, copy=False)


def log_sum_exp(x: Array, axes: Ints, keep: bool, _: Ints) -> Any:
    x = floating(x)
    shift = np.maximum.reduce(_wide(x).real, axes, keepdims=True, initial=-np.inf)
    shift = np.where(np.isfinite(shift), shift, 0)
    with np.errstate(divide="ignore", over="ignore"):  # only where the answer is infinite
        result = np.log(np.add.reduce(np.exp(x - shift), axes, keepdims=True)) + shift
    return np.asarray(result if keep else result.squeeze(axes), x.dtype.type)


def variance(x: Array, axes: Ints, keep: Any, unbiased: bool) -> Any:
    result = _wide(x).var(axes, ddof=unbiased, keepdims=keep)
    return result.astype(np.float16) if x.dtype.char == "e" else result


def deviation(x: Array, axes: Ints, keep: bool, unbiased: bool) -> Any:
    result = np.sqrt(variance(_wide(x), axes, keep, unbiased))
    return result.astype(np.float16) if x.dtype.char == "e" else result
