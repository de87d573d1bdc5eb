"""The operators of Tensor, and those of its methods that are not functions of the package."""

# Each self is a Tensor, which mypy cannot know of a mixin.
# mypy: disable-error-code="misc"

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from . import _inplace, _native, _warning
from ._convert import as_operand
from ._layers._running import is_a_layers_business
from ._layout import values_of
from ._native import TensorBase
from ._nests import PYTHON_SCALARS
from ._ops import _contraction, _math, _shapes
from ._ops import _rules as rules
from ._ops._public import TableMethods

if TYPE_CHECKING:
    from ._tensor import Tensor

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


def _set_up_operators() -> None:
    """TensorBase has these four, and their reflections."""
    _native.set_operators(rules.ADD, rules.SUBTRACT, rules.MULTIPLY, rules.DIVIDE)
    _native.install("operate", operate)


_set_up_operators()


def _augmented(symbol: str, operator: str) -> Callable[[Tensor, Any], Tensor]:
    """``x += y`` and the like bind a new tensor, except that they update a parameter."""

    def method(self: Tensor, other: Any) -> Any:
        if self.is_leaf and self.requires_grad:
            if _is_under_no_grad() and isinstance(other, _ARRAY_LIKE):
                return _inplace.update(self, f"`{symbol}`", getattr(type(self), operator), other)
            if symbol == "-=" and _looks_like_a_step(self, other):
                _warning.warn(
                    "`x -= y` binds x to a new tensor here, and leaves the parameter as it was: to "
                    "update it, do this under no_grad(); otherwise write x = x - y"
                )
        return getattr(self, operator)(other)

    return method


def _is_under_no_grad() -> bool:
    """A layer's methods record nothing either, and ``x *= 2`` must not change their inputs."""
    enabled, block = _native.get_grad()
    layer = _native.running_layer()
    return not enabled and (layer is None or (block is not None and block[2:] == (layer,)))


def _looks_like_a_step(parameter: Tensor, step: Any) -> bool:
    is_constant = not (isinstance(step, TensorBase) and step.requires_grad)
    return is_constant and parameter.grad is not None and not is_a_layers_business(parameter)


class OpMethods(TableMethods):
    """A base of Tensor, and of nothing else."""

    __slots__: tuple[str, ...] = ()

    grad: Tensor | None

    @property
    def T(self: Tensor) -> Tensor:
        """A view with the axes reversed."""
        return _shapes.transpose(self)

    def clone(self: Tensor) -> Tensor:
        """A copy, through which gradients flow."""
        return rules.CLONE(self)

    def dim(self: Tensor) -> int:
        """The same as ``ndim``."""
        return self.ndim

    def is_contiguous(self: Tensor) -> bool:
        """Whether the elements lie in C order, with no gaps. Always so for a distributed tensor."""
        return self._layout is not None or self._peek_array().flags.c_contiguous

    def contiguous(self: Tensor) -> Tensor:
        """This tensor if it is contiguous, and otherwise a ``clone()``, which is."""
        return self if self.is_contiguous() else self.clone()

    def set_value(self: Tensor, value: Any) -> None:
        """Overwrite the elements with others of the same shape. Nothing is recorded."""
        shape = value.shape if isinstance(value, TensorBase) else np.shape(value)
        if shape != self.shape:
            raise ValueError(f"set_value() needs the shape {self.shape}, not {shape}")
        _native.call_with_grad(False, _inplace.copy_, self, value)

    def clear_gradient(self: Tensor, set_to_zero: bool = False) -> None:
        """The same as ``clear_grad()``. With ``set_to_zero``, a gradient is replaced by zeros."""
        grad = self.grad
        if grad is None or not set_to_zero:
            self.grad = None
        else:
            self.grad = _native.call_with_grad(False, grad.clone).zero_()

    astype = _math.cast
    add_ = _inplace.add_
    subtract_ = _inplace.subtract_
    multiply_ = _inplace.multiply_
    zero_ = _inplace.zero_
    copy_ = _inplace.copy_

    def __floordiv__(self: Tensor, other: Any) -> Tensor:
        return operate(rules.FLOOR_DIVIDE, self, other)

    def __rfloordiv__(self: Tensor, other: Any) -> Tensor:
        return operate(rules.FLOOR_DIVIDE, self, other, True)

    def __mod__(self: Tensor, other: Any) -> Tensor:
        return operate(rules.REMAINDER, self, other)

    def __rmod__(self: Tensor, other: Any) -> Tensor:
        return operate(rules.REMAINDER, self, other, True)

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
        return (
            _contraction.matmul(self, other) if isinstance(other, _ARRAY_LIKE) else NotImplemented
        )

    def __rmatmul__(self: Tensor, other: Any) -> Tensor:
        return (
            _contraction.matmul(other, self) if isinstance(other, _ARRAY_LIKE) else NotImplemented
        )

    __iadd__ = _augmented("+=", "__add__")
    __isub__ = _augmented("-=", "__sub__")
    __imul__ = _augmented("*=", "__mul__")
    __itruediv__ = _augmented("/=", "__truediv__")
    __ifloordiv__ = _augmented("//=", "__floordiv__")
    __imod__ = _augmented("%=", "__mod__")
    __ipow__ = _augmented("**=", "__pow__")
    __imatmul__ = _augmented("@=", "__matmul__")

    def __neg__(self: Tensor) -> Tensor:
        return rules.NEGATIVE(self)

    def __pos__(self) -> Self:
        return self

    def __invert__(self: Tensor) -> Tensor:
        return rules.INVERT(self)

    def __abs__(self: Tensor) -> Tensor:
        return rules.ABS(self)

    __getitem__ = _shapes.get_item
    __setitem__ = _inplace.set_item

    def __iter__(self: Tensor) -> Iterator[Tensor]:
        length = len(self)
        if length and self.requires_grad and _native.is_grad_enabled():
            return (row[0] for row in _shapes.split(self, length))
        return (self[i] for i in range(length))

    def __contains__(self: Tensor, value: Any) -> bool:
        return isinstance(value, _ARRAY_LIKE) and bool(values_of(self == value).any())
