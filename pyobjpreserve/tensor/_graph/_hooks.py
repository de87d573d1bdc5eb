"""Gradient hooks, and keeping the gradient of a tensor that is not a leaf.

Both live in the ``__dict__`` of the leaf or node that receives the gradient, where the collector
sees them. Each change is one call on a dict, so threads need no lock.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..._notes import add_note
from .. import _native
from .._convert import is_tensor
from . import _helpers, _modes

if TYPE_CHECKING:
    from .._tensor import Tensor
    from ._node import Node

type Hook = Callable[[Tensor], Any]

# Attributes that belong to one place in a graph, and so to no copy of a tensor.
PRIVATE = frozenset({"_grad_hooks", "_retained_in", "_compares_one_tensor"})


class HookHandle:
    """What ``register_hook`` returns."""

    def __init__(self, hooks: dict[int, Hook], key: int) -> None:
        self._hooks = hooks
        self._key = key

    def remove(self) -> bool:
        """Unregister the hook. False if it was already removed."""
        return self._hooks.pop(self._key, None) is not None


def _origin_of(tensor: Tensor, action: str) -> _native.Origin:
    origin = tensor._origin()
    if origin is None:
        raise RuntimeError(f"cannot {action} {tensor.name}, whose stop_gradient is True")
    return origin


def register_hook(tensor: Tensor, fn: Hook) -> HookHandle:
    """Call ``fn(grad)`` when the gradient is complete. A result other than None replaces it."""
    if not callable(fn):
        raise TypeError(f"a hook must be callable, not {type(fn).__name__}")
    owner, index = _origin_of(tensor, "register a hook on")
    replay = _modes.current().replay
    if replay is not None and not _native.made_since(owner, replay.began):
        return HookHandle({}, 0)  # the first run has registered it there
    if _helpers.active and replay is None:
        _helpers.before_change(_helpers.employers(), [owner], f"{tensor.name}.register_hook()")
    hooks = vars(owner).setdefault("_grad_hooks", {}).setdefault(index, {})
    key = _native.now()[0]
    hooks[key] = fn
    return HookHandle(hooks, key)


def run_hooks(owner: Node | Tensor, index: int, grad: Tensor) -> Tensor:
    """Gives a tensor that no hook has seen, since a hook may keep what it saw."""
    hooks = (owner._grad_hooks or {}).get(index)
    if not hooks:
        return grad
    shape, dtype = grad.shape, grad.dtype
    try:
        for key, hook in hooks.copy().items():
            result = hook(grad) if key in hooks else None
            if result is None:
                continue
            if not is_tensor(result):
                raise TypeError(f"a hook must return a Tensor or None, not {type(result).__name__}")
            if result.shape != shape:
                raise ValueError(f"a hook must return the shape {shape}, not {result.shape}")
            grad = result
    except BaseException as error:
        place = owner.name if is_tensor(owner) else f"output {index} of {owner._node_name()}"
        add_note(error, f"raised in a gradient hook on {place}")
        raise
    return grad.clone() if grad.dtype == dtype else grad.astype(dtype)


def retain_grads(tensor: Tensor) -> None:
    """Have backward fill in ``.grad``, as it does for a leaf."""
    owner, index = _origin_of(tensor, "retain the gradient of")
    if is_tensor(owner):
        return
    place = vars(owner).setdefault("_grad_retainers", {}).setdefault(index, {})
    place[tensor._serial] = weakref.ref(tensor)
    tensor._retained_in = place


def follow_history(tensor: Tensor) -> None:
    """After an in-place change, a retained ``.grad`` is that of the new values."""
    place = tensor._retained_in
    if place is not None:
        place.pop(tensor._serial, None)
        if tensor.requires_grad:
            retain_grads(tensor)


def retainers(node: Node, index: int) -> list[Tensor]:
    references = (node._grad_retainers or {}).get(index, {}).copy().values()
    return [tensor for reference in references if (tensor := reference()) is not None]
