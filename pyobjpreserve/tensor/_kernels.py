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
    small = np.exp(-np.abs(x))  # never overflows
    return np.where(x >= 0, 1, small) / (1 + small)


def _shifted(x: Array, axis: int) -> Any:
    x = _floating(x)
    return x - np.maximum.reduce(x, axis, keepdims=True, initial=-np.inf)


def softmax(x: Array, axis: int) -> Any:
    weights = np.exp(_shifted(x, axis))
    return weights / np.add.reduce(weights, axis, keepdims=True)


def log_softmax(x: Array, axis: int) -> Any:
    shifted = _shifted(x, axis)
    if shifted.size == 0:
        return shifted
    return shifted - np.log(np.add.reduce(np.exp(shifted), axis, keepdims=True))


def expand(x: Array, shape: Ints) -> Array:
    """Broadcast into an array of its own, which later steps may keep or write to."""
    result = np.empty(shape, x.dtype)
    result[...] = x
    return result


def scatter(values: Array, index: Index, shape: Ints) -> Array:
    """Zeros, plus the values at the index."""
    result = np.zeros(shape, values.dtype)
    if any(isinstance(item, np.ndarray) and item.dtype.kind != "b" for item in index):
        np.add.at(result, index, values)  # positions may repeat
    else:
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
