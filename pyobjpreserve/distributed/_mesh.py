"""A grid of ranks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any, final

import numpy as np

from ._groups import Group
from ._rank import get_rank


@final
class ProcessMesh:
    """Ranks arranged in a grid, given as nested lists. It is immutable, and equal by value."""

    __module__ = "pyobjpreserve.distributed"
    __slots__ = ("_grid", "_hash", "_key", "_positions")

    def __init__(self, ids: Any, dim_names: Iterable[str] | None = None) -> None:
        try:
            grid = np.array(ids)
        except ValueError:
            raise ValueError(f"a mesh needs a rectangular grid of ranks, not {ids!r}") from None
        if grid.size == 0:
            raise ValueError("a mesh needs at least one rank")
        if grid.ndim == 0 or grid.dtype.kind not in "iu":
            raise TypeError(f"a mesh needs a list of integer ranks, or nested lists, not {ids!r}")
        ranks: list[int] = grid.ravel().tolist()
        if min(ranks) < 0:
            raise ValueError(f"a rank must not be negative, and {min(ranks)} is")
        rank, count = Counter(ranks).most_common(1)[0]
        if count > 1:
            raise ValueError(f"rank {rank} is repeated in the mesh: each id may appear once")
        self._grid = grid
        shape: tuple[int, ...] = grid.shape
        self._key = tuple(ranks), shape, _names(dim_names, grid.ndim)
        self._hash = hash(self._key)
        self._positions = dict(zip(ranks, np.ndindex(grid.shape), strict=True))

    @property
    def process_ids(self) -> list[int]:
        """The ranks, row by row."""
        return list(self._key[0])

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of ranks along each axis."""
        return self._key[1]

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._key[1])

    @property
    def dim_names(self) -> list[str]:
        """The axes' names: d0, d1 and so on by default."""
        return list(self._key[2])

    def get_group(self, dim_name: str | int | None = None) -> Group:
        """The ranks in line with the calling one along an axis, given by its name or number."""
        names, rank = self.dim_names, get_rank()
        if dim_name is None and self.ndim == 1:
            dim_name = 0
        if dim_name not in (*names, *range(self.ndim)):
            raise ValueError(f"get_group() needs one of the axes {names}, not {dim_name!r}")
        if rank not in self:
            raise ValueError(f"rank {rank} is not in {self}, so it is in none of its groups")
        axis = names.index(dim_name) if isinstance(dim_name, str) else int(dim_name or 0)
        return Group(self._line(rank, axis))

    def _position(self, rank: int) -> tuple[int, ...] | None:
        return self._positions.get(rank)

    def _line(self, rank: int, axis: int) -> tuple[int, ...]:
        """The ranks whose positions differ from this one's only along the axis, in order."""
        position = self._positions[rank]
        return tuple(self._grid[*position[:axis], :, *position[axis + 1 :]].tolist())

    def __contains__(self, rank: object) -> bool:
        return rank in self._positions

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ProcessMesh):
            return NotImplemented
        return self is other or self._key == other._key

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return ProcessMesh, (self._grid.tolist(), self.dim_names)

    def __repr__(self) -> str:
        return f"ProcessMesh({self._grid.tolist()}, dim_names={self.dim_names})"


def _names(given: Iterable[str] | None, ndim: int) -> tuple[str, ...]:
    if given is None:
        return tuple(f"d{axis}" for axis in range(ndim))
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else None
    if names is None or not all(isinstance(name, str) for name in names):
        raise TypeError(f"dim_names must be a list of strings, not {given!r}")
    if len(names) != ndim or len(set(names)) != ndim:
        raise ValueError(f"a mesh with {ndim} axes needs {ndim} distinct dim_names, not {given!r}")
    return names
