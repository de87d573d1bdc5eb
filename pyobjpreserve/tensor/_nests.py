"""Tensors inside nested lists, tuples and dicts."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ._convert import is_tensor

if TYPE_CHECKING:
    from ._tensor import Tensor

MAX_DEPTH = 64
MAX_ITEMS = 1_000_000


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Each tensor once, however deep, shared or cyclic the containers are."""
    seen: dict[int, Any] = {}
    pending = [value]
    while pending:
        item = pending.pop()
        if not (is_tensor(item) or isinstance(item, (list, tuple, dict))) or id(item) in seen:
            continue
        seen[id(item)] = item
        if is_tensor(item):
            yield item
        else:
            pending += list(item.values() if isinstance(item, dict) else item)[::-1]


def holds_tensor(value: Any) -> bool:
    return next(tensors_in(value), None) is not None


class Branch(NamedTuple):
    kind: type[Any]
    items: list[Nest]


class Other(NamedTuple):
    value: Any


# A tensor's position among the leaves, a list or tuple, or anything else.
type Nest = int | Branch | Other


def flatten(
    value: Any, what: str, descend: Callable[[Any], bool], other: Callable[[Any], None]
) -> tuple[Nest, list[Tensor]]:
    """Take apart the lists and tuples that ``descend`` accepts; ``other`` sees what is left."""
    leaves: list[Tensor] = []
    extents: _Extents = {}
    if isinstance(value, (list, tuple)):
        _measure(value, what, descend, extents, 0)
    return _flatten(value, extents, other, leaves), leaves


# By the id of a list or tuple: its items at all levels and its depth, or None if it stays whole.
type _Extents = dict[int, tuple[int, int] | None]


def _measure(
    value: Sequence[Any], what: str, descend: Callable[[Any], bool], known: _Extents, level: int
) -> tuple[int, int] | None:
    """Visits a shared list once, so that a nest too large to take apart is refused quickly."""
    if id(value) in known:
        return known[id(value)]
    if not descend(value):
        return known.setdefault(id(value), None)
    items, depth = len(value), 0
    for item in value if level <= MAX_DEPTH and items <= MAX_ITEMS else ():
        if isinstance(item, (list, tuple)) and (
            inner := _measure(item, what, descend, known, level + 1)
        ):
            items, depth = items + inner[0], max(depth, inner[1] + 1)
    if level + depth > MAX_DEPTH or items > MAX_ITEMS:
        raise ValueError(
            f"{what} may be nested {MAX_DEPTH} deep and hold {MAX_ITEMS:,} items, and must not "
            "contain itself"
        )
    return known.setdefault(id(value), (items, depth))


def _flatten(
    value: Any, extents: _Extents, other: Callable[[Any], None], leaves: list[Tensor]
) -> Nest:
    if is_tensor(value):
        leaves.append(value)
        return len(leaves) - 1
    if extents.get(id(value)) is None:
        other(value)
        return Other(value)
    return Branch(type(value), [_flatten(item, extents, other, leaves) for item in value])


def rebuild(nest: Nest, leaves: Sequence[Any]) -> Any:
    if isinstance(nest, int):
        return leaves[nest]
    if isinstance(nest, Other):
        return nest.value
    items = [rebuild(item, leaves) for item in nest.items]
    return nest.kind(*items) if hasattr(nest.kind, "_fields") else nest.kind(items)


def tensors_only(nest: Branch) -> Branch:
    """The same nest as lists, without what is not a tensor."""
    kept = [item for item in nest.items if not isinstance(item, Other)]
    return Branch(list, [tensors_only(i) if isinstance(i, Branch) else i for i in kept])
