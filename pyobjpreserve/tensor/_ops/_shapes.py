"""Ops that rearrange elements. Those that can give a view of their input do."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from .._convert import Axes, as_axes, as_axis, as_ids, as_index, as_integers, as_tensor, is_tensor
from .._layers._pylayer import PyLayer
from .._native import adopt
from . import _rules as rules
from ._table import public, public_function

if TYPE_CHECKING:
    from .._tensor import Tensor


@public
def reshape(x: Any, shape: int | Iterable[int], *more: int) -> Tensor:
    """The same elements in another shape. One size may be -1."""
    tensor = as_tensor(x)
    return rules.RESHAPE(
        tensor, as_integers((shape, *more) if more else shape, "shape"), tensor.shape
    )


@public
def flatten(x: Any, start_axis: int = 0, stop_axis: int = -1) -> Tensor:
    """Merge the axes from ``start_axis`` to ``stop_axis``, both included."""
    tensor = as_tensor(x)
    shape = tensor.shape or (1,)
    start, stop = as_axis(start_axis, len(shape)), as_axis(stop_axis, len(shape)) + 1
    if start >= stop:
        raise ValueError(f"start_axis {start_axis} comes after stop_axis {stop_axis}")
    return reshape(tensor, (*shape[:start], math.prod(shape[start:stop]), *shape[stop:]))


@public
def transpose(x: Any, perm: Iterable[int] | None = None) -> Tensor:
    """The axes in the order ``perm``, or reversed."""
    tensor = as_tensor(x)
    order = as_axes(perm, tensor.ndim)
    if len(order) != tensor.ndim:
        raise ValueError(f"perm must list each of the {tensor.ndim} axes once, not {order}")
    return rules.TRANSPOSE(tensor, order[::-1] if perm is None else order)


@public
def unsqueeze(x: Any, axis: int | Iterable[int]) -> Tensor:
    """With new axes of size 1. Each position counts the axes that were inserted before it."""
    tensor = as_tensor(x)
    shape = list(tensor.shape)
    for position in as_integers(axis, "axis"):
        shape.insert(as_axis(position, len(shape) + 1), 1)
    return reshape(tensor, shape)


@public
def squeeze(x: Any, axis: Axes = None) -> Tensor:
    """Without those of the given axes, or of all, that have size 1."""
    tensor = as_tensor(x)
    axes = as_axes(axis, max(tensor.ndim, 1))
    return reshape(tensor, [n for i, n in enumerate(tensor.shape) if n != 1 or i not in axes])


@public
def expand(x: Any, shape: Iterable[int]) -> Tensor:
    """A copy that is broadcast to a shape, in which -1 keeps an axis's size."""
    tensor, sizes = as_tensor(x), as_integers(shape, "shape")
    new = len(sizes) - tensor.ndim
    if new >= 0:
        pairs = zip(sizes[new:], tensor.shape, strict=True)
        to = (*sizes[:new], *(own if size == -1 else size for size, own in pairs))
        fits = all(own in (1, size) for size, own in zip(to[new:], tensor.shape, strict=True))
        if fits and min(to, default=0) >= 0:
            return rules.EXPAND(tensor, to)
    raise ValueError(f"a tensor of shape {tensor.shape} cannot be broadcast to {sizes}")


@public
def broadcast_to(x: Any, shape: Iterable[int]) -> Tensor:
    """The same as ``expand``."""
    return expand(x, shape)


@public
def numel(x: Any) -> Tensor:
    """The number of elements, as an int64 tensor with no axes. ``x.size`` is a Python int."""
    return adopt(np.array(as_tensor(x).size, np.int64))


def get_item(x: Tensor, index: Any) -> Tensor:
    """One array of ids that selects along one axis is an operand, so it may be distributed."""
    if type(index) is int:
        return rules.INDEX(x, (index, ...), x.shape)
    items = index if type(index) is tuple else (index,)
    *before, last = items or (None,)
    if not (_are_ids(last) and len(before) < x.ndim and all(map(_is_whole_axis, before))):
        return rules.INDEX(x, as_index(index), x.shape)
    return rules.TAKE(x, as_ids(last), len(before), x.shape)


def _are_ids(item: Any) -> bool:
    is_array = is_tensor(item) or isinstance(item, np.ndarray)
    return is_array and item.ndim > 0 and item.dtype.kind in "iu"


def _is_whole_axis(item: Any) -> bool:
    return type(item) is slice and item.start is item.stop is item.step is None


@public
def take_along_axis(arr: Any, indices: Any, axis: int, broadcast: bool = True) -> Tensor:
    """For each of ``indices``, the element at that position along the axis.

    The other axes broadcast. Without ``broadcast``, the result has the shape of ``indices``, which
    may cover only the start of those axes.
    """
    tensor, ids = as_tensor(arr), as_ids(indices)
    axis = as_axis(axis, tensor.ndim)
    shapes = f"indices of shape {ids.shape} do not fit a tensor of shape {tensor.shape}"
    if ids.ndim != tensor.ndim:
        raise ValueError(f"{shapes}: they need as many axes")
    if tensor.ndim > 32:
        raise ValueError(f"take_along_axis() takes at most 32 axes, not {tensor.ndim}")
    sizes = [(i, n, tensor.shape[i]) for i, n in enumerate(ids.shape) if i != axis]
    if any(n != own and 1 not in (n, own) if broadcast else n > own for _, n, own in sizes):
        raise ValueError(f"{shapes} along axis {axis}")
    if not broadcast and (ends := {i: n for i, n, own in sizes if n < own}):
        tensor = tensor[tuple(slice(ends.get(i)) for i in range(tensor.ndim))]
    return rules.TAKE_ALONG(tensor, ids, axis, tensor.shape)


def _tensors(x: Iterable[Any], name: str) -> list[Tensor]:
    parts = [as_tensor(part) for part in x]
    if not parts:
        raise ValueError(f"{name}() needs at least one tensor")
    return parts


@public_function
def concat(x: Iterable[Any], axis: int = 0) -> Tensor:
    """Join tensors along an axis that they have."""
    parts = _tensors(x, "concat")
    if any(part.ndim != parts[0].ndim for part in parts):
        raise ValueError(f"concat() needs equal numbers of axes, not {[p.shape for p in parts]}")
    axis = as_axis(axis, parts[0].ndim)
    bounds = tuple(itertools.accumulate((part.shape[axis] for part in parts), initial=0))
    return rules.CONCAT(axis, bounds, *parts)


@public_function
def stack(x: Iterable[Any], axis: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis."""
    parts = _tensors(x, "stack")
    shape = parts[0].shape
    if any(part.shape != shape for part in parts):
        raise ValueError(f"stack() needs equal shapes, not {sorted({p.shape for p in parts})}")
    axis = as_axis(axis, len(shape) + 1)
    return concat([reshape(part, (*shape[:axis], 1, *shape[axis:])) for part in parts], axis)


@public
def split(x: Any, num_or_sections: int | Iterable[int], axis: int = 0) -> list[Tensor]:
    """Views along an axis: so many equal parts, or parts of given sizes, of which one may be -1."""
    tensor = as_tensor(x)
    axis = as_axis(axis, tensor.ndim)
    length = tensor.shape[axis]
    sizes = list(as_integers(num_or_sections, "num_or_sections"))
    if not isinstance(num_or_sections, Iterable) or getattr(num_or_sections, "ndim", 1) == 0:
        if sizes[0] < 1 or length % sizes[0] or sizes[0] > max(length, 1):
            raise ValueError(f"an axis of size {length} does not split into {sizes[0]} equal parts")
        sizes = [length // sizes[0]] * sizes[0]
    elif sizes.count(-1) == 1:
        sizes[sizes.index(-1)] = length - sum(sizes) - 1
    if not sizes or sum(sizes) != length or min(sizes) < 0:
        raise ValueError(f"an axis of size {length} does not split into {num_or_sections}")
    parts: list[Tensor] = Split.apply(tensor, axis, tuple(itertools.accumulate(sizes, initial=0)))
    return parts


@public
def chunk(x: Any, chunks: int, axis: int = 0) -> list[Tensor]:
    """The same as ``split`` into so many equal parts."""
    return split(x, operator.index(chunks), axis)


@public
def unbind(input: Any, axis: int = 0) -> list[Tensor]:
    """A view for each position along an axis, without that axis."""
    tensor = as_tensor(input)
    length = tensor.shape[as_axis(axis, tensor.ndim)]
    return [squeeze(part, axis) for part in split(tensor, length, axis)] if length else []


class Split(PyLayer):
    """One node for all the parts: with one each, backward would cost parts times elements."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, axis: int, bounds: tuple[int, ...]) -> list[Tensor]:
        ctx.axis = axis
        ctx._never_spent = True  # the parts may go to different backward passes
        before = [slice(None)] * axis
        return [x[*before, start:stop] for start, stop in itertools.pairwise(bounds)]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        return concat(grads, ctx.axis)
