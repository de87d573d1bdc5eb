"""Functions along axes that are more than an entry in the table of ops."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from .._convert import Axes, as_axes, as_axis, as_dtype, as_tensor
from .._layout import values_of
from .._native import adopt
from . import _rules as rules
from ._kernels import BLOCK
from ._table import public

if TYPE_CHECKING:
    from .._tensor import Tensor

# Two derivatives of its logarithm are still far from overflowing float32.
_LEAST_PROBABILITY = 1e-15


@public
def cumsum(x: Any, axis: int | None = None, dtype: DTypeLike | None = None) -> Tensor:
    """The running sums along an axis, or of the flattened tensor, after a cast to ``dtype``."""
    tensor = as_tensor(x)
    if axis is None or tensor.ndim == 0:
        tensor = tensor.flatten()
    along = as_axis(axis or 0, tensor.ndim)
    if dtype is None:
        return rules.CUMSUM(tensor, along, False)
    sums = rules.CUMSUM(tensor.cast(dtype), along, False)
    return sums if sums.dtype == as_dtype(dtype) else sums.cast(dtype)


@public
def norm(x: Any, p: float | str | None = None, axis: Axes = None, keepdim: bool = False) -> Tensor:
    """The ``p``-norm along one axis or of all the elements, by default the Euclidean one.

    Over two axes it is a matrix norm: "fro", which is the default, or ``p`` of 1 or infinity with
    either sign. Where a norm is 0, so is its derivative.
    """
    tensor = as_tensor(x)
    axes = as_axes(axis, tensor.ndim)
    if isinstance(p, str) and p != "fro":
        raise ValueError(f"p must be a number or 'fro', not {p!r}")
    if tensor.dtype.char == "e":  # whose squares overflow from 256 up
        return norm(tensor.cast("float32"), p, axis, keepdim).cast(tensor.dtype)
    sizes = abs(tensor if tensor.dtype.kind in "fc" else tensor.cast("float64"))
    if p is None or isinstance(p, str):
        return _vector_norm(sizes, 2, axes, keepdim)
    if axis is None or len(axes) == 1:
        return _vector_norm(sizes, p, axes, keepdim)
    if len(axes) != 2 or abs(p) not in (1, np.inf):
        raise ValueError(
            f"over several axes, norm() takes 'fro', or for two axes a p of 1 or infinity with "
            f"either sign; not p={p} over {axes}"
        )
    sums = sizes.sum(axes[abs(p) != 1], True)
    return sums.max(axes, keepdim) if p > 0 else sums.min(axes, keepdim)


def _vector_norm(sizes: Tensor, p: float, axes: tuple[int, ...], keep: bool) -> Tensor:
    if p == 0:
        return rules.SIGN(sizes).sum(axes, keep)
    if abs(p) == np.inf:
        return sizes.max(axes, keep) if p > 0 else sizes.min(axes, keep)
    return _power(_power(sizes, p).sum(axes, keep), 1 / p)


def _power(x: Tensor, exponent: float) -> Tensor:
    """A root has the derivative 0 at 0, instead of an infinite one."""
    if not 0 < exponent < 1:
        return x ** float(exponent)
    zero = x == 0
    return rules.WHERE(zero, 0, rules.WHERE(zero, 1, x) ** float(exponent))


@public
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
    if labels.dtype.kind == "f" if soft_label is None else soft_label:
        if labels.shape != logits.shape:
            raise ValueError(
                f"float labels are probabilities, and need the logits' shape {logits.shape}, not "
                f"{labels.shape}; class numbers need an integer dtype"
            )
        log_p = rules.LOG_SOFTMAX(logits, axis)
        impossible = (labels == 0) & (log_p == -np.inf)
        losses = -(labels * rules.WHERE(impossible, 0, log_p)).sum(axis)
        counted = losses.size
    else:
        numbers, used = _class_numbers(values_of(labels), logits.shape, axis, ignore_index)
        counted = int(np.count_nonzero(used))
        chosen = _log_probabilities(logits, numbers, None if counted == used.size else used, axis)
        losses = -chosen.sum(axis, labels.ndim == logits.ndim)
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    if losses.dtype == np.float16:  # which may hold neither the sum nor the count
        return (losses.cast("float32").sum() / (counted or 1)).cast(losses.dtype)
    return losses.sum() / (counted or 1)


def _log_probabilities(logits: Tensor, numbers: Any, used: Any, axis: int) -> Tensor:
    """Those of the numbered classes, and zero where a mask of those that are used says so."""

    def pick(values: Tensor, otherwise: int) -> Tensor:
        if logits.shape[axis]:
            values = rules.TAKE_ALONG(values, numbers, axis, logits.shape)
        return values if used is None else rules.WHERE(adopt(used), values, otherwise)

    # The exponentials are most of the work, and log_softmax takes them again in backward.
    if logits.size > BLOCK and logits.dtype.char in "fd" and logits._layout is None:
        probabilities = pick(rules.SOFTMAX(logits, axis), 1)
        if values_of(probabilities).min() > _LEAST_PROBABILITY:
            return rules.LOG(probabilities)
        del probabilities
    return pick(rules.LOG_SOFTMAX(logits, axis), 0)


def _class_numbers(labels: Any, shape: tuple[int, ...], axis: int, ignore_index: int) -> Any:
    """Indexes along the axis, and which of them count."""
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
    return np.where(counted, labels, 0).astype(np.intp), counted
