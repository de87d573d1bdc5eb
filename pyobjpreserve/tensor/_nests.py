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
        if not (is_tensor(item) or isinstance(item, list | tuple | dict)) or id(item) in seen:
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
    return _flatten(value, _Walk(what, descend, other, leaves, [MAX_ITEMS]), 0), leaves


class _Walk(NamedTuple):
    what: str
    descend: Callable[[Any], bool]
    other: Callable[[Any], None]
    leaves: list[Tensor]
    budget: list[int]


def _flatten(value: Any, walk: _Walk, depth: int) -> Nest:
    if is_tensor(value):
        walk.leaves.append(value)
        return len(walk.leaves) - 1
    if not isinstance(value, list | tuple) or not walk.descend(value):
        walk.other(value)
        return Other(value)
    walk.budget[0] -= len(value)
    if depth > MAX_DEPTH or walk.budget[0] < 0:
        raise ValueError(
            f"{walk.what} may be nested {MAX_DEPTH} deep and hold {MAX_ITEMS:,} items, and must "
            "not contain itself"
        )
    return Branch(type(value), [_flatten(item, walk, depth + 1) for item in value])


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
