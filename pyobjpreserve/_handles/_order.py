"""The order in which closed handles are freed, where a search is needed to know it."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .. import _runtime


def components[T](roots: Iterable[T], successors: Callable[[T], Iterable[T]]) -> Iterator[list[T]]:
    """Yield the cycles of a graph, and each other node alone, after all that they lead to.

    This is Tarjan's algorithm, without recursion. Nodes are compared by identity.
    """
    done = float("inf")
    low: dict[int, float] = {}  # the earliest place in `stack` that each node is known to reach
    stack: list[T] = []
    seen: list[T] = []  # which keeps the ids from being reused
    path: list[tuple[T | None, int, Iterator[T]]] = [(None, -1, iter(roots))]
    while path:
        node, place, children = path[-1]
        for child in children:
            if id(child) not in low:
                low[id(child)] = len(stack)
                path.append((child, len(stack), iter(successors(child))))
                stack.append(child)
                seen.append(child)
                break
            if place >= 0:
                low[id(node)] = min(low[id(node)], low[id(child)])
        else:
            path.pop()
            if place >= 0 and low[id(node)] == place:
                members, stack[place:] = stack[place:], []
                low.update(dict.fromkeys(map(id, members), done))
                yield members
            elif place >= 0:
                parent = id(path[-1][0])
                low[parent] = min(low[parent], low[id(node)])


def holders_first[T](objects: list[T], successors: Callable[[Any], Iterable[Any]]) -> list[T]:
    """Return the objects, each before those that it leads to unless they lead back to it."""
    wanted = set(map(id, objects))
    last_first = [each for members in components(objects, successors) for each in members]
    return [each for each in reversed(last_first) if id(each) in wanted]


def in_order(garbage: list[Any]) -> list[Any]:
    """Sort wrappers by their native edges, without following those into the live heap."""
    among = set(map(id, garbage))
    return holders_first(garbage, lambda x: [y for y in _runtime.targets_of(x) if id(y) in among])


def untangle(handle: _runtime.HandleBase) -> list[_runtime.HandleBase]:
    """Loosen the first rings among the handles that a closed one waits for, if all those are idle.

    Returns the handles to look at again.
    """
    waits: dict[int, list[_runtime.HandleBase]] = {}
    found = [handle]
    for each in found:
        if id(each) not in waits:
            if (others := _runtime.waits_for(each)) is None:
                return []
            waits[id(each)] = others
            found += others
    loosened = []
    for group in components([handle], lambda each: waits[id(each)]):
        awaited = {id(other) for each in group for other in waits[id(each)]}
        # If an owner's keeping made the ring, then the order among the other members still holds.
        if awaited == set(map(id, group)) and (
            sum(map(_runtime.stop_keeping, group)) or _runtime.join_ring(tuple(group))
        ):
            loosened += group
    return loosened
