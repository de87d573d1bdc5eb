"""The errors about a tensor that was changed in place, and which layer to name in them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .. import _native

if TYPE_CHECKING:
    from .._storage import Storage
    from .._tensor import Tensor
    from ._node import Node


def blame(tensor: Tensor, layer: type) -> None:
    """Note that the tensor's present version is the layer's doing."""
    if (storage := tensor._peek_storage()) is not None:
        storage._last_layer_write = layer.__name__, version_of(storage)


def version_of(storage: Storage) -> int:
    return _native.storage_facts(storage)[2]


def by_whom(storage: Storage | None, since: int) -> str:
    """Names the layer that last wrote to the storage, if that was after the given version."""
    name, version = (storage is not None and storage._last_layer_write) or ("", 0)
    return f" by the layer {name}" if version > since else ""


def changed_error(saver: str, saved: int, now: int, storage: Storage | None) -> RuntimeError:
    return RuntimeError(
        f"a tensor that {saver} saved for backward was changed in place{by_whom(storage, saved)}: "
        f"it was saved at version {saved} and is now at version {now}; clone() it before changing "
        "it"
    )


def _changed(node: Node, storage: Storage, saved: int) -> RuntimeError:
    return changed_error(node._node_name(), saved, version_of(storage), storage)


def _stale(tensor: Tensor) -> RuntimeError:
    writer = by_whom(tensor._peek_storage(), tensor.inplace_version - 1)
    remedy = (
        "use the layer's result, or have the layer return it after ctx.mark_dirty()"
        if writer
        else "take the view again after the change, write through the base tensor"
    )
    return RuntimeError(
        f"tensor {tensor.name} shares its storage with one that was changed in place{writer}, so "
        f"its history no longer describes its values: {remedy}, or clone() before changing"
    )


_native.install("changed", _changed)
_native.install("stale", _stale)
