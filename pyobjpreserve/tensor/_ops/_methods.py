"""The ops as methods and operators of Tensor."""

# Each self is a Tensor, which mypy cannot know of a mixin.
# mypy: disable-error-code="misc"

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from .. import _native
from .._convert import PYTHON_SCALARS, as_index, as_operand
from .._graph import _inplace
from .._layout import values_of
from .._native import TensorBase
from . import _math, _random, _reductions, _shapes
from . import _rules as rules

if TYPE_CHECKING:
    from .._tensor import Tensor

_ARRAY_LIKE = _native.constant(
    (TensorBase, np.ndarray, np.generic, list, tuple, int, float, complex)
)


def operate(op: _native.Op, tensor: Tensor, other: Any, reflected: bool = False) -> Tensor:
    """Apply a binary operator, or give NotImplemented for an operand that is not array-like."""
    if type(other) not in PYTHON_SCALARS:
        if not isinstance(other, _ARRAY_LIKE):
            return NotImplemented  # type: ignore[no-any-return]
        other = as_operand(other, tensor)
    return op(other, tensor) if reflected else op(tensor, other)


class OpMethods:
    """A base of Tensor, and of nothing else."""

    __slots__ = ()

    @property
    def T(self: Tensor) -> Tensor:
        """A view with the axes reversed."""
        return _shapes.transpose(self)

    def clone(self: Tensor) -> Tensor:
        """A copy, through which gradients flow."""
        return rules.CLONE(self)

    add = _math.add
    subtract = _math.subtract
    multiply = _math.multiply
    divide = _math.divide
    pow = _math.pow
    matmul = _math.matmul
    maximum = _math.maximum
    minimum = _math.minimum
    exp = _math.exp
    log = _math.log
    sqrt = _math.sqrt
    square = _math.square
    abs = _math.abs
    sin = _math.sin
    cos = _math.cos
    tanh = _math.tanh
    sigmoid = _math.sigmoid
    relu = _math.relu
    clip = _math.clip
    where = _math.where
    cast = _math.cast
    equal_all = _math.equal_all
    allclose = _math.allclose
    astype = _math.cast
    sum = _reductions.sum
    mean = _reductions.mean
    max = _reductions.max
    min = _reductions.min
    argmax = _reductions.argmax
    softmax = _reductions.softmax
    log_softmax = _reductions.log_softmax
    cross_entropy = _reductions.cross_entropy
    reshape = _shapes.reshape
    flatten = _shapes.flatten
    transpose = _shapes.transpose
    split = _shapes.split
    dropout = _random.dropout
    add_ = _inplace.add_
    subtract_ = _inplace.subtract_
    multiply_ = _inplace.multiply_
    zero_ = _inplace.zero_
    copy_ = _inplace.copy_

    def __add__(self: Tensor, other: Any) -> Tensor:
        if isinstance(other, TensorBase):
            return rules.ADD(self, other)
        return operate(rules.ADD, self, other)

    def __radd__(self: Tensor, other: Any) -> Tensor:
        return operate(rules.ADD, self, other, True)

    def __sub__(self: Tensor, other: Any) -> Tensor:
        if isinstance(other, TensorBase):
            return rules.SUBTRACT(self, other)
        return operate(rules.SUBTRACT, self, other)

    def __rsub__(self: Tensor, other: Any) -> Tensor:
        return operate(rules.SUBTRACT, self, other, True)

    def __mul__(self: Tensor, other: Any) -> Tensor:
        if isinstance(other, TensorBase):
            return rules.MULTIPLY(self, other)
        return operate(rules.MULTIPLY, self, other)

    def __rmul__(self: Tensor, other: Any) -> Tensor:
        return operate(rules.MULTIPLY, self, other, True)

    def __truediv__(self: Tensor, other: Any) -> Tensor:
        if isinstance(other, TensorBase):
            return rules.DIVIDE(self, other)
        return operate(rules.DIVIDE, self, other)

    def __rtruediv__(self: Tensor, other: Any) -> Tensor:
        return operate(rules.DIVIDE, self, other, True)

    def __pow__(self: Tensor, other: Any) -> Tensor:
        return operate(rules.POWER, self, other)

    def __rpow__(self: Tensor, other: Any) -> Tensor:
        return operate(rules.POWER, self, other, True)

    def __and__(self: Tensor, other: Any) -> Tensor:
        return operate(rules.AND, self, other)

    def __rand__(self: Tensor, other: Any) -> Tensor:
        return operate(rules.AND, self, other, True)

    def __or__(self: Tensor, other: Any) -> Tensor:
        return operate(rules.OR, self, other)

    def __ror__(self: Tensor, other: Any) -> Tensor:
        return operate(rules.OR, self, other, True)

    def __lt__(self: Tensor, other: Any) -> Tensor:
        return operate(rules.LESS, self, other)

    def __le__(self: Tensor, other: Any) -> Tensor:
        return operate(rules.LESS_EQUAL, self, other)

    def __gt__(self: Tensor, other: Any) -> Tensor:
        return operate(rules.GREATER, self, other)

    def __ge__(self: Tensor, other: Any) -> Tensor:
        return operate(rules.GREATER_EQUAL, self, other)

    def __matmul__(self: Tensor, other: Any) -> Tensor:
        return _math.matmul(self, other) if isinstance(other, _ARRAY_LIKE) else NotImplemented

    def __rmatmul__(self: Tensor, other: Any) -> Tensor:
        return _math.matmul(other, self) if isinstance(other, _ARRAY_LIKE) else NotImplemented

    def __neg__(self: Tensor) -> Tensor:
        return rules.NEGATIVE(self)

    def __pos__(self) -> Self:
        return self

    def __invert__(self: Tensor) -> Tensor:
        return rules.INVERT(self)

    __abs__ = _math.abs

    def __getitem__(self: Tensor, index: Any) -> Tensor:
        return rules.INDEX(self, as_index(index), self.shape)

    __setitem__ = _inplace.set_item

    def __iter__(self: Tensor) -> Iterator[Tensor]:
        length = len(self)
        if length and self.requires_grad and _native.is_grad_enabled():
            return (row[0] for row in _shapes.split(self, length))
        return (self[i] for i in range(length))

    def __contains__(self: Tensor, value: Any) -> bool:
        return isinstance(value, _ARRAY_LIKE) and bool(values_of(self == value).any())
