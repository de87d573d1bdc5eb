"""Elementwise ops and matmul. Broadcasting and promotion are NumPy's."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from .._convert import as_dtype, as_operand, as_operands, as_tensor
from .._layout import values_of
from .._native import TensorBase, adopt, call_with_grad
from . import _rules as rules

if TYPE_CHECKING:
    from .._tensor import Tensor


def add(x: Any, y: Any) -> Tensor:
    """``x + y``."""
    return rules.ADD(*as_operands(x, y))


def subtract(x: Any, y: Any) -> Tensor:
    """``x - y``."""
    return rules.SUBTRACT(*as_operands(x, y))


def multiply(x: Any, y: Any) -> Tensor:
    """``x * y``."""
    return rules.MULTIPLY(*as_operands(x, y))


def divide(x: Any, y: Any) -> Tensor:
    """``x / y``."""
    return rules.DIVIDE(*as_operands(x, y))


def pow(x: Any, y: Any) -> Tensor:
    """``x ** y``."""
    return rules.POWER(*as_operands(x, y))


def maximum(x: Any, y: Any) -> Tensor:
    """The larger of each pair. A tie shares the gradient."""
    return rules.MAXIMUM(*as_operands(x, y))


def minimum(x: Any, y: Any) -> Tensor:
    """The smaller of each pair. A tie shares the gradient."""
    return rules.MINIMUM(*as_operands(x, y))


def exp(x: Any) -> Tensor:
    """e to the power of each element."""
    return rules.EXP(x if isinstance(x, TensorBase) else as_tensor(x))


def log(x: Any) -> Tensor:
    """The natural logarithm."""
    return rules.LOG(x if isinstance(x, TensorBase) else as_tensor(x))


def sqrt(x: Any) -> Tensor:
    """The square root."""
    return rules.SQRT(x if isinstance(x, TensorBase) else as_tensor(x))


def square(x: Any) -> Tensor:
    """``x * x``."""
    return rules.SQUARE(x if isinstance(x, TensorBase) else as_tensor(x))


def abs(x: Any) -> Tensor:
    """The absolute value. Its derivative at 0 is 0."""
    return rules.ABS(x if isinstance(x, TensorBase) else as_tensor(x))


def sin(x: Any) -> Tensor:
    """The sine."""
    return rules.SIN(x if isinstance(x, TensorBase) else as_tensor(x))


def cos(x: Any) -> Tensor:
    """The cosine."""
    return rules.COS(x if isinstance(x, TensorBase) else as_tensor(x))


def tanh(x: Any) -> Tensor:
    """The hyperbolic tangent."""
    return rules.TANH(x if isinstance(x, TensorBase) else as_tensor(x))


def sigmoid(x: Any) -> Tensor:
    """``1 / (1 + exp(-x))``, without overflow."""
    return rules.SIGMOID(x if isinstance(x, TensorBase) else as_tensor(x))


def relu(x: Any) -> Tensor:
    """``maximum(x, 0)``. Its derivative at 0 is 0."""
    return rules.RELU(x if isinstance(x, TensorBase) else as_tensor(x))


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


def where(condition: Any, x: Any, y: Any) -> Tensor:
    """``x`` where the condition holds, else ``y``."""
    return rules.WHERE(as_tensor(condition), *as_operands(x, y))


def cast(x: Any, dtype: DTypeLike) -> Tensor:
    """A copy in another dtype. Casting floats to integers or bools stops the gradient."""
    return rules.CAST(as_tensor(x), as_dtype(dtype))


def matmul(x: Any, y: Any, transpose_x: bool = False, transpose_y: bool = False) -> Tensor:
    """``x @ y``, after swapping the last two axes of either if asked."""
    if not (isinstance(x, TensorBase) and isinstance(y, TensorBase)):
        x, y = map(as_tensor, as_operands(x, y))
    a: Tensor = x
    b: Tensor = y
    if transpose_x and a.ndim > 1:
        a = rules.SWAP_LAST(a)
    if transpose_y and b.ndim > 1:
        b = rules.SWAP_LAST(b)
    if a.ndim > 1 and b.ndim > 1:
        return rules.MATMUL(a, b)
    if a.ndim == 0 or b.ndim == 0:
        raise ValueError(f"matmul needs at least one axis on each side, not {a.shape} @ {b.shape}")
    product = rules.MATMUL(a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b)
    return product[..., 0 if a.ndim == 1 else slice(None), 0 if b.ndim == 1 else slice(None)]


def equal_all(x: Any, y: Any) -> Tensor:
    """Whether the shapes and all elements are equal, as a bool tensor with no axes."""
    return adopt(np.array(np.array_equal(*_arrays(x, y))))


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
