"""Saved tensors that went through ``saved_tensors_hooks``."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from ..._notes import add_note
from .. import _native
from .._convert import as_tensor, is_tensor
from . import _changes, _modes

if TYPE_CHECKING:
    from .._tensor import Tensor
    from ._node import Node


class ChangedInPlace(Exception):
    """Raised by our own unpack hooks, with the saved and the present version."""


class _Pass(threading.local):
    # What lasts as long as the backward pass on this thread: the notes below, and what unpack hooks
    # keep.
    scratch: dict[Any, Any] | None = None
    hooked_storage = 0  # the key of the one whose hook is running, and which it must not write to


this_pass = _native.constant(_Pass())
RECORDED = "recorded"  # the pass has create_graph
REPLICATED = "replicated"  # the layout from which a plain tensor got the gradient of all the ranks
EMPLOYERS = "employers"  # the recomputed functions, on other threads, that may have asked for it


def _call_hook(hook: Callable[[Any], Any], argument: Any, storage_key: int) -> Any:
    outer = this_pass.hooked_storage
    try:
        this_pass.hooked_storage = storage_key
        return _native.call_with_grad(False, hook, argument)
    finally:
        this_pass.hooked_storage = outer


def exact[F: Callable[..., Any]](unpack: F) -> F:
    """Mark an unpack hook of ours: a result on the saved storage is the view that was saved."""
    vars(unpack)["_is_exact"] = True
    return unpack


def is_exact(unpack: Callable[..., Any]) -> bool:
    return getattr(unpack, "_is_exact", False) is True


@exact
def as_kept(alias: Tensor) -> Tensor:
    return alias


class Packed:
    """What ``pack`` made of a tensor, and what it takes to give the result its history back."""

    __slots__ = (
        *("kept", "origin", "original", "output", "shape", "storage", "unpack_hook", "value"),
        *("key", "version"),
    )

    def __init__(self, tensor: Tensor, hooks: _modes.Hooks, node: Node | None = None) -> None:
        origin = tensor._origin()
        # An output's origin is the node that keeps this object, which would make a cycle.
        self.output = origin[1] if origin and origin[0] is node else None
        self.origin = origin if self.output is None else None
        self.shape = tensor.shape
        storage = tensor._peek_storage()
        self.storage = None if storage is None else weakref.ref(storage)
        self.version, self.key = tensor.inplace_version, tensor._storage_key
        pack, self.unpack_hook = hooks
        for_layer = node is not None and node._node_op is None
        self.original = weakref.ref(tensor) if for_layer and is_exact(self.unpack_hook) else None
        self.value = _call_hook(pack, tensor, self.key)
        # A hook that keeps the tensor itself means to keep its data, released later or not.
        self.kept = storage if self.value is tensor else None

    def keep_instead(self, copy: Tensor) -> None:
        """Drop what ``pack`` made, for a copy of the tensor that nothing else holds."""
        self.value, self.unpack_hook, self.kept = copy, as_kept, None

    def unpack(self, name: str, node: Node | None = None) -> Tensor:
        storage = None if self.storage is None else self.storage()
        try:
            tensor = _call_hook(self.unpack_hook, self.value, 0 if storage is None else self.key)
            if not is_tensor(tensor) and not isinstance(tensor, (np.ndarray, np.generic)):
                raise TypeError(f"an unpack hook must return a Tensor, not {type(tensor).__name__}")
            if self.kept is not None and tensor is self.value:
                if node is None or node._node_op is not None:
                    tensor = tensor._alias()  # only a layer's tensors are refilled
                tensor._refill(self.kept)
            self._check_version(tensor)
        except ChangedInPlace as change:
            raise _changes.changed_error(name, change.args[0], change.args[1], storage) from None
        restored = self._original_or(as_tensor(tensor))
        if restored.shape != self.shape:
            raise ValueError(
                f"{name} saved a tensor of shape {self.shape}, but it was unpacked with shape "
                f"{restored.shape}"
            )
        origin = self.origin if node is None or self.output is None else (node, self.output)
        return restored if _same_place(restored._origin(), origin) else restored._alias(origin)

    def _original_or(self, restored: Tensor) -> Tensor:
        """A layer may use the attributes of what it saved, or set its ``.grad``."""
        original = None if self.original is None else self.original()
        if original is None or self.storage is None:
            return restored
        storage = self.storage()
        if storage is None or restored._peek_storage() is not storage:
            return restored
        original._refill(storage)
        return original if original._peek_storage() is storage else restored

    def _check_version(self, unpacked: Any) -> None:
        """A copy still has the saved values; anything in the same memory may not."""
        storage = None if self.storage is None else self.storage()
        if storage is None:
            return
        version = _native.storage_facts(storage)[2]
        if version != self.version and np.may_share_memory(
            _native.storage_bytes(storage), unpacked._array() if is_tensor(unpacked) else unpacked
        ):
            raise ChangedInPlace(self.version, version)


def _same_place(a: _native.Origin | None, b: _native.Origin | None) -> bool:
    return a is b or (a is not None and b is not None and a[0] is b[0] and a[1] == b[1])


def pack_saved(node: Node, hooks: _modes.Hooks, result: Tensor | None = None) -> None:
    """Replace what a new node has saved. ``result`` is an op's."""
    tensors = node._restore_saved(False)
    if not tensors:
        return
    if result is not None:
        tensors = tuple(result if tensor.grad_fn is node else tensor for tensor in tensors)
    try:
        node._packed_saved = [Packed(tensor, hooks, node) for tensor in tensors]
    except BaseException as error:
        add_note(error, f"raised while packing a tensor that {node._node_name()} saved")
        raise
    if result is None:
        node._save_flat(())
    else:
        node._unsave(None)  # an op's records also say which argument each was


def unpack_saved(node: Node, packed: list[Packed]) -> tuple[Tensor, ...]:
    name = node._node_name()
    return tuple(item.unpack(name, node) for item in packed)
