"""The Tensor class: its own attributes, and what Python's protocols see of it."""

from __future__ import annotations

import math
import opcode
import operator
import sys
import weakref
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .._object import Object
from . import _engine, _inplace, _interop, _pickling
from ._convert import as_array, as_copy
from ._graph import _hooks
from ._layout import Layout, values_of
from ._methods import OpMethods, operate
from ._native import TensorBase, running_layer
from ._ops import _rules as rules

SERIAL_BITS = 36  # as in c/autograd/base.h


class Tensor(OpMethods, TensorBase, Object, native="pyobjpreserve.Tensor"):
    """An array that remembers how it was computed. The constructor copies, like ``to_tensor``."""

    __module__ = "pyobjpreserve.tensor"

    _grad_hooks: dict[int, Any] | None = None
    _retained_in: dict[int, Any] | None = None
    _given_name: str | None = None
    _compares_one_tensor = False  # this is x == x, for an x that has weak references

    def __init__(self, data: Any, dtype: DTypeLike | None = None, stop_gradient: bool = True):
        self._initialize(as_copy(data, dtype), None)
        self.stop_gradient = stop_gradient

    @classmethod
    def _restore(
        cls,
        data: NDArray[Any],
        layout: Layout | None,
        stop_gradient: bool = True,
        grad: Tensor | None = None,
        new: Any = None,
    ) -> Self:
        """Pickles name this method. ``new`` is the arguments and keywords of ``__new__``."""
        tensor = TensorBase.__new__(cls) if new is None else cls.__new__(cls, *new[0], **new[1])
        tensor._initialize(as_array(data), layout)
        tensor.stop_gradient, tensor.grad = stop_gradient, grad
        return tensor

    @property
    def name(self) -> str:
        """Unique in the process, unless you assign one."""
        if self._given_name is not None:
            return self._given_name
        return "tensor_{}_{}".format(*divmod(self._serial, 1 << SERIAL_BITS))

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
    def data(self) -> Tensor:
        """A ``detach()``. Assigning one makes this tensor use its storage, and records nothing."""
        return self._alias()

    @data.setter
    def data(self, source: Tensor) -> None:
        _inplace.set_data(self, source)

    @property
    def trainable(self) -> bool:
        """The same as ``requires_grad``."""
        return self.requires_grad

    @trainable.setter
    def trainable(self, value: bool) -> None:
        self.requires_grad = value

    def numpy(self) -> NDArray[Any]:
        """A copy of the elements."""
        if running_layer() is not None:
            _interop.warn_if_in_backward(self)
        return np.array(values_of(self), self.dtype, order="C")

    def item(self) -> Any:
        """The only element, as a Python number."""
        if self.ndim and self.size != 1:
            raise ValueError(f"only a tensor with one element is a number, not one of {self.shape}")
        if running_layer() is not None:
            _interop.warn_if_in_backward(self)
        return values_of(self).item()

    def tolist(self) -> Any:
        """The elements, as nested lists."""
        if running_layer() is not None:
            _interop.warn_if_in_backward(self)
        return values_of(self).tolist()

    def detach(self) -> Tensor:
        """A stopped tensor on the same storage."""
        return self._alias()

    def backward(
        self,
        grad: Any = None,
        retain_graph: bool = False,
        *,
        all_or_nothing: bool = True,
        grad_tensor: Any = None,
    ) -> None:
        """Add this tensor's gradients to the leaves' ``.grad``. ``grad`` defaults to ones.

        ``grad_tensor`` is Paddle's name for it. ``all_or_nothing`` is as for ``pt.backward``.
        """
        if grad_tensor is not None:
            if grad is not None:
                raise TypeError("backward() takes grad or grad_tensor, not both")
            grad = grad_tensor
        _engine.run_backward((self,), (grad,), retain_graph, all_or_nothing)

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

    def __eq__(self, other: Any) -> Any:
        if other is not self or not weakref.getweakrefcount(self):
            return operate(rules.EQUAL, self, other)
        # A table of weak references finds its key by asking whether x == x is true.
        if not self.has_data:
            return True
        result = rules.EQUAL(self, self)
        result._compares_one_tensor = bool(result._peek_array().all()) or _is_looked_up(self)
        return result

    def __ne__(self, other: Any) -> Any:
        return operate(rules.NOT_EQUAL, self, other)

    __hash__ = object.__hash__

    def __len__(self) -> int:
        if self.ndim == 0:
            raise TypeError("a tensor with no axes has no length")
        return self.shape[0]

    def __bool__(self) -> bool:
        if self._compares_one_tensor:
            return True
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
    __reduce_ex__ = _pickling.reduce
    __reduce__ = _pickling.reduce_plainly
    __getstate__ = _pickling.get_state
    __setstate__ = _pickling.set_state

    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0  # the CPU


def _is_looked_up(tensor: Tensor) -> bool:
    """Whether a weak table is comparing its key. Only for a NaN must that differ from ``x == x``.

    The table has a reference with a callback and compares it with another. It does so inside a
    subscript or a call, whereas the program's own ``==`` is the instruction that is running.
    """
    references, frame = weakref.getweakrefs(tensor), sys._getframe(1).f_back
    callbacks = filter(None, (getattr(reference, "__callback__", None) for reference in references))
    # With the GIL, the runtime has a callback too, which is a method of another weak reference.
    if len(references) < 2 or all(
        type(getattr(c, "__self__", 0)) is weakref.ref for c in callbacks
    ):
        return False
    return frame is None or opcode.opname[frame.f_code.co_code[frame.f_lasti]] != "COMPARE_OP"
