"""Making distributed tensors, and describing them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, cast, final

from numpy.typing import DTypeLike

from ..tensor import Tensor, to_tensor
from ._layout import FromLocal, MeshLayout, layout_of
from ._mesh import ProcessMesh
from ._placements import Placement, Shard, checked_placements
from ._rank import get_rank, link_for, running


def shard_tensor(
    data: Any,
    mesh: ProcessMesh,
    placements: Iterable[Placement],
    dtype: DTypeLike | None = None,
    *,
    stop_gradient: bool | None = None,
) -> Tensor:
    """A distributed tensor with a copy of this rank's part of ``data``, the same on every rank.

    It is a new leaf, which needs a gradient if ``data`` does. Only a tensor that was computed from
    others keeps its history, as with ``reshard``.
    """
    whole = data if isinstance(data, Tensor) else to_tensor(data, dtype)
    if stop_gradient is None:
        stop_gradient = whole.stop_gradient
    if whole.is_leaf or stop_gradient:
        whole = whole.detach()
    if dtype is not None and isinstance(data, Tensor):
        whole = whole.astype(dtype)
    result = reshard(whole, mesh, placements)
    if result.is_leaf:
        result.stop_gradient = stop_gradient
    return result


def reshard(t: Tensor, mesh: ProcessMesh, placements: Iterable[Placement]) -> Tensor:
    """A copy of ``t`` with other placements, or on another mesh. Gradients flow back to ``t``."""
    if not isinstance(t, Tensor):
        raise TypeError(f"reshard() needs a Tensor, not {type(t).__name__}: see shard_tensor()")
    checked = checked_placements(placements, mesh, t.ndim)
    if running.link is not None:
        link_for(tuple(mesh.process_ids))  # refuses ranks that do not exist
    source = layout_of(t)
    rank = get_rank() if source is None else source.rank
    return MeshLayout(mesh, checked, t.shape, rank).copy_of(t)


def dtensor_from_local(
    local_tensor: Tensor, mesh: ProcessMesh, placements: Iterable[Placement]
) -> Tensor:
    """The distributed tensor of which this is the calling rank's shard: a differentiable view.

    Shards may be uneven, so the ranks of the mesh tell each other their shapes.
    """
    if not isinstance(local_tensor, Tensor) or local_tensor.is_dist():
        found = "a distributed one" if isinstance(local_tensor, Tensor) else type(local_tensor)
        raise TypeError(f"dtensor_from_local() needs a plain Tensor, not {found}")
    checked, rank = checked_placements(placements, mesh, local_tensor.ndim), get_rank()
    if rank not in mesh:
        raise ValueError(f"rank {rank} is not in {mesh}, so it has no shard there")
    group, shapes = tuple(mesh.process_ids), {rank: local_tensor.shape}
    cuts = {i: p.axis for i, p in enumerate(checked) if isinstance(p, Shard)}
    if len(group) > 1 and (cuts or running.link is not None):
        what = f"dtensor_from_local() of a {local_tensor.ndim}-d {local_tensor.dtype} tensor"
        told = link_for(group).exchange(group, f"{what} placed as {list(checked)}", shapes[rank])
        shapes = dict(zip(group, told, strict=True))
    first = next(iter(shapes))  # so that every rank works out the same
    whole = list(shapes[first])
    for mesh_axis, axis in cuts.items():
        whole[axis] = sum(shapes[peer][axis] for peer in mesh._line(first, mesh_axis))
    for peer, shape in shapes.items():
        if shape != (expected := MeshLayout(mesh, checked, tuple(whole), peer).local_shape):
            raise ValueError(
                f"rank {peer}'s shard has the shape {shape}, but that of a tensor of shape "
                f"{tuple(whole)} placed as {list(checked)} has {expected}"
            )
    layout = MeshLayout(mesh, checked, tuple(whole), rank)
    return cast(Tensor, FromLocal.apply(local_tensor, layout))


@final
class DistInfo:
    """How a tensor is distributed. Equal if the meshes, placements and local shapes are."""

    __module__ = "pyobjpreserve.distributed"
    __slots__ = ("_layout",)

    _layout: MeshLayout

    def __init__(self) -> None:
        raise TypeError("a DistInfo is made by DistInfo.from_tensor()")

    @staticmethod
    def from_tensor(t: Tensor) -> DistInfo | None:
        """None for a plain tensor. It never communicates."""
        if not isinstance(t, Tensor):
            raise TypeError(f"DistInfo.from_tensor() needs a Tensor, not {type(t).__name__}")
        if (layout := layout_of(t)) is None:
            return None
        info = object.__new__(DistInfo)
        info._layout = layout
        return info

    @property
    def mesh(self) -> ProcessMesh:
        """The tensor's mesh."""
        return self._layout.mesh

    @property
    def placements(self) -> list[Placement]:
        """One for each axis of the mesh."""
        return list(self._layout.placements)

    @property
    def dims_mapping(self) -> list[int]:
        """For each axis of the tensor, the mesh axis that shards it, or -1."""
        layout = self._layout
        cuts = {p.axis: i for i, p in enumerate(layout.placements) if isinstance(p, Shard)}
        return [cuts.get(axis, -1) for axis in range(len(layout.shape))]

    @property
    def local_shape(self) -> tuple[int, ...]:
        """The shape of ``local_value()``."""
        layout = self._layout
        return layout.local_shape or ((0,) if layout.position is None else ())

    def _key(self) -> tuple[Any, ...]:
        return self._layout.mesh, self._layout.placements, self.local_shape

    def __eq__(self, other: object) -> bool:
        return self._key() == other._key() if isinstance(other, DistInfo) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        return (
            f"DistInfo(mesh={self.mesh}, placements={self.placements}, "
            f"dims_mapping={self.dims_mapping}, local_shape={self.local_shape})"
        )
