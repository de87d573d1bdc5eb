"""Ops along axes: reductions, softmax and the loss built on it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from .._convert import Axes, as_axes, as_axis, as_tensor
from .._layout import values_of
from .._native import Op, adopt
from . import _rules as rules

if TYPE_CHECKING:
    from .._tensor import Tensor


def _flag(keepdim: Any) -> bool:
    if not isinstance(keepdim, (int, np.bool, np.integer)):  # Paddle's sum has a dtype there
        raise TypeError(f"keepdim must be True or False, not {keepdim!r}")
    return bool(keepdim)


def _reduce(op: Op, x: Any, axis: Axes, keepdim: bool) -> Tensor:
    tensor = as_tensor(x)
    shape = tensor.shape
    return op(tensor, as_axes(axis, len(shape)), _flag(keepdim), shape)


def sum(x: Any, axis: Axes = None, keepdim: bool = False) -> Tensor:
    """The sum over some axes, or all."""
    return _reduce(rules.SUM, x, axis, keepdim)


def mean(x: Any, axis: Axes = None, keepdim: bool = False) -> Tensor:
    """The mean over some axes, or all."""
    return _reduce(rules.MEAN, x, axis, keepdim)


def max(x: Any, axis: Axes = None, keepdim: bool = False) -> Tensor:
    """The largest element over some axes, or all. Ties share the gradient."""
    return _reduce(rules.MAX, x, axis, keepdim)


def min(x: Any, axis: Axes = None, keepdim: bool = False) -> Tensor:
    """The smallest element over some axes, or all. Ties share the gradient."""
    return _reduce(rules.MIN, x, axis, keepdim)


def argmax(x: Any, axis: int | None = None, keepdim: bool = False) -> Tensor:
    """The position of the first largest element along an axis, or in the flattened tensor."""
    tensor = as_tensor(x)
    along = None if axis is None else as_axis(axis, tensor.ndim)
    return rules.ARGMAX(tensor, along, _flag(keepdim))


def softmax(x: Any, axis: int = -1) -> Tensor:
    """``exp(x)``, scaled to sum to one along an axis."""
    tensor = as_tensor(x)
    return rules.SOFTMAX(tensor, as_axis(axis, tensor.ndim))


def log_softmax(x: Any, axis: int = -1) -> Tensor:
    """``log(softmax(x))``, without underflow."""
    tensor = as_tensor(x)
    return rules.LOG_SOFTMAX(tensor, as_axis(axis, tensor.ndim))


def cross_entropy(
    input: Any,
    label: Any,
    *,
    reduction: str = "mean",
    axis: int = -1,
    ignore_index: int = -100,
    soft_label: bool | None = None,
) -> Tensor:
    """The loss of logits against class numbers, or against probabilities if the labels are floats.

    Class numbers have the logits' shape without ``axis``, or with size 1 there. ``reduction`` is
    "mean" (over the labels that are not ``ignore_index``), "sum" or "none".
    """
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    logits, labels = as_tensor(input), as_tensor(label)
    axis = as_axis(axis, logits.ndim)
    log_p = log_softmax(logits, axis)
    if labels.dtype.kind == "f" if soft_label is None else soft_label:
        if labels.shape != logits.shape:
            raise ValueError(
                f"float labels are probabilities, and need the logits' shape {logits.shape}, not "
                f"{labels.shape}; class numbers need an integer dtype"
            )
        impossible = (labels == 0) & (log_p == -np.inf)
        losses = -sum(labels * rules.WHERE(impossible, 0, log_p), axis)
        counted = losses.size
    else:
        chosen = _one_hot(values_of(labels), logits.shape, axis, ignore_index)
        losses = -sum(rules.WHERE(adopt(chosen), log_p, 0), axis, labels.ndim == logits.ndim)
        counted = int(np.count_nonzero(chosen))
    if reduction == "none":
        return losses
    if reduction == "sum":
        return sum(losses)
    if losses.dtype == np.float16:  # which may hold neither the sum nor the count
        return rules.CAST(sum(rules.CAST(losses, np.dtype("f4"))) / (counted or 1), losses.dtype)
    return sum(losses) / (counted or 1)


def _one_hot(labels: Any, shape: tuple[int, ...], axis: int, ignore_index: int) -> Any:
    if labels.dtype.kind not in "iu":
        raise TypeError(f"class numbers need an integer dtype, not {labels.dtype}")
    before, classes, after = shape[:axis], shape[axis], shape[axis + 1 :]
    if labels.shape not in (before + after, (*before, 1, *after)):
        raise ValueError(
            f"logits of shape {shape} need labels of shape {before + after}, not {labels.shape}"
        )
    labels = labels.reshape((*before, 1, *after))
    counted = labels != ignore_index
    wrong = counted & ((labels < 0) | (labels >= classes))
    if wrong.any():
        raise ValueError(f"label {labels[wrong][0]} is not one of the {classes} classes")
    return counted & (labels == np.arange(classes).reshape((classes, *[1] * len(after))))
