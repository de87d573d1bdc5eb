"""Writing to a tensor's storage.

Each write computes the new values with an ordinary op, then stores them, and takes over their
history, only if the storage's version is still the one it started from. So writes from several
threads take effect in some order, and no lock is held across user code.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import _native
from .._convert import as_constant, as_index, as_operand, is_tensor
from .._layout import values_of
from .._ops import _rules as rules
from . import _hooks

if TYPE_CHECKING:
    from .._tensor import Tensor


def _is_recorded(x: Tensor, other: Any, name: str) -> bool:
    tracked = x.requires_grad or (is_tensor(other) and other.requires_grad)
    if not tracked or not _native.is_grad_enabled():
        return False
    if x.is_leaf and x.requires_grad:
        raise ValueError(
            f"{name} would overwrite {x.name}, a leaf that needs a gradient: do it under "
            "no_grad(), or on a clone()"
        )
    if x._guarded:
        raise ValueError(
            f"{name} cannot be recorded on {x.name}, a view of a leaf that needs a gradient or one "
            "made without history (under no_grad(), inside a PyLayer or by split()): use a clone()"
        )
    return True


def _update(x: Tensor, name: str, compute: Callable[[Tensor, Any], Tensor], other: Any) -> Tensor:
    while True:
        version = _native.version_for_write(x)
        recorded = _is_recorded(x, other, name)
        old, operand = x, other
        if recorded and compute is rules.MULTIPLY:  # it saves values that are about to change
            if is_tensor(other) and other.requires_grad:
                old = rules.CLONE(x)
            if is_tensor(other) and other._peek_storage() is x._peek_storage():
                operand = rules.CLONE(other)
        new = _fitted(compute(old, operand), x, name)
        if _native.write_in_place(x, version, ..., new._array(), new if recorded else None):
            if recorded:
                _hooks.follow_history(x)
            return x
        time.sleep(0)


def _fitted(new: Tensor, x: Tensor, name: str) -> Tensor:
    if new.shape != x.shape:
        raise ValueError(f"{name} cannot change a tensor's shape from {x.shape} to {new.shape}")
    if new.dtype != x.dtype:
        if not np.can_cast(new.dtype, x.dtype, "same_kind"):
            raise TypeError(f"{name} cannot store {new.dtype} values in a tensor of {x.dtype}")
        new = rules.CAST(new, x.dtype)
    if x._layout is not None:
        return x._layout.arrange(new)
    return new if new._layout is None else new._layout.gather(new)


def add_(x: Tensor, y: Any) -> Tensor:
    """Add ``y`` to ``x`` in place, and return ``x``."""
    return _update(_target(x), "add_()", rules.ADD, as_operand(y, x))


def subtract_(x: Tensor, y: Any) -> Tensor:
    """Subtract ``y`` from ``x`` in place, and return ``x``."""
    return _update(_target(x), "subtract_()", rules.SUBTRACT, as_operand(y, x))


def multiply_(x: Tensor, y: Any) -> Tensor:
    """Multiply ``x`` by ``y`` in place, and return ``x``."""
    return _update(_target(x), "multiply_()", rules.MULTIPLY, as_operand(y, x))


def zero_(x: Tensor) -> Tensor:
    """Fill ``x`` with zeros, and return it."""
    return _assign(_target(x), (...,), 0, "zero_()")


def copy_(x: Tensor, src: Any) -> Tensor:
    """Fill ``x`` with ``src``, broadcast and cast to fit, and return ``x``."""
    return _assign(_target(x), (...,), src, "copy_()")


def set_item(x: Tensor, index: Any, value: Any) -> None:
    _assign(x, as_index(index), value, "item assignment")


def _target(x: Tensor) -> Tensor:
    if not is_tensor(x):
        raise TypeError(f"an in-place op needs a Tensor to change, not {type(x).__name__}")
    return x


def _assign(x: Tensor, index: tuple[Any, ...], value: Any, name: str) -> Tensor:
    if not is_tensor(value):
        value = _native.adopt(as_constant(value, x.dtype))
    while True:
        version = _native.version_for_write(x)
        if _is_recorded(x, value, name) or x._layout is not None:
            return _update(x, name, lambda old, new: rules.ASSIGN(old, new, index), value)
        if _native.is_grad_enabled():  # either may be stopped, and yet share tracked values
            x._check_history()
            value._check_history()
        # With no history to make, touch only the selected elements. Fail before counting a version.
        values = np.empty(x._array()[index].shape, x.dtype)
        values[...] = values_of(value)
        if _native.write_in_place(x, version, index, values, None):
            return x
        time.sleep(0)
