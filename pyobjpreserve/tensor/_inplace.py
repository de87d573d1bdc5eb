"""Writing to a tensor's storage.

Each write computes the new values with an ordinary op, then stores them, and takes over their
history, only if the storage's version is still the one it started from. So writes from several
threads take effect in some order, and no lock is held across user code.

A slow write could lose that race for ever to quick ones. So after losing it claims the next turn,
for a little longer than it takes. A claim runs out by itself, so no interrupt or fork strands one.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from . import _native
from ._convert import as_constant, as_index, as_operand, is_tensor
from ._graph import _changes, _helpers, _hooks, _modes
from ._graph._packing import this_pass
from ._layout import values_of
from ._ops import _rules as rules
from ._storage import Storage

if TYPE_CHECKING:
    from ._tensor import Tensor


_SLOW_SECONDS = 1e-4
# By storage: the thread whose turn it is, and until when.
_claims: dict[int, tuple[int, float]] = _native.constant({})


def _version_in_turn(x: Tensor) -> int:
    while _claims and (claim := _claims.get(x._storage_key)) and claim[0] != threading.get_ident():
        if time.monotonic() > claim[1]:
            _claims.pop(x._storage_key, None)
        time.sleep(0.0002)
    return _native.version_for_write(x)


def _try_write(
    x: Tensor, version: int, index: Any, values: Any, heir: Tensor | None, began: float
) -> bool:
    """``began`` is when the caller started to compute the values."""
    done = _native.write_in_place(x, version, index, values, heir)
    if done and (layer := _native.running_layer()):
        _changes.blame(x, layer)
    if _claims and _claims.get(x._storage_key, (0,))[0] == threading.get_ident():
        _claims.pop(x._storage_key, None)
    if not done:
        now = time.monotonic()
        if now - began > _SLOW_SECONDS:
            _claims.setdefault(x._storage_key, (threading.get_ident(), now + 4 * (now - began)))
        time.sleep(0)
    return done


def _is_recorded(x: Tensor, other: Any, name: str) -> bool:
    """Whether the write needs a history. Raises if it must not be made."""
    if this_pass.hooked_storage and this_pass.hooked_storage == x._storage_key:
        raise RuntimeError(
            f"{name} in a pack or unpack hook would change the tensor that is saved, and every "
            "other use of it: compute a new tensor instead"
        )
    if x._is_early_view and _native.is_grad_enabled():
        raise ValueError(
            f"{name} would overwrite a leaf that needs a gradient, of which {x.name} is a view: "
            "do it under no_grad(), or on a clone()"
        )
    tracked = x.requires_grad or (isinstance(other, _native.TensorBase) and other.requires_grad)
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


def _before_write(x: Tensor, name: str) -> None:
    if (storage := x._peek_storage()) is not None:
        _helpers.before_change(_helpers.employers(), [storage], f"{name} to {x.name}")


def update(x: Tensor, name: str, compute: Callable[[Tensor, Any], Tensor], other: Any) -> Tensor:
    state = _modes.current()
    if _helpers.active and state.replay is None:
        _before_write(x, name)
    while True:
        version, began = _version_in_turn(x), time.monotonic()
        recorded = _is_recorded(x, other, name)
        if state.replay is not None and state.replay.skips_write(x, recorded):
            return x
        old, operand = x, other
        if recorded and compute is rules.MULTIPLY:  # it saves values that are about to change
            if is_tensor(other) and other.requires_grad:
                old = rules.CLONE(x)
            if is_tensor(other) and other._storage_key == x._storage_key:
                operand = rules.CLONE(other)
        new = _fitted(compute(old, operand), x, name)
        if _try_write(x, version, ..., new._peek_array(), new if recorded else None, began):
            break
    if recorded:
        _hooks.follow_history(x)
    for reader in state.readers:
        reader.derived(x, (name, new))
    return x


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
    return update(_target(x), "add_()", rules.ADD, as_operand(y, x))


def subtract_(x: Tensor, y: Any) -> Tensor:
    """Subtract ``y`` from ``x`` in place, and return ``x``."""
    return update(_target(x), "subtract_()", rules.SUBTRACT, as_operand(y, x))


def multiply_(x: Tensor, y: Any) -> Tensor:
    """Multiply ``x`` by ``y`` in place, and return ``x``."""
    return update(_target(x), "multiply_()", rules.MULTIPLY, as_operand(y, x))


def zero_(x: Tensor) -> Tensor:
    """Fill ``x`` with zeros, and return it."""
    return _assign(_target(x), (...,), 0, "zero_()")


def copy_(x: Tensor, src: Any) -> Tensor:
    """Fill ``x`` with ``src``, broadcast and cast to fit, and return ``x``."""
    return _assign(_target(x), (...,), src, "copy_()")


def set_item(x: Tensor, index: Any, value: Any) -> None:
    _assign(x, as_index(index), value, "item assignment")


def set_data(x: Tensor, source: Tensor) -> None:
    """Move ``x`` to the storage of ``source``. Its old one stays as it is, for whoever saved it."""
    if not is_tensor(source):
        raise TypeError(f".data must be a Tensor, not {type(source).__name__}: see set_value()")
    if (source.shape, source.dtype, source._layout) != (x.shape, x.dtype, x._layout):
        raise ValueError(
            f".data cannot change a tensor's shape, dtype or placements: {x.name} is {x.dtype} "
            f"{x.shape}, and was given {source.dtype} {source.shape}; make a new tensor instead"
        )
    state = _modes.current()
    if _helpers.active and state.replay is None:
        _helpers.before_change(_helpers.employers(), [x], f"assigning {x.name}.data")
    if state.replay is not None and state.replay.skips_write(x, False):
        return
    if x._rebind(source):
        return
    if source._is_view and not source._is_sole_user():
        raise ValueError(
            f"{x.name} cannot share the memory of a view whose elements lie in other places than "
            "its own: assign a clone() to .data, or use set_value()"
        )
    if not x._rebind(_native.call_with_grad(False, source.clone)):  # x is not contiguous
        copy = x.detach()
        copy.release_data()
        copy._refill(Storage(x.storage().nbytes))
        x._rebind(_native.call_with_grad(False, copy_, copy, source))


def _target(x: Tensor) -> Tensor:
    if not isinstance(x, _native.TensorBase):
        raise TypeError(f"an in-place op needs a Tensor to change, not {type(x).__name__}")
    return x


def _assign(x: Tensor, index: tuple[Any, ...], value: Any, name: str) -> Tensor:
    if not is_tensor(value):
        value = _native.adopt(as_constant(value, x.dtype))
    state = _modes.current()
    if _helpers.active and state.replay is None:
        _before_write(x, name)
    while True:
        version, began = _version_in_turn(x), time.monotonic()
        if _is_recorded(x, value, name) or x._layout is not None:
            return update(x, name, lambda old, new: rules.ASSIGN(old, new, index), value)
        if state.replay is not None and state.replay.skips_write(x, False):
            return x
        heir = _check_constants(x, index, value) if _native.is_grad_enabled() else None
        for reader in state.readers:
            reader.read(x, False)
            reader.read(value, False)
            reader.derived(x, (name, x, value, index))
        # With no history to make, touch only the selected elements. Fail before counting a version.
        values = np.empty(x._peek_array()[index].shape, x.dtype)
        values[...] = value._peek_array() if value._layout is None else values_of(value)
        if _try_write(x, version, index, values, heir, began):
            return x


def _check_constants(x: Tensor, index: tuple[Any, ...], value: Tensor) -> Tensor | None:
    """Either may be stopped, and yet share tracked values.

    If a layer left ``x`` so, overwriting all of it ends that, so that a buffer can be used again.
    The result is then a tensor whose lack of a history it should inherit.
    """
    value._check_history()
    try:
        x._check_history()
    except RuntimeError:
        if len(index) > 1 or not _changes.by_whom(x._peek_storage(), x.inplace_version - 1):
            raise
        return value
    return None
