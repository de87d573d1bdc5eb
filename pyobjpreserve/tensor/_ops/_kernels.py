"""Forward computations that NumPy has no single call for. Arrays in, arrays out."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]
type Ints = tuple[int, ...]
type Index = tuple[Any, ...]


def _floating(x: Array) -> Array:
    return x if x.dtype.kind in "fc" else x.astype(np.result_type(x, np.float16))


def sigmoid(x: Array) -> Any:
    x = _floating(x)
    right = x.real >= 0
    small = np.exp(np.where(right, -x, x) if x.dtype.kind == "c" else -np.abs(x))  # never overflows
    return np.where(right, 1, small) / (1 + small)


def widened(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype for sums and counts. In float16, 2048 + 1 is 2048, and 65520 is infinite."""
    return np.dtype(np.float32) if dtype.char == "e" else dtype


def total(x: Array, axes: Ints, keep: Any, _: Ints) -> Any:
    if x.dtype.char == "e":
        return np.add.reduce(x, axes, np.float32, keepdims=keep).astype(np.float16)
    return np.add.reduce(x, axes, keepdims=keep)


def _shifted(x: Array, axis: int) -> Any:
    x = x.astype(widened(x.dtype), copy=False)
    return x - np.maximum.reduce(x, axis, keepdims=True, initial=-np.inf)


def softmax(x: Array, axis: int) -> Any:
    x = _floating(x)
    weights = np.exp(_shifted(x, axis))
    weights /= np.add.reduce(weights, axis, keepdims=True)
    return weights.astype(x.dtype.type, copy=False)


def log_softmax(x: Array, axis: int) -> Any:
    x = _floating(x)
    shifted = _shifted(x, axis)
    if shifted.size:
        shifted -= np.log(np.add.reduce(np.exp(shifted), axis, keepdims=True))
    return shifted.astype(x.dtype.type, copy=False)


def expand(x: Array, shape: Ints) -> Array:
    """Broadcast into an array of its own, which later steps may keep or write to."""
    result = np.empty(shape, x.dtype)
    result[...] = x
    return result


def scatter(values: Array, index: Index, shape: Ints) -> Array:
    """Zeros, plus the values at the index."""
    if any(isinstance(item, np.ndarray) and item.dtype.kind != "b" for item in index):
        sums = np.zeros(shape, widened(values.dtype))
        np.add.at(sums, index, values)  # positions may repeat
        return sums.astype(values.dtype, copy=False)
    result = np.zeros(shape, values.dtype)
    result[index] = values
    return result


def assign(x: Array, values: Any, index: Index) -> Array:
    result = x.copy()
    result[index] = values
    return result


def last_writes(index: Index, shape: Ints) -> Any:
    """Which of the values assigned at the index no repeat of their position overwrites."""
    marks = np.zeros(shape, np.intp)
    selected = marks[index]
    order = np.arange(selected.size).reshape(selected.shape)
    marks[index] = order
    return marks[index] == order
