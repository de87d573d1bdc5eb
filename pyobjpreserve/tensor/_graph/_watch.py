"""What happens after an op while saved-tensor hooks, anomaly detection or recompute are on."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .. import _native
from . import _anomaly, _modes
from ._packing import pack_saved

if TYPE_CHECKING:
    from .._tensor import Tensor


def after_op(op: _native.Op, args: tuple[Any, ...], result: Tensor) -> None:
    state = _modes.current()
    for reader in state.readers:
        reader.derived(result, (op.name, *args))
    node = result.grad_fn if state.anomaly or state.hooks else None
    if state.anomaly:
        stack = _anomaly.forward_stack()
        if not state.inside_node and _anomaly.worst([result]):
            _anomaly.check(op.name, "forward", _anomaly.worst(args), [result], stack)
        if node is not None:
            node._forward_stack = stack
    if state.hooks and node is not None:
        pack_saved(node, state.hooks[-1], result)


_native.install("recorded", after_op)
