"""Paddle's functions that pick or order elements. Each is made of indexing, and differentiable."""

from __future__ import annotations

import builtins
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from .._convert import as_axes, as_axis, as_flag, as_ids, as_integers, as_tensor
from . import _rules as rules
from ._shapes import take_along_axis
from ._table import public

if TYPE_CHECKING:
    from .._tensor import Tensor


@public
def slice(input: Any, axes: Iterable[int], starts: Iterable[int], ends: Iterable[int]) -> Tensor:
    """A view from each start up to its end, along each of the axes. Bounds work as in Python."""
    tensor = as_tensor(input)
    lists = as_axes(axes, tensor.ndim), as_integers(starts, "starts"), as_integers(ends, "ends")
    if len(set(map(len, lists))) != 1:
        raise ValueError(f"slice() needs as many starts and ends as axes, not {lists}")
    index = [builtins.slice(None)] * tensor.ndim
    for axis, start, end in zip(*lists, strict=True):
        index[axis] = builtins.slice(start, end)
    return tensor[tuple(index)]


@public
def gather(x: Any, index: Any, axis: int | None = None) -> Tensor:
    """The entries at some positions along an axis, by default the first.

    ``index`` is a list or a column of positions, or a single one, which removes the axis.
    """
    tensor, ids = as_tensor(x), as_ids(index)
    if ids.ndim == 2 and ids.shape[1] == 1:
        ids = ids[:, 0]
    if ids.ndim > 1:
        raise ValueError(f"the positions must be one list or column, not of shape {ids.shape}")
    along = as_axis(0 if axis is None else axis, tensor.ndim)
    return rules.TAKE(tensor, ids, along, tensor.shape)


@public
def index_select(x: Any, index: Any, axis: int = 0) -> Tensor:
    """The same as ``gather``."""
    return gather(x, index, axis)


@public
def index_sample(x: Any, index: Any) -> Tensor:
    """From each row of a matrix, the elements at the positions in that row of ``index``."""
    tensor = as_tensor(x)
    if tensor.ndim != 2:
        raise ValueError(f"index_sample() needs a matrix, not the shape {tensor.shape}")
    return take_along_axis(tensor, index, 1)


@public
def masked_select(x: Any, mask: Any) -> Tensor:
    """The elements where a bool mask is true, along one axis. The two broadcast."""
    tensor, chosen = as_tensor(x), as_tensor(mask)
    if chosen.dtype.kind != "b":
        raise TypeError(f"masked_select() needs a mask of bools, not of {chosen.dtype}")
    if chosen.shape != tensor.shape:
        shape = np.broadcast_shapes(tensor.shape, chosen.shape)
        tensor, chosen = tensor.expand(shape), chosen.expand(shape)
    return tensor[chosen]


@public
def argsort(x: Any, axis: int = -1, descending: bool = False, stable: bool = False) -> Tensor:
    """The positions that sort an axis. NaN is the largest, and ties always keep their order."""
    tensor = as_tensor(x)
    if not tensor.ndim:
        return argsort(tensor.flatten(), axis).reshape(())
    return rules.ARGSORT(tensor, as_axis(axis, tensor.ndim), as_flag(descending, "descending"))


@public
def sort(x: Any, axis: int = -1, descending: bool = False, stable: bool = False) -> Tensor:
    """The elements in the order of ``argsort``."""
    tensor = as_tensor(x)
    order = argsort(tensor, axis, descending)
    return take_along_axis(tensor, order, axis) if tensor.ndim else tensor.clone()


@public
def topk(
    x: Any, k: int, axis: int | None = None, largest: bool = True, sorted: bool = True
) -> tuple[Tensor, Tensor]:
    """The ``k`` largest or smallest along an axis, by default the last, and their positions."""
    tensor = as_tensor(x)
    sizes = tensor.shape or (1,)
    along, (count,) = as_axis(-1 if axis is None else axis, len(sizes)), as_integers(k, "k")
    if not 0 <= count <= sizes[along]:
        raise ValueError(f"k must be between 0 and the axis's size {sizes[along]}, not {count}")
    order = argsort(tensor, along, as_flag(largest, "largest"))
    if not tensor.ndim:
        return tensor.clone(), order
    first = slice(order, [along], [0], [count]).clone()
    return take_along_axis(tensor, first, along), first
