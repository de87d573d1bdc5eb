"""The order in which closed handles are freed, where a search is needed to know it."""

import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .. import _runtime
from .._runtime import HandleBase

_owner_of = vars(HandleBase)["owner"].__get__  # whatever a subclass calls its owner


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


def _find_waits(handle: HandleBase, *, is_glance: bool) -> dict[int, list[HandleBase]] | None:
    """Follow the waits from a handle, and return each one's by its id. None unless all are idle.

    A glance looks only at a few of each one's holders and children, and ends at the first busy one.
    """
    waits: dict[int, list[HandleBase]] = {}
    awaited_by: dict[int, HandleBase | None] = {id(handle): None}
    found, busy = [handle], []
    for each in found:
        if (others := _runtime.waits_for(each, 4 if is_glance else sys.maxsize)) is None:
            if is_glance:
                return None
            busy.append(each)
            continue
        waits[id(each)] = others
        for other in others:
            if id(other) not in awaited_by:
                awaited_by[id(other)] = each
                found.append(other)
    if not busy:
        return waits
    # Leave a trail to one of them along first children. The middle one is likely to last until half
    # of them have ended, in whichever order they do, so few searches must look at all the children.
    each = busy[len(busy) // 2]
    while (waiter := awaited_by[id(each)]) is not None:
        if each is not None and _owner_of(each) is waiter:
            _runtime.put_first(each)
        each = waiter
    return None


def _loosen(ring: list[HandleBase]) -> None:
    is_whole = sum(map(_runtime.mark_unreached, ring)) == len(ring)
    # If an owner's keeping made the ring, the order among the other members still holds.
    for group in components(ring, lambda each: _runtime.waits_for(each) or ()):
        if len(group) > 1:
            _runtime.join_ring(tuple(group))
    if is_whole:  # else a call has begun on a member, and may have hidden a cycle
        for each in ring:
            _runtime.mark_searched(each)


def untangle(handle: HandleBase) -> list[HandleBase]:
    """Loosen the first rings among the handles that a closed one waits for, if all those are idle.

    Returns the handles to look at again.
    """
    waits = _find_waits(handle, is_glance=True) and _find_waits(handle, is_glance=False)
    if not waits:
        return []
    loosened = []
    for group in components([handle], lambda each: waits[id(each)]):
        if {id(other) for each in group for other in waits[id(each)]} == set(map(id, group)):
            _loosen(group)
            loosened += group
    return loosened
