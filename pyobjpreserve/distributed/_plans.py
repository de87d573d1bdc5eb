"""How each op's axes relate, which is all it takes to run it on shards.

As in einsum, axes that must be cut alike share a label. An axis labelled None must be whole. A
label that the result lacks is summed over, so cutting it leaves a pending sum. An op that is not
here, or whose function gives None, runs on whole tensors, where bad shapes get NumPy's errors.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..tensor._extend import Op, is_tensor, rules
from ._shards import Shape

type Labels = tuple[int | None, ...]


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


def _all_but(axis: int, ndim: int) -> Labels:
    return tuple(None if i == axis else i for i in range(ndim))


def _elementwise(*args: Any) -> Plan | None:
    shapes = {i: a.shape for i, a in enumerate(args) if is_tensor(a) or isinstance(a, np.ndarray)}
    if (shape := _common_shape(*shapes.values())) is None:
        return None
    operands = {i: _broadcast_labels(own, shape) for i, own in shapes.items()}
    return Plan(operands, tuple(range(len(shape))), shape)


def _matmul(x: Any, y: Any) -> Plan | None:
    batch = _common_shape(x.shape[:-2], y.shape[:-2])
    if batch is None or x.shape[-1] != y.shape[-2]:
        return None
    row, column, inner = range(len(batch), len(batch) + 3)
    operands = {
        0: (*_broadcast_labels(x.shape[:-2], batch), row, inner),
        1: (*_broadcast_labels(y.shape[:-2], batch), inner, column),
    }
    return Plan(operands, tuple(range(inner)), (*batch, x.shape[-2], y.shape[-1]))


def _sum(x: Any, axes: tuple[int, ...], keep: bool, _: Any = None) -> Plan:
    result = tuple(None if i in axes else i for i in range(x.ndim) if keep or i not in axes)
    shape = tuple(1 if axis is None else x.shape[axis] for axis in result)
    return Plan({0: tuple(range(x.ndim))}, result, shape)


def _mean(x: Any, axes: tuple[int, ...], keep: bool, _: Any = None) -> Plan | None:
    return _sum(x, axes, keep) if all(x.shape[axis] for axis in axes) else None


def _extreme(x: Any, axes: tuple[int, ...], keep: bool, _: Any) -> Plan | None:
    return None if x.dtype.kind == "c" else _mean(x, axes, keep)


def _argmax(x: Any, axis: int | None, keep: bool) -> Plan | None:
    if axis is None or not x.shape[axis]:
        return None
    return _sum(x, (axis,), keep)._replace(operands={0: _all_but(axis, x.ndim)})


def _along_axis(x: Any, axis: int) -> Plan:
    labels = _all_but(axis, x.ndim)
    return Plan({0: labels}, labels, x.shape)


def _transpose(x: Any, order: tuple[int, ...]) -> Plan:
    return Plan({0: tuple(range(x.ndim))}, order, tuple(x.shape[axis] for axis in order))


def _swap_last(x: Any) -> Plan:
    return _transpose(x, (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


def _phantom(shape: Shape) -> Any:
    """An array that takes no memory, for NumPy to work out the shape of a view."""
    return np.broadcast_to(False, shape)


def _reshape(x: Any, to: Shape, _: Any) -> Plan:
    """An axis survives if it keeps its size, and the number of elements before it."""
    shape = _phantom(x.shape).reshape(to).shape
    known = {(math.prod(x.shape[:i]), size): i for i, size in enumerate(x.shape)}
    result = tuple(known.pop((math.prod(shape[:i]), size), None) for i, size in enumerate(shape))
    return Plan({0: tuple(i if i in result else None for i in range(x.ndim))}, result, shape, 1)


def _expand(x: Any, to: Shape) -> Plan:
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


def _index(x: Any, index: tuple[Any, ...], _: Any) -> Plan | None:
    return _selection(x.shape, index)


def _scatter(x: Any, index: tuple[Any, ...], to: Shape) -> Plan | None:
    plan = _selection(to, index)
    return plan and Plan({0: plan.result}, plan.operands[0], to, 2)


def _assign(x: Any, values: Any, index: tuple[Any, ...]) -> Plan | None:
    plan, given = _selection(x.shape, index), getattr(values, "shape", ())
    if plan is None or _common_shape(given, plan.shape) != plan.shape:
        return None
    operands = dict(plan.operands)
    if given or is_tensor(values):
        axes = _broadcast_labels(given, plan.shape)
        operands[1] = tuple(None if axis is None else plan.result[axis] for axis in axes)
    return Plan(operands, operands[0], x.shape)


def _concat(axis: int, bounds: tuple[int, ...], *parts: Any) -> Plan | None:
    shapes = {(*part.shape[:axis], bounds[-1], *part.shape[axis + 1 :]) for part in parts}
    if len(shapes) > 1:
        return None
    labels = _all_but(axis, parts[0].ndim)
    return Plan(dict.fromkeys(range(2, len(parts) + 2), labels), labels, shapes.pop())


_PLANNERS: dict[Op, Callable[..., Plan | None]] = {
    **dict.fromkeys(
        (rules.WHERE, rules.SIGMOID, rules.RELU, rules.CAST, rules.CLONE), _elementwise
    ),
    rules.MATMUL: _matmul,
    rules.SUM: _sum,
    rules.MEAN: _mean,
    rules.MAX: _extreme,
    rules.MIN: _extreme,
    rules.ARGMAX: _argmax,
    rules.SOFTMAX: _along_axis,
    rules.LOG_SOFTMAX: _along_axis,
    rules.TRANSPOSE: _transpose,
    rules.SWAP_LAST: _swap_last,
    rules.RESHAPE: _reshape,
    rules.EXPAND: _expand,
    rules.INDEX: _index,
    rules.SCATTER: _scatter,
    rules.ASSIGN: _assign,
    rules.CONCAT: _concat,
}


def plan_for(op: Op, args: tuple[Any, ...]) -> Plan | None:
    planner = _PLANNERS.get(op)
    if planner is None and isinstance(op.forward, np.ufunc) and op.forward.signature is None:
        planner = _elementwise
    return None if planner is None else planner(*args)
