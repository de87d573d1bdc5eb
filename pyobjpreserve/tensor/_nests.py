"""Tensors inside nested lists, tuples and dicts.

``walk`` is the one function that goes down a user's containers, however deep, shared or cyclic they
are. Whatever asks about a nest, takes it apart or copies it is a flat loop over ``walk``.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from ._native import TensorBase, constant

if TYPE_CHECKING:
    from ._tensor import Tensor

type Kinds = tuple[type[Any], ...]

MAX_DEPTH = 64
MAX_ITEMS = 1_000_000
SEQUENCES: Kinds = constant((list, tuple))
CONTAINERS: Kinds = constant((list, tuple, dict))
# Exactly these: NumPy lets them take the other operand's dtype, unlike its own scalars.
PYTHON_SCALARS = constant(frozenset({bool, int, float, complex}))


def _items(container: Any) -> tuple[Any, ...]:
    return tuple(container.values() if isinstance(container, dict) else container)


def walk(value: Any, kinds: Kinds = CONTAINERS) -> Iterator[Any]:
    """Each thing in ``value`` once, in order, with a container of ``kinds`` after its items.

    Python's numbers are left out, so that a long row of them costs little.
    """
    seen: dict[int, Any] = {}
    path: list[tuple[Any, Iterator[Any]]] = []
    rest = iter((value,))
    while True:
        for item in rest:
            if type(item) in PYTHON_SCALARS or id(item) in seen:
                continue
            seen[id(item)] = item
            if isinstance(item, kinds):
                items = _items(item)
                if not PYTHON_SCALARS.issuperset(map(type, items)):
                    path.append((item, rest))
                    rest = iter(items)
                    break
            yield item
        else:
            if not path:
                return
            container, rest = path.pop()
            yield container


def tensors_in(value: Any, kinds: Kinds = CONTAINERS) -> Iterator[Tensor]:
    return (cast("Tensor", item) for item in walk(value, kinds) if isinstance(item, TensorBase))


def holds_tensor(value: Any) -> bool:
    return next(tensors_in(value), None) is not None


class Branch(NamedTuple):
    kind: type[Any]
    items: list[Nest]


class Other(NamedTuple):
    value: Any


class Place:
    """Where a tensor was."""


type Nest = Place | Branch | Other


class _Part(NamedTuple):
    """A list or tuple that has been taken apart."""

    nest: Branch
    leaves: list[Any]
    size: int  # its items at all levels
    depth: int


def flatten(
    value: Any, what: str, *, every_list: bool = False, other: Callable[[Any], None] | None = None
) -> tuple[Nest, list[Tensor]]:
    """Take apart the lists and tuples that hold a tensor, or all; ``other`` sees what is left."""
    holders: set[int] = set()  # the ids of tensors, and of containers with one at any depth
    done: dict[int, _Part | None] = {}  # by a container's id; None if it stays whole
    kinds = SEQUENCES if every_list else CONTAINERS
    for thing in walk(value, kinds):
        if isinstance(thing, TensorBase):
            holders.add(id(thing))
        elif isinstance(thing, kinds):
            items = _items(thing)
            cycles = (item for item in items if isinstance(item, kinds) and id(item) not in done)
            part = None
            if every_list or holders.intersection(map(id, items)) or holds_tensor([*cycles]):
                holders.add(id(thing))
                if not isinstance(thing, dict):
                    part = _take_apart(type(thing), items, done, what)
            done[id(thing)] = part
    part = done.get(id(value))
    tensors: list[Any] = []
    for leaf in [value] if part is None else part.leaves:
        if isinstance(leaf, TensorBase):
            tensors.append(leaf)
        elif other is not None:
            other(leaf)
    return _leaf(value) if part is None else part.nest, tensors


def _leaf(value: Any) -> Nest:
    return Place() if isinstance(value, TensorBase) else Other(value)


def _take_apart(
    kind: type[Any], items: tuple[Any, ...], done: dict[int, _Part | None], what: str
) -> _Part:
    size, depth = len(items), 0
    for item in items:
        if (part := done.get(id(item))) is not None:
            size, depth = size + part.size, max(depth, part.depth + 1)
        elif isinstance(item, SEQUENCES) and id(item) not in done:  # it is still being walked
            depth = MAX_DEPTH + 1
    if depth > MAX_DEPTH or size > MAX_ITEMS:
        raise ValueError(
            f"{what} may be nested {MAX_DEPTH} deep and hold {MAX_ITEMS:,} items, and must not "
            "contain itself"
        )
    whole = _Part(Branch(kind, []), [], size, depth)
    for item in items:
        part = done.get(id(item))
        whole.nest.items.append(_leaf(item) if part is None else part.nest)
        whole.leaves.extend((item,) if part is None else part.leaves)
    return whole


def rebuild(nest: Nest, tensors: Iterable[Any]) -> Any:
    """The inverse of ``flatten``, with anything in the places of the tensors."""
    rest = iter(tensors)
    if isinstance(nest, Place):
        return next(rest)
    if isinstance(nest, Other):
        return nest.value
    items = [rebuild(item, rest) for item in nest.items]
    return nest.kind(*items) if hasattr(nest.kind, "_fields") else nest.kind(items)


def tensors_only(nest: Branch) -> Branch:
    """The same nest as lists, without what is not a tensor."""
    kept = [item for item in nest.items if not isinstance(item, Other)]
    return Branch(list, [tensors_only(i) if isinstance(i, Branch) else i for i in kept])
