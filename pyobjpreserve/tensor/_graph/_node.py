"""A node of the autograd graph."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..._object import Object
from .. import _native

if TYPE_CHECKING:
    import traceback

    from .._tensor import Tensor
    from ._packing import Packed


class Node(_native.NodeBase, Object, native="pyobjpreserve.Node"):
    """What ``grad_fn`` is: one recorded op, or a layer's context."""

    __module__ = "pyobjpreserve.tensor"

    # Most nodes never get a wrapper, let alone any of these.
    _grad_hooks: dict[int, Any] | None = None
    _grad_retainers: dict[int, Any] | None = None
    _packed_saved: list[Packed] | None = None
    _forward_stack: traceback.StackSummary | None = None

    def name(self) -> str:
        """The op's name, or the layer's class name followed by "Backward"."""
        return self._node_name()

    def _node_name(self) -> str:  # a layer may set ctx.name to something of its own
        op = self._node_op
        return type(self).__name__ if op is None else op.name

    @property
    def next_functions(self) -> tuple[tuple[Node | None, int], ...]:
        """For each input, the node that made it and which of its outputs it was.

        A leaf or a stopped input gives ``(None, 0)``.
        """
        found = [
            (origin[0], origin[1]) if origin and isinstance(origin[0], Node) else (None, 0)
            for origin in self._edge_origins
        ]
        by_position = dict(zip(self._edge_positions, found, strict=True))
        return tuple(by_position.get(i, (None, 0)) for i in range(self._input_places))

    def _run_layer(self, grads: list[Tensor | None]) -> list[Any]:
        raise NotImplementedError(f"{self._node_name()} has no backward")

    def _forget_saved(self) -> None:
        """The node is spent."""
        if self._packed_saved is not None:
            self._packed_saved = None

    def __repr__(self) -> str:
        return f"<{self._node_name()} node at {id(self):#x}>"
