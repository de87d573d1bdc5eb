"""Counting the live native objects. Nothing here gives an object a wrapper."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from .. import _runtime
from .._locks import Lock
from ._names import class_name
from ._sites import describe_site

# A census holds every object for a moment, which a second one would count as references from C.
_lock = Lock()


class Record(NamedTuple):
    """One native object, as a census saw it."""

    address: int
    native_name: str
    cls: type | None
    wrapper_id: int
    counted: bool
    strong: int
    site: int
    edges: list[tuple[str | None, int, bool, int]]

    @property
    def name(self) -> str:
        return class_name(self.cls) if self.cls else self.native_name


def take_census(*, edges: bool = False, since: int = 0) -> list[Record]:
    with _lock():
        return list(map(Record._make, _runtime.census(edges, since)))


class LiveObjects(Mapping[str, int]):
    """How many objects each class has, by ``module.QualifiedName``, the most numerous first.

    ``sites[name]`` counts those that were tracked by where they were made. ``str()`` is a table.
    """

    def __init__(self, records: Iterable[Record]) -> None:
        totals: Counter[str] = Counter()
        self.sites: dict[str, Counter[str]] = {}
        for (name, site), count in Counter((r.name, r.site) for r in records).items():
            totals[name] += count
            places = self.sites.setdefault(name, Counter())
            if place := describe_site(site):
                places[place] += count
        self._totals = dict(totals.most_common())

    def __getitem__(self, name: str) -> int:
        return self._totals[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._totals)

    def __len__(self) -> int:
        return len(self._totals)

    def __repr__(self) -> str:
        lines = []
        for name, total in self.items():
            lines.append(f"{total} {name}")
            lines += [f"    {n} made in {place}" for place, n in self.sites[name].most_common()]
        return "\n".join(lines) or "no live objects"


def live_objects() -> LiveObjects:
    """Count the objects of ``live_count()`` by class, and by creation site where it is known."""
    return LiveObjects(record for record in take_census() if record.counted)
