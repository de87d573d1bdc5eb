"""Which elements a rank holds, and moving them from one arrangement to another. Arrays only."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from ._link import Array
from ._mesh import ProcessMesh
from ._placements import PARTIAL, REPLICATE, Placement, Placements, Shard
from ._rank import link_for

type Shape = tuple[int, ...]


@dataclass(frozen=True)
class Spread:
    """How a tensor of this global shape lies on a mesh, as one rank sees it."""

    mesh: ProcessMesh
    placements: Placements
    shape: Shape
    rank: int

    @cached_property
    def position(self) -> tuple[int, ...] | None:
        """None for a rank outside the mesh."""
        return self.mesh._position(self.rank)

    @cached_property
    def local_shape(self) -> Shape:
        """Outside the mesh, all zeros: a scalar still has one element there, which is not used."""
        if self.position is None:
            return (0,) * len(self.shape)
        sizes = list(self.shape)
        for mesh_axis, placement in enumerate(self.placements):
            if isinstance(placement, Shard):
                chunk = self.chunk(mesh_axis, placement.axis)
                sizes[placement.axis] = chunk.stop - chunk.start
        return tuple(sizes)

    def chunk(self, mesh_axis: int, axis: int) -> slice:
        assert self.position is not None
        length, step = self.shape[axis], self._step(mesh_axis, axis)
        start = self.position[mesh_axis] * step
        return slice(min(start, length), min(start + step, length))

    def ends_in_one(self, mesh_axis: int, axis: int) -> bool:
        """Whether longer chunks are followed by one of length 1."""
        step = self._step(mesh_axis, axis)
        return step > 1 and self.shape[axis] % step == 1

    def cuts_alike(self, mesh_axis: int, length: int, other: int) -> bool:
        """Whether chunks of these two lengths end at the same fractions of them."""
        count = self.mesh.shape[mesh_axis]
        return -(-length // count) * other == -(-other // count) * length

    def _step(self, mesh_axis: int, axis: int) -> int:
        return -(-self.shape[axis] // self.mesh.shape[mesh_axis])

    def placed(self, placements: Sequence[Placement], shape: Shape | None = None) -> Self:
        shape = self.shape if shape is None else shape
        return type(self)(self.mesh, tuple(placements), shape, self.rank)

    def replicated(self, shape: Shape | None = None) -> Self:
        return self.placed([REPLICATE] * self.mesh.ndim, shape)

    def describe(self, array: Array) -> str:
        return (
            f"a {array.dtype.name} tensor of shape {self.shape} placed as {list(self.placements)}"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.mesh, self.placements, self.shape, self.rank)


def move(array: Array, source: Spread, target: Spread) -> Array:
    """This rank's part under ``target``, from its part under ``source``. It may be a view."""
    if source.mesh != target.mesh:
        whole = _hand_over(move(array, source, source.replicated()), source, target.mesh)
        array, source = whole, target.replicated()
    if target.position is None:
        return np.zeros(target.local_shape, array.dtype)
    if source.placements == target.placements:
        return array
    pairs = enumerate(zip(source.placements, target.placements, strict=True))
    changes = [(mesh_axis, old, new) for mesh_axis, (old, new) in pairs if old != new]
    for mesh_axis, old, _ in changes:  # sums first, while the arrays are small
        if old == PARTIAL and len(group := source.mesh._line(source.rank, mesh_axis)) > 1:
            array = link_for(group).all_reduce(group, f"the sum of {source.describe(array)}", array)
    for mesh_axis, old, _ in changes:
        if isinstance(old, Shard):
            array = np.concatenate(collect(array, source, mesh_axis, "gather"), old.axis)
    for mesh_axis, _, new in changes:
        if isinstance(new, Shard):
            array = array[*[slice(None)] * new.axis, target.chunk(mesh_axis, new.axis)]
        elif new == PARTIAL and target.position[mesh_axis]:
            array = np.zeros_like(array)
    return array


def collect(array: Array, spread: Spread, mesh_axis: int, action: str) -> list[Array]:
    """The arrays of all the ranks along a mesh axis, to be read only."""
    group = spread.mesh._line(spread.rank, mesh_axis)
    if len(group) == 1:
        return [array]
    return link_for(group).all_gather(group, f"the {action} of {spread.describe(array)}", array)


def broadcast(array: Array, spread: Spread, group: tuple[int, ...]) -> Array:
    """The first member's array, in a new one."""
    what = f"the broadcast of {spread.describe(array)}"
    given = array if spread.rank == group[0] else np.empty(0, array.dtype)
    return link_for(group).all_gather(group, what, given)[0].copy()


def _hand_over(whole: Array, source: Spread, mesh: ProcessMesh) -> Array:
    """Give the whole tensor to the ranks of another mesh that do not have it."""
    newcomers = [rank for rank in mesh.process_ids if rank not in source.mesh]
    group = (source.mesh.process_ids[0], *newcomers)
    return broadcast(whole, source, group) if newcomers and source.rank in group else whole
