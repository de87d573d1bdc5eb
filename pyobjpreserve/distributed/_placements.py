"""What one axis of a mesh does to a tensor."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import final

from ._mesh import ProcessMesh

type Placements = tuple[Placement, ...]


class Placement:
    """The base of ``Shard``, ``Replicate`` and ``Partial``."""

    __module__ = "pyobjpreserve.distributed"
    __slots__ = ()


@final
@dataclass(frozen=True, slots=True)
class Shard(Placement):
    """Each position holds one chunk of the tensor's ``axis``."""

    __module__ = "pyobjpreserve.distributed"

    axis: int
    """The axis of the tensor that is split."""

    def __post_init__(self) -> None:
        if isinstance(self.axis, bool) or not hasattr(self.axis, "__index__"):
            raise TypeError(f"Shard() needs an integer axis, not {self.axis!r}")
        object.__setattr__(self, "axis", operator.index(self.axis))

    def __repr__(self) -> str:
        return f"Shard({self.axis})"


@final
@dataclass(frozen=True, slots=True)
class Replicate(Placement):
    """Each position holds the same values."""

    __module__ = "pyobjpreserve.distributed"


@final
@dataclass(frozen=True, slots=True)
class Partial(Placement):
    """The tensor is the sum of what the positions hold."""

    __module__ = "pyobjpreserve.distributed"


REPLICATE, PARTIAL = Replicate(), Partial()


def checked_placements(given: Iterable[Placement], mesh: ProcessMesh, ndim: int) -> Placements:
    """One for each axis of the mesh, with no negative tensor axis."""
    if not isinstance(mesh, ProcessMesh):
        raise TypeError(f"mesh must be a ProcessMesh, not {type(mesh).__name__}")
    if not isinstance(given, Iterable):
        raise TypeError(f"placements must be a list, with one for each mesh axis, not {given!r}")
    placements: list[Placement] = []
    for placement in given:
        if not isinstance(placement, Shard | Replicate | Partial):
            raise TypeError(
                f"a placement must be Shard(axis), Replicate() or Partial(), not {placement!r}"
            )
        if len(placements) == mesh.ndim:
            raise ValueError(f"there are more placements than the mesh's {mesh.ndim} axes")
        if isinstance(placement, Shard):
            if not -ndim <= placement.axis < ndim:
                raise ValueError(f"{placement} names an axis that a {ndim}-d tensor does not have")
            placement = Shard(placement.axis % ndim)
            if placement in placements:
                raise ValueError(
                    f"tensor axis {placement.axis} can be sharded by one mesh axis only"
                )
        placements.append(placement)
    return (*placements, *[REPLICATE] * (mesh.ndim - len(placements)))
