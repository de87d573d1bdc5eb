"""How each op's axes relate, which is all it takes to run it on shards.

As in einsum, axes that must be cut alike share a label. An axis labelled None must be whole. A
label that the result lacks is summed over, so cutting it leaves a pending sum. Each function here
takes an op's arguments. If it gives None, the op runs on whole tensors, where bad shapes get
NumPy's errors.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._convert import is_tensor

type Shape = tuple[int, ...]
type Labels = tuple[int | None, ...]
type Planner = Callable[..., Plan | None]


class Plan(NamedTuple):
    operands: dict[int, Labels]  # by position among the arguments
    result: Labels
    shape: Shape
    shape_argument: int | None = None  # this argument must be the result's local shape


def _broadcast_labels(shape: Shape, to: Shape) -> Labels:
    first = len(to) - len(shape)
    return tuple(axis if size == to[axis] else None for axis, size in enumerate(shape, first))


def _common_shape(*shapes: Shape) -> Shape | None:
    if len(set(shapes)) == 1:
        return shapes[0]
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        return None


def _all_but(ndim: int, *axes: int) -> Labels:
    return tuple(None if i in axes else i for i in range(ndim))


def elementwise(*args: Any) -> Plan | None:
    shapes = {i: a.shape for i, a in enumerate(args) if is_tensor(a) or isinstance(a, np.ndarray)}
    if (shape := _common_shape(*shapes.values())) is None:
        return None
    operands = {i: _broadcast_labels(own, shape) for i, own in shapes.items()}
    return Plan(operands, tuple(range(len(shape))), shape)


def matmul(x: Any, y: Any) -> Plan | None:
    batch = _common_shape(x.shape[:-2], y.shape[:-2])
    if batch is None or x.shape[-1] != y.shape[-2]:
        return None
    row, column, inner = range(len(batch), len(batch) + 3)
    operands = {
        0: (*_broadcast_labels(x.shape[:-2], batch), row, inner),
        1: (*_broadcast_labels(y.shape[:-2], batch), inner, column),
    }
    return Plan(operands, tuple(range(inner)), (*batch, x.shape[-2], y.shape[-1]))


def product_shape(x: Shape, y: Shape, spec: tuple[Labels, ...]) -> Shape:
    sizes = dict(zip(spec[0] + spec[1], x + y, strict=True))
    return tuple(1 if label is None else sizes[label] for label in spec[2])


def product(x: Any, y: Any, spec: tuple[Labels, ...]) -> Plan:
    return Plan({0: spec[0], 1: spec[1]}, spec[2], product_shape(x.shape, y.shape, spec))


def reduction(x: Any, axes: tuple[int, ...], keep: bool, _: Any = None) -> Plan:
    result = tuple(None if i in axes else i for i in range(x.ndim) if keep or i not in axes)
    shape = tuple(1 if axis is None else x.shape[axis] for axis in result)
    return Plan({0: tuple(range(x.ndim))}, result, shape)


def mean(x: Any, axes: tuple[int, ...], keep: bool, _: Any = None) -> Plan | None:
    return reduction(x, axes, keep) if all(x.shape[axis] for axis in axes) else None


def extreme(x: Any, axes: tuple[int, ...], keep: bool, _: Any) -> Plan | None:
    return None if x.dtype.kind == "c" else mean(x, axes, keep)


def whole_reduction(x: Any, axes: tuple[int, ...], keep: bool, _: Any = None) -> Plan | None:
    plan = mean(x, axes, keep)
    return plan and plan._replace(operands={0: _all_but(x.ndim, *axes)})


def search(x: Any, axis: int | None, keep: bool) -> Plan | None:
    return None if axis is None else whole_reduction(x, (axis,), keep)


def along_axis(x: Any, axis: int, _: Any = None) -> Plan:
    labels = _all_but(x.ndim, axis)
    return Plan({0: labels}, labels, x.shape)


def each_matrix(x: Any, _: Any) -> Plan:
    labels = _all_but(x.ndim, x.ndim - 2, x.ndim - 1)
    return Plan({0: labels}, labels, x.shape)


def transpose(x: Any, order: tuple[int, ...]) -> Plan:
    return Plan({0: tuple(range(x.ndim))}, order, tuple(x.shape[axis] for axis in order))


def swap_last(x: Any) -> Plan:
    return transpose(x, (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


def _phantom(shape: Shape) -> Any:
    """An array that takes no memory, for NumPy to work out the shape of a view."""
    return np.broadcast_to(False, shape)


def reshape(x: Any, to: Shape, _: Any) -> Plan:
    """An axis survives if it keeps the number of elements before it.

    Its size changes if it merges with the axes after it, or splits. It can then be cut only by a
    mesh axis that cuts both sizes at the same elements.
    """
    shape = _phantom(x.shape).reshape(to).shape

    def place(sizes: Shape, axis: int) -> tuple[int, int]:
        return math.prod(sizes[:axis]), min(sizes[axis], 2) if x.size else sizes[axis]

    known = {place(x.shape, i): i for i in range(x.ndim)}
    result = tuple(known.pop(place(shape, i), None) for i in range(len(shape)))
    return Plan({0: tuple(i if i in result else None for i in range(x.ndim))}, result, shape, 1)


def expand(x: Any, to: Shape) -> Plan:
    return Plan({0: _broadcast_labels(x.shape, to)}, tuple(range(len(to))), to, 1)


def _selection(shape: Shape, index: tuple[Any, ...]) -> Plan | None:
    """The axes that a basic index leaves alone survive."""
    if any(isinstance(item, np.ndarray | bool) for item in index):
        return None
    selected = _phantom(shape)[index].shape
    skipped = len(shape) - sum(item is not None and item is not ... for item in index)
    items = [one for item in index for one in ([slice(None)] * skipped if item is ... else [item])]
    labels: list[int | None] = []
    result: list[int | None] = []
    for item in items:
        label = len(labels) if item == slice(None) else None
        if item is not None:
            labels.append(label)
        if not isinstance(item, int):
            result.append(label)
    return Plan({0: tuple(labels)}, tuple(result), selected)


def index(x: Any, index: tuple[Any, ...], _: Any) -> Plan | None:
    return _selection(x.shape, index)


def scatter(x: Any, index: tuple[Any, ...], to: Shape) -> Plan | None:
    plan = _selection(to, index)
    return plan and Plan({0: plan.result}, plan.operands[0], to, 2)


def _taken(shape: Shape, ids: Any, axis: int) -> tuple[Labels, Labels, Labels]:
    """The labels of a table, of the ids that index one of its axes, and of what they select."""
    table, own = _all_but(len(shape), axis), tuple(range(len(shape), len(shape) + ids.ndim))
    return table, own, (*table[:axis], *own, *table[axis + 1 :])


def take(x: Any, ids: Any, axis: int, _: Any) -> Plan | None:
    table, own, result = _taken(x.shape, ids, axis)
    shape = (*x.shape[:axis], *ids.shape, *x.shape[axis + 1 :])
    return Plan({0: table, 1: own}, result, shape) if x.shape[axis] else None


def put(x: Any, ids: Any, axis: int, to: Shape) -> Plan | None:
    table, own, values = _taken(to, ids, axis)
    return Plan({0: values, 1: own}, table, to, 3) if to[axis] else None


def _taken_along(shape: Shape, ids: Any, axis: int) -> tuple[Labels, Labels, Shape]:
    """The labels of a table and of the ids, and the shape of what they select."""
    selected = np.broadcast_shapes((*shape[:axis], 1, *shape[axis + 1 :]), ids.shape)
    table = tuple(None if i == axis else i for i in _broadcast_labels(shape, selected))
    return table, _broadcast_labels(ids.shape, selected), selected


def take_along(x: Any, ids: Any, axis: int, _: Any) -> Plan | None:
    table, own, shape = _taken_along(x.shape, ids, axis)
    return Plan({0: table, 1: own}, tuple(range(x.ndim)), shape) if x.shape[axis] else None


def put_along(x: Any, ids: Any, axis: int, to: Shape) -> Plan | None:
    table, own, _ = _taken_along(to, ids, axis)
    return Plan({0: tuple(range(x.ndim)), 1: own}, table, to, 3) if to[axis] else None


def assign(x: Any, values: Any, index: tuple[Any, ...]) -> Plan | None:
    plan, given = _selection(x.shape, index), getattr(values, "shape", ())
    if plan is None or _common_shape(given, plan.shape) != plan.shape:
        return None
    operands = dict(plan.operands)
    if given or is_tensor(values):
        axes = _broadcast_labels(given, plan.shape)
        operands[1] = tuple(None if axis is None else plan.result[axis] for axis in axes)
    return Plan(operands, operands[0], x.shape)


def concat(axis: int, bounds: tuple[int, ...], *parts: Any) -> Plan | None:
    shapes = {(*part.shape[:axis], bounds[-1], *part.shape[axis + 1 :]) for part in parts}
    if len(shapes) > 1:
        return None
    labels = _all_but(parts[0].ndim, axis)
    return Plan(dict.fromkeys(range(2, len(parts) + 2), labels), labels, shapes.pop())
