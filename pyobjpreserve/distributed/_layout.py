"""The layout that a distributed tensor carries: our side of the tensor layer's hook."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, cast

import numpy as np

from ..tensor import Node, PyLayer, Tensor, is_grad_enabled
from ..tensor._extend import Op, adopt, note_replicated
from ._compute import adopt_shard, check_same_mesh, compute
from ._link import Array
from ._placements import PARTIAL, REPLICATE
from ._rank import check_owner, running
from ._shards import Spread, broadcast, collect, move


class MeshLayout(Spread):
    """Pickles of distributed tensors name this class."""

    def compute(self, op: Op, args: tuple[Any, ...]) -> Tensor:
        return compute(self, op, args)

    def arrange(self, tensor: Tensor) -> Tensor:
        return tensor if layout_of(tensor) == self else self.copy_of(tensor)

    def arrange_gradient(self, grad: Tensor) -> Tensor:
        return self.for_gradient().arrange(grad)

    def replicate(self, tensor: Tensor) -> Tensor:
        if (layout := layout_of(tensor)) is not None:
            check_same_mesh(self, layout)
            return tensor
        layout = self.replicated(tensor.shape)
        if tensor.has_data:  # a copy, because a layer may write to its input
            return layout.copy_of(tensor)
        return cast(Tensor, ReplicateReleased.apply(tensor, layout))

    def gather(self, tensor: Tensor) -> Tensor:
        if self.position is None:
            raise RuntimeError(
                f"rank {self.rank} is not in {self.mesh}, so it cannot have the values of a tensor "
                "there: reshard() it to a mesh with this rank, or leave this to the mesh's ranks"
            )
        return _resharded(tensor, None)

    def local(self, tensor: Tensor) -> Tensor:
        if self.position is None and not self.shape:
            return adopt(np.empty(0, tensor.dtype))
        return cast(Tensor, ToLocal.apply(tensor))

    def agree(self, draws: Array) -> Array:
        group = tuple(self.mesh.process_ids)
        if running.link is None or self.position is None or len(group) == 1:
            return draws
        check_owner(self.rank)
        return broadcast(draws, self, group)

    def check_unshared(self, receivers: list[Tensor]) -> None:
        if (link := running.link) is None:
            return
        for tensor in receivers:
            if not tensor.is_dist() and (other := link.other_receiver(tensor)) is not None:
                raise RuntimeError(
                    f"ranks {other} and {link.rank} share the plain tensor {tensor.name}, and each "
                    "would add the whole gradient of a distributed op to it: make it inside the "
                    "function given to launch(), so that each rank has its own"
                )

    def long_axes(self) -> list[int]:
        """The axes of the mesh that have more than one rank."""
        return [axis for axis, length in enumerate(self.mesh.shape) if length > 1]

    def for_gradient(self) -> MeshLayout:
        """Each term of a pending sum gets the whole of the sum's gradient."""
        if PARTIAL not in self.placements:
            return self
        return self.placed([REPLICATE if p == PARTIAL else p for p in self.placements])

    def copy_of(self, tensor: Tensor) -> Tensor:
        """A new tensor with this layout and a storage of its own; differentiable."""
        return _resharded(tensor, self)


def layout_of(tensor: Tensor) -> MeshLayout | None:
    return cast(MeshLayout | None, tensor._layout)


def _resharded(tensor: Tensor, layout: MeshLayout | None) -> Tensor:
    if tensor.requires_grad and is_grad_enabled():
        return cast(Tensor, Reshard.apply(tensor, layout))
    return Reshard.forward(None, tensor, layout)


class Reshard(PyLayer):
    """To a layout, or with None to a plain tensor."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, layout: MeshLayout | None) -> Tensor:
        source = layout_of(tensor) or cast(MeshLayout, layout).replicated()
        target = layout or source.replicated()
        check_owner(source.rank)
        check_owner(target.rank)
        if source.rank != target.rank:
            raise RuntimeError(f"rank {source.rank}'s shard cannot become rank {target.rank}'s")
        own = tensor._array()
        array = move(own, source, target)
        # A slice would keep the whole alive.
        shared = array is own or array.base is not None
        return adopt_shard(array.copy() if shared else array, layout)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad  # the engine gives every gradient its receiver's layout


class ReplicateReleased(Reshard):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, layout: Any) -> Tensor:
        result = adopt_shard(np.empty(layout.local_shape, tensor.dtype), layout)
        result.release_data()
        return result


class ToLocal(PyLayer):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.layout, ctx.feeds_parts = tensor._layout, set()
        return tensor._alias(None, True, None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        layout = ctx.layout.for_gradient()
        if running.link is not None and layout.position is not None:
            for axis in layout.long_axes():
                if layout.placements[axis] == REPLICATE:
                    is_a_part = axis in ctx.feeds_parts and ctx.layout.placements[axis] != PARTIAL
                    _check_replicas(grad._array(), layout, axis, is_a_part)
        return FromLocal.apply(grad, layout)


def _check_replicas(grad: Array, layout: MeshLayout, axis: int, is_a_part: bool) -> None:
    first, *others = collect(grad, layout, axis, "comparison of the gradients")
    rounding = float(np.finfo(grad.dtype).eps) ** 0.5
    margin = rounding * float(np.abs(first[np.isfinite(first)]).max(initial=0))
    if is_a_part or not all(np.allclose(other, first, 0, margin, True) for other in others):
        raise RuntimeError(
            f"the replicas along axis {axis} of {layout.mesh} each have their own gradient "
            "for local_value(), and need the sum: compute with the distributed tensor itself, "
            "or add them up with all_reduce() in a PyLayer or a hook"
        )


class FromLocal(PyLayer):
    @staticmethod
    def forward(ctx: Any, shard: Tensor, layout: MeshLayout) -> Tensor:
        ctx.layout = layout
        return shard._alias(None, True, layout)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        layout = ctx.layout
        whole = {axis for axis in layout.long_axes() if layout.placements[axis] == REPLICATE}
        parts = set(layout.long_axes()) - whole
        if whole:
            note_replicated(layout)
        if parts:
            for source in _local_values_behind(ctx):
                if source.layout.mesh == layout.mesh:
                    source.feeds_parts |= parts
        return grad.local_value()


def _local_values_behind(node: Node) -> Iterator[Any]:
    """The calls of ``local_value()`` that lead to a node with no chance to communicate on the way.

    Their gradients are each rank's part of a sum, even where those parts happen to be equal.
    """
    seen, pending = set(), [node]
    while pending:
        for source, _ in pending.pop().next_functions:
            if source is not None and source not in seen and not source._grad_hooks:
                seen.add(source)
                if isinstance(source, ToLocal._backward_function):
                    yield source
                elif source._node_op is not None:
                    pending.append(source)
