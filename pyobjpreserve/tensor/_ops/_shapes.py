"""Ops that rearrange elements. Those that can give a view of their input do."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from .._convert import as_axes, as_axis, as_integers, as_tensor
from .._layers._pylayer import PyLayer
from . import _rules as rules

if TYPE_CHECKING:
    from .._tensor import Tensor


def reshape(x: Any, shape: int | Iterable[int], *more: int) -> Tensor:
    """The same elements in another shape. One size may be -1."""
    tensor = as_tensor(x)
    return rules.RESHAPE(
        tensor, as_integers((shape, *more) if more else shape, "shape"), tensor.shape
    )


def flatten(x: Any, start_axis: int = 0, stop_axis: int = -1) -> Tensor:
    """Merge the axes from ``start_axis`` to ``stop_axis``, both included."""
    tensor = as_tensor(x)
    shape = tensor.shape or (1,)
    start, stop = as_axis(start_axis, len(shape)), as_axis(stop_axis, len(shape)) + 1
    if start >= stop:
        raise ValueError(f"start_axis {start_axis} comes after stop_axis {stop_axis}")
    return reshape(tensor, (*shape[:start], math.prod(shape[start:stop]), *shape[stop:]))


def transpose(x: Any, perm: Iterable[int] | None = None) -> Tensor:
    """The axes in the order ``perm``, or reversed."""
    tensor = as_tensor(x)
    order = as_axes(perm, tensor.ndim)
    if len(order) != tensor.ndim:
        raise ValueError(f"perm must list each of the {tensor.ndim} axes once, not {order}")
    return rules.TRANSPOSE(tensor, order[::-1] if perm is None else order)


def _tensors(x: Iterable[Any], name: str) -> list[Tensor]:
    parts = [as_tensor(part) for part in x]
    if not parts:
        raise ValueError(f"{name}() needs at least one tensor")
    return parts


def concat(x: Iterable[Any], axis: int = 0) -> Tensor:
    """Join tensors along an axis that they have."""
    parts = _tensors(x, "concat")
    if any(part.ndim != parts[0].ndim for part in parts):
        raise ValueError(f"concat() needs equal numbers of axes, not {[p.shape for p in parts]}")
    axis = as_axis(axis, parts[0].ndim)
    bounds = tuple(itertools.accumulate((part.shape[axis] for part in parts), initial=0))
    return rules.CONCAT(axis, bounds, *parts)


def stack(x: Iterable[Any], axis: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis."""
    parts = _tensors(x, "stack")
    shape = parts[0].shape
    if any(part.shape != shape for part in parts):
        raise ValueError(f"stack() needs equal shapes, not {sorted({p.shape for p in parts})}")
    axis = as_axis(axis, len(shape) + 1)
    return concat([reshape(part, (*shape[:axis], 1, *shape[axis:])) for part in parts], axis)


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
