"""The array kernels that select elements, and those that put gradients back in their places."""

import math
from typing import Any

import numpy as np

from ._kernels import LARGE, Array, Ints, widened

type Index = tuple[Any, ...]

_MOST_AXES_FOR_AT = 32  # numpy.add.at crashes on more
_LONG_ROW = 16  # elements: from here, adding whole rows beats numpy.add.at


def scatter(values: Array, index: Index, shape: Ints) -> Array:
    """Zeros, plus the values at the index."""
    if any(isinstance(item, np.ndarray) and item.dtype.kind != "b" for item in index):
        sums = np.zeros(shape, widened(values.dtype))
        if max(sums.ndim, values.ndim) > _MOST_AXES_FOR_AT:
            places = np.arange(sums.size).reshape(shape)[index]
            np.add.at(
                sums.reshape(-1),
                places.reshape(-1),
                np.broadcast_to(values, places.shape).reshape(-1),
            )
        else:
            np.add.at(sums, index, values)  # positions may repeat
        return sums.astype(values.dtype, copy=False)
    result = np.zeros(shape, values.dtype)
    result[index] = values
    return result


def take(x: Array, ids: Array, axis: int, _: Ints) -> Any:
    if x.flags.c_contiguous and ids.dtype == np.intp and x.size:  # take() would copy any other x
        return x.take(ids, axis)
    index: Index = (*[slice(None)] * axis, ids)
    return x[index]


def put(values: Array, ids: Array, axis: int, shape: Ints) -> Array:
    """Zeros, plus the values at the places that ``take`` reads."""
    if axis or values.size < LARGE or math.prod(shape[1:]) < _LONG_ROW:
        return scatter(values, (*[slice(None)] * axis, ids), shape)
    rows = ids.reshape(-1).astype(np.intp) % shape[0]
    order = np.argsort(rows, kind="stable")
    rows = rows[order]
    sums = values.reshape(-1, *shape[1:])[order].astype(widened(values.dtype), copy=False)
    # Each run of one id adds up pairwise into its first row.
    place_in_run = np.arange(len(rows)) - np.searchsorted(rows, rows)
    for level in range(int(place_in_run.max()).bit_length()):
        step = 1 << level
        addends = np.flatnonzero(place_in_run % (2 * step) == step)
        sums[addends - step] += sums[addends]
    result, first = np.zeros(shape, values.dtype), place_in_run == 0
    result[rows[first]] = sums[first]
    return result


def _along(ids: Array, axis: int, shape: Ints) -> Index:
    index = np.indices((*shape[:axis], 1, *shape[axis + 1 :]), sparse=True)
    return (*index[:axis], ids, *index[axis + 1 :])


def take_along(x: Array, ids: Array, axis: int, _: Ints) -> Any:
    return x[_along(ids, axis, x.shape)]


def put_along(values: Array, ids: Array, axis: int, shape: Ints) -> Array:
    """Zeros, plus the values at the places that ``take_along`` reads."""
    return scatter(values, _along(ids, axis, shape), shape)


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


def sorting_order(x: Array, axis: int, descending: bool) -> Any:
    """Stable in both directions."""
    if not descending:
        return np.argsort(x, axis, stable=True)
    return x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, stable=True), axis)
