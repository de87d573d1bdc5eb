"""Which tensors belong to a layer that is running, perhaps on another thread."""

from __future__ import annotations

import contextlib
import os
from typing import TYPE_CHECKING, Any

from .. import _native, _nests
from .._graph._node import Node

if TYPE_CHECKING:
    from .._tensor import Tensor

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_native.forget_running_calls)


def is_a_layers_business(tensor: Tensor) -> bool:
    """Whether a layer answers for this tensor's gradient, so that leaving the graph loses none.

    On the layer's thread that holds for any tensor. Elsewhere, as on its pool, it holds for the
    layer's inputs, outputs and saved tensors, and for what the call has computed from those alone.
    """
    if _native.running_layer() is not None:
        return True
    return any(_belongs_to(tensor, *call) for call in _native.running_calls())


def _belongs_to(tensor: Tensor, ctx: Node, args: Any, kwargs: Any, began: _native.Moment) -> bool:
    tensors = list(_nests.tensors_in((args, kwargs)))
    with contextlib.suppress(RuntimeError):  # the layer will hear that they are spent or changed
        tensors += ctx._restore_saved(False)
    origins = [*ctx._edge_origins, *(each._origin() for each in tensors)]
    own = {(id(origin[0]), origin[1]) for origin in origins if origin is not None}
    pending, seen = [tensor._origin()], {id(ctx): ctx}
    while pending:
        origin = pending.pop()
        if origin is None or id(origin[0]) in seen or (id(origin[0]), origin[1]) in own:
            continue
        node = origin[0]
        if not isinstance(node, Node) or not _native.made_since(node, began):
            return False
        seen[id(node)] = node
        pending += node._edge_origins
    return True
