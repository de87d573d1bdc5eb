"""Elementwise functions that are more than an entry in the table of ops."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from .. import _warning
from .._convert import as_dtype, as_operand, as_operands, as_tensor, is_tensor
from .._layout import values_of
from .._native import adopt, call_with_grad
from . import _rules as rules
from ._table import public

if TYPE_CHECKING:
    from .._tensor import Tensor

_ACTIVATIONS = ("relu", "sigmoid", "softmax", "tanh")


@public
def clip(x: Any, min: Any = None, max: Any = None) -> Tensor:
    """Limit each element to ``[min, max]``. An element on a bound keeps its gradient."""
    result = as_tensor(x)
    if min is None and max is None:
        return rules.CLONE(result)
    if min is not None:
        result = rules.AT_LEAST(result, as_operand(min, result))
    if max is not None:
        result = rules.AT_MOST(result, as_operand(max, result))
    return result


@public
def where(condition: Any, x: Any, y: Any) -> Tensor:
    """``x`` where the condition holds, else ``y``."""
    mask = as_tensor(condition)
    if mask.dtype.kind in "fc":
        _warning.warn(
            f"the condition of where() is {mask.dtype}, and gets no gradient: the order is "
            "where(condition, x, y), also for condition.where(x, y). If this is meant, compare "
            "it with 0"
        )
    return rules.WHERE(mask, *as_operands(x, y))


@public
def scale(
    x: Any,
    scale: Any = 1.0,
    bias: float = 0.0,
    bias_after_scale: bool = True,
    act: str | None = None,
) -> Tensor:
    """``x * scale + bias``, or else ``(x + bias) * scale``, in the dtype of ``x``.

    ``act`` names an activation to apply then: "relu", "sigmoid", "softmax" or "tanh".
    """
    if act not in (None, *_ACTIVATIONS):
        raise ValueError(f"act must be None or one of {_ACTIVATIONS}, not {act!r}")
    tensor, factor = as_tensor(x), scale
    if is_tensor(factor) and factor.size == 1:
        factor = factor.reshape(())
    result: Tensor = tensor * factor + bias if bias_after_scale else (tensor + bias) * factor
    if result.dtype != tensor.dtype:
        result = cast(result, tensor.dtype)
    if act is not None:
        result = getattr(result, act)()
    return result


@public
def silu(x: Any) -> Tensor:
    """``x * sigmoid(x)``."""
    tensor = as_tensor(x)
    return tensor * rules.SIGMOID(tensor)


@public
def cast(x: Any, dtype: DTypeLike) -> Tensor:
    """A copy in another dtype. Casting floats to integers or bools stops the gradient."""
    return rules.CAST(as_tensor(x), as_dtype(dtype))


@public
def equal_all(x: Any, y: Any) -> Tensor:
    """Whether the shapes and all elements are equal, as a bool tensor with no axes."""
    return adopt(np.array(np.array_equal(*_arrays(x, y))))


@public
def allclose(
    x: Any, y: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Whether all of ``|x - y| <= atol + rtol * |y|``, as a bool tensor with no axes."""
    a, b = _arrays(x, y)
    return adopt(np.array(np.allclose(a, b, rtol, atol, equal_nan)))


def _arrays(x: Any, y: Any) -> tuple[Any, Any]:
    operands = call_with_grad(False, as_operands, x, y)
    a, b = (v if np.isscalar(v) else values_of(v) for v in operands)
    return a, b
