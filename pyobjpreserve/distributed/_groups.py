"""The ranks that take part in a collective."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import final

from ._rank import get_rank, get_world_size


@final
class Group:
    """Distinct ranks, in order. It is immutable, and equal by value."""

    __module__ = "pyobjpreserve.distributed"
    __slots__ = ("_ranks",)

    def __init__(self, ranks: Iterable[int]) -> None:
        try:
            self._ranks = tuple(map(operator.index, ranks))
        except TypeError:
            raise TypeError(f"a group needs a list of integer ranks, not {ranks!r}") from None
        if min(self._ranks, default=-1) < 0 or len(set(self._ranks)) != len(self._ranks):
            raise ValueError(f"a group needs distinct ranks from 0 up, not {self.ranks}")

    @property
    def ranks(self) -> list[int]:
        """The members, by their numbers among all ranks."""
        return list(self._ranks)

    @property
    def nranks(self) -> int:
        """The number of members."""
        return len(self._ranks)

    world_size = nranks

    @property
    def rank(self) -> int:
        """The calling rank's position in the group, or -1."""
        rank = get_rank()
        return self._ranks.index(rank) if rank in self._ranks else -1

    def __eq__(self, other: object) -> bool:
        return self._ranks == other._ranks if isinstance(other, Group) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._ranks)

    def __repr__(self) -> str:
        return f"Group({self.ranks})"


def new_group(ranks: Iterable[int] | None = None) -> Group:
    """A group of these ranks, or of all. It never communicates."""
    return Group(range(get_world_size()) if ranks is None else ranks)
