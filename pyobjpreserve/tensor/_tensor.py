"""The Tensor class: its own attributes, and the ops as methods and operators."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .._object import Object
from . import _engine, _hooks, _inplace, _interop, _math, _native, _random, _reductions, _shapes
from . import _rules as rules
from ._convert import PYTHON_SCALARS, as_array, as_index, as_operand
from ._layout import Layout, values_of
from ._native import TensorBase

_SERIAL_BITS = 36  # POBJ_SERIAL_BITS
_ARRAY_LIKE = _native.constant(
    (TensorBase, np.ndarray, np.generic, list, tuple, int, float, complex)
)
_WEAK_CONTAINERS = frozenset({"weakref", "_weakrefset"})


class Storage(Object, native="pyobjpreserve.Storage"):
    """The memory that a tensor and its aliases share."""

    __module__ = "pyobjpreserve.tensor"

    @property
    def nbytes(self) -> int:
        """Its size."""
        return _native.storage_facts(self)[1]

    def __repr__(self) -> str:
        return f"<Storage of {self.nbytes} bytes at {id(self):#x}>"


def _mixed(op: _native.Op, tensor: Tensor, other: Any, reflected: bool = False) -> Tensor:
    if type(other) not in PYTHON_SCALARS:
        if not isinstance(other, _ARRAY_LIKE):
            return NotImplemented  # type: ignore[no-any-return]
        other = as_operand(other, tensor)
    return op(other, tensor) if reflected else op(tensor, other)


class Tensor(TensorBase, Object, native="pyobjpreserve.Tensor"):
    """An array that remembers how it was computed. The constructor copies, like ``to_tensor``."""

    __module__ = "pyobjpreserve.tensor"

    _grad_hooks: dict[int, Any] | None = None
    _retained_in: dict[int, Any] | None = None
    _given_name: str | None = None

    def __init__(self, data: Any, dtype: DTypeLike | None = None, stop_gradient: bool = True):
        self._initialize(as_array(data, dtype), None)
        self.stop_gradient = stop_gradient

    @classmethod
    def _restore(cls, data: NDArray[Any], layout: Layout | None) -> Self:
        """Pickles name this method."""
        tensor = TensorBase.__new__(cls)
        tensor._initialize(as_array(data), layout)
        return tensor

    @property
    def name(self) -> str:
        """Unique in the process, unless you assign one."""
        if self._given_name is not None:
            return self._given_name
        return "tensor_{}_{}".format(*divmod(self._serial, 1 << _SERIAL_BITS))

    @name.setter
    def name(self, value: str) -> None:
        if not isinstance(value, str):
            raise TypeError(f"a tensor's name must be a str, not {type(value).__name__}")
        self._given_name = value

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def T(self) -> Tensor:
        """A view with the axes reversed."""
        return _shapes.transpose(self)

    def numpy(self) -> NDArray[Any]:
        """A copy of the elements."""
        return np.array(values_of(self), self.dtype, order="C")

    def item(self) -> Any:
        """The only element, as a Python number."""
        if self.size != 1:
            raise ValueError(f"only a tensor with one element is a number, not one of {self.shape}")
        return values_of(self).item()

    def tolist(self) -> Any:
        """The elements, as nested lists."""
        return values_of(self).tolist()

    def detach(self) -> Tensor:
        """A stopped tensor on the same storage."""
        return self._alias()

    def clone(self) -> Tensor:
        """A copy, through which gradients flow."""
        return rules.CLONE(self)

    def backward(self, grad: Any = None, retain_graph: bool = False) -> None:
        """Add this tensor's gradients to the leaves' ``.grad``. ``grad`` defaults to ones."""
        _engine.run_backward((self,), (grad,), retain_graph)

    def clear_grad(self) -> None:
        """Set ``.grad`` back to None."""
        self.grad = None

    def _clear_dataptr(self) -> None:
        self.release_data()

    def _is_initialized(self) -> bool:
        return self.has_data

    def is_dist(self) -> bool:
        """Whether this is a distributed tensor."""
        return self._layout is not None

    @property
    def process_mesh(self) -> Any:
        """The mesh of a distributed tensor, else None."""
        return None if self._layout is None else self._layout.mesh

    @property
    def placements(self) -> list[Any] | None:
        """One placement for each axis of the mesh; None for a plain tensor."""
        return None if self._layout is None else list(self._layout.placements)

    def local_value(self) -> Tensor:
        """This rank's shard of a distributed tensor; a plain tensor itself."""
        return self if self._layout is None else self._layout.local(self)

    register_hook = _hooks.register_hook
    retain_grads = _hooks.retain_grads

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

    def __add__(self, other: Any) -> Tensor:
        if isinstance(other, TensorBase):
            return rules.ADD(self, other)
        return _mixed(rules.ADD, self, other)

    def __radd__(self, other: Any) -> Tensor:
        return _mixed(rules.ADD, self, other, True)

    def __sub__(self, other: Any) -> Tensor:
        if isinstance(other, TensorBase):
            return rules.SUBTRACT(self, other)
        return _mixed(rules.SUBTRACT, self, other)

    def __rsub__(self, other: Any) -> Tensor:
        return _mixed(rules.SUBTRACT, self, other, True)

    def __mul__(self, other: Any) -> Tensor:
        if isinstance(other, TensorBase):
            return rules.MULTIPLY(self, other)
        return _mixed(rules.MULTIPLY, self, other)

    def __rmul__(self, other: Any) -> Tensor:
        return _mixed(rules.MULTIPLY, self, other, True)

    def __truediv__(self, other: Any) -> Tensor:
        if isinstance(other, TensorBase):
            return rules.DIVIDE(self, other)
        return _mixed(rules.DIVIDE, self, other)

    def __rtruediv__(self, other: Any) -> Tensor:
        return _mixed(rules.DIVIDE, self, other, True)

    def __pow__(self, other: Any) -> Tensor:
        return _mixed(rules.POWER, self, other)

    def __rpow__(self, other: Any) -> Tensor:
        return _mixed(rules.POWER, self, other, True)

    def __and__(self, other: Any) -> Tensor:
        return _mixed(rules.AND, self, other)

    def __rand__(self, other: Any) -> Tensor:
        return _mixed(rules.AND, self, other, True)

    def __or__(self, other: Any) -> Tensor:
        return _mixed(rules.OR, self, other)

    def __ror__(self, other: Any) -> Tensor:
        return _mixed(rules.OR, self, other, True)

    def __lt__(self, other: Any) -> Tensor:
        return _mixed(rules.LESS, self, other)

    def __le__(self, other: Any) -> Tensor:
        return _mixed(rules.LESS_EQUAL, self, other)

    def __gt__(self, other: Any) -> Tensor:
        return _mixed(rules.GREATER, self, other)

    def __ge__(self, other: Any) -> Tensor:
        return _mixed(rules.GREATER_EQUAL, self, other)

    def __eq__(self, other: Any) -> Any:
        # A weak container finds its key by comparing the tensor with itself.
        if other is self:
            caller = sys._getframe().f_back
            if caller is not None and caller.f_globals.get("__name__") in _WEAK_CONTAINERS:
                return True
        return _mixed(rules.EQUAL, self, other)

    def __ne__(self, other: Any) -> Any:
        return _mixed(rules.NOT_EQUAL, self, other)

    __hash__ = object.__hash__

    def __matmul__(self, other: Any) -> Tensor:
        return _math.matmul(self, other) if isinstance(other, _ARRAY_LIKE) else NotImplemented

    def __rmatmul__(self, other: Any) -> Tensor:
        return _math.matmul(other, self) if isinstance(other, _ARRAY_LIKE) else NotImplemented

    def __neg__(self) -> Tensor:
        return rules.NEGATIVE(self)

    def __pos__(self) -> Self:
        return self

    def __invert__(self) -> Tensor:
        return rules.INVERT(self)

    __abs__ = _math.abs

    def __getitem__(self, index: Any) -> Tensor:
        return rules.INDEX(self, as_index(index), self.shape)

    __setitem__ = _inplace.set_item

    def __len__(self) -> int:
        if self.ndim == 0:
            raise TypeError("a tensor with no axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        length = len(self)
        if length and self.requires_grad and _native.is_grad_enabled():
            return (row[0] for row in _shapes.split(self, length))
        return (self[i] for i in range(length))

    def __contains__(self, value: Any) -> bool:
        return isinstance(value, _ARRAY_LIKE) and bool(values_of(self == value).any())

    def __bool__(self) -> bool:
        if self.size != 1:
            raise ValueError(f"a tensor of shape {self.shape} is neither true nor false")
        return bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        if self.ndim or self.dtype.kind not in "iu":
            raise TypeError("only an integer tensor with no axes can be used as an integer")
        return operator.index(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    __repr__ = _interop.describe
    __array__ = _interop.array
    __array_ufunc__ = _interop.array_ufunc
    __array_function__ = _interop.array_function
    __dlpack__ = _interop.dlpack
    __reduce_ex__ = _interop.reduce
    __setstate__ = _interop.set_state

    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0  # the CPU
