"""The layout that a distributed tensor carries: our side of the tensor layer's hook."""

from __future__ import annotations

from typing import Any, cast

import numpy as np

from ..tensor import PyLayer, Tensor, is_grad_enabled
from ..tensor._extend import Op, adopt
from ._compute import adopt_shard, check_same_mesh, compute
from ._link import Array
from ._placements import PARTIAL, REPLICATE
from ._rank import check_owner, running
from ._shards import Spread, broadcast, move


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
        ctx.layout = tensor._layout
        return tensor._alias(None, True, None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return FromLocal.apply(grad, ctx.layout.for_gradient())


class FromLocal(PyLayer):
    @staticmethod
    def forward(ctx: Any, shard: Tensor, layout: MeshLayout) -> Tensor:
        return shard._alias(None, True, layout)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad.local_value()
