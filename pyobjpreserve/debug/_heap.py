"""Python references and native edges as one graph.

It is walked forwards from known roots. ``gc.get_objects()`` would also hand us objects that other
threads are still building, and holding those breaks them.
"""

import gc
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .. import _runtime
from ._census import Record, take_census


class Heap:
    """A node is a Python object, or the Record of a native object whose wrapper is not at hand."""

    def __init__(self) -> None:
        _runtime.drain()
        classes = {id(r.cls): r.cls for r in take_census() if r.wrapper_id}
        # Instances refer to their class. Holding them from before the census keeps its ids true.
        wrappers = {
            id(obj): obj
            for obj in (gc.get_referrers(*classes.values()) if classes else ())
            if id(type(obj)) in classes
        }
        self.records = {record.address: record for record in take_census(edges=True)}
        self._nodes = {a: wrappers.get(r.wrapper_id, r) for a, r in self.records.items()}
        self._by_id = {id(self._nodes[a]): r for a, r in self.records.items()}
        self.edges_in = Counter(
            target for r in self.records.values() for _, _, weak, target in r.edges if not weak
        )
        # By id: the node from which a walk first reached each node, or None for a root.
        self.parents: dict[int, Any] = {}
        self._reached: list[Any] = []  # keeps the ids in parents from being reused

    def node(self, address: int) -> Any:
        return self._nodes[address]

    def still_has(self, earlier: Record) -> bool:
        """Whether an object of an earlier census is here, and not a later one at its address."""
        now = self.records.get(earlier.address)
        return now is not None and now.site == earlier.site

    def record(self, node: object) -> Record | None:
        return self._by_id.get(id(node))

    def held_by_c(self, record: Record) -> int:
        """Return how many strong references are neither the wrapper's nor an edge."""
        return max(0, record.strong - bool(record.wrapper_id) - self.edges_in[record.address])

    def count_holders(self, address: int) -> int:
        """Return how many objects, reachable or not, refer to a native object or its wrapper."""
        node = self._nodes[address]
        referrers = () if type(node) is Record else gc.get_referrers(node)
        holders = {id(referrer) for referrer in referrers if referrer is not self._nodes}
        for record in self.records.values():
            if any(target == address and not weak for _, _, weak, target in record.edges):
                holders.add(id(self._nodes[record.address]))
        return len(holders)

    def reachable(self, roots: Iterable[Any], avoid: Callable[[Any], bool]) -> set[int]:
        """Return the native objects that the roots lead to, by way of no node to be avoided."""
        for _ in self.walk((root for root in roots if not avoid(root)), None, avoid):
            pass
        return {address for address, node in self._nodes.items() if id(node) in self.parents}

    def walk(
        self, roots: Iterable[Any], stop: object, avoid: Callable[[Any], bool] | None = None
    ) -> Iterator[Any]:
        """Fill ``parents`` breadth first, yielding the holders of ``stop``, never entering it."""
        parents = self.parents
        level = list({id(root): root for root in roots if id(root) not in parents}.values())
        parents.update(dict.fromkeys(map(id, level)))
        while level:
            self._reached.append(level)
            following = []
            for node, children in zip(level, self._children(level), strict=True):
                holds = False
                for child in children:
                    if child is stop:
                        holds = True
                    elif id(child) not in parents and not (avoid and avoid(child)):
                        parents[id(child)] = node
                        following.append(child)
                if holds:
                    yield node
            level = following

    def path_to(self, node: object) -> list[Any]:
        path = [node]
        while (node := self.parents[id(node)]) is not None:
            path.append(node)
        return path[::-1]

    def _children(self, level: list[Any]) -> Iterator[list[Any]]:
        # Each call of get_referents() stops the world, so make one, with a mark after each node.
        end: list[Any] = []
        asked: list[Any] = [[end]] * (2 * len(level))
        asked[::2] = [None if type(node) is Record else node for node in level]
        nodes = iter(level)
        children: list[Any] = []
        for child in filter(gc.is_tracked, gc.get_referents(*asked)):
            if child is not end:
                children.append(child)
                continue
            if record := self._by_id.get(id(next(nodes))):
                targets = (target for _, _, weak, target in record.edges if not weak)
                children += [self._nodes[target] for target in targets if target in self._nodes]
            yield children
            children = []
