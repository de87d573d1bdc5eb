"""What every guard has: ``check``, and an explanation of a miss.

A guard never changes after construction, which is why threads can share it with no lock.
"""

from __future__ import annotations

import itertools
import operator
import reprlib
from abc import ABC, abstractmethod
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Collection
from dataclasses import dataclass, fields, is_dataclass
from types import MappingProxyType, SimpleNamespace
from typing import Any, Self

import numpy as np

from ..tensor import Tensor

# What one check has learnt so far: the named sizes, and the shared containers already compared.
type Notes = dict[Any, Any]


@dataclass(frozen=True, slots=True)
class Miss:
    """Why a value missed. It holds text only, not the value."""

    guard: Guard
    """The guard that missed."""
    expected: str
    """What the guard wanted."""
    found: str
    """What the value was."""
    where: str = ""
    """The argument, item or attribute. It is empty for the value itself."""

    def __str__(self) -> str:
        place = f" at {self.where}" if self.where else ""
        return f"{self.guard._name}{place}: expected {self.expected}, found {self.found}"


class Guard(ABC):
    """The base of all guards. For a test of your own, use ``LambdaGuard``."""

    __slots__ = ("__weakref__",)

    def __init_subclass__(cls) -> None:
        # Groups do not call their members' check(), so they would ignore an override and hit.
        if not cls.__module__.startswith(f"{__package__}._"):
            raise TypeError("guards cannot be subclassed: put your test in a LambdaGuard")

    def check(self, value: object) -> bool:
        """Whether the assumption holds for ``value``. An exception on the way is a miss."""
        try:
            return self._match(value, {})
        except Exception:
            return False

    def explain(self, value: object) -> Miss | None:
        """The first reason why ``value`` misses, or None if it hits."""
        return self._explain(value, {}, "")

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __repr__(self) -> str:
        return f"<{self._name}: {self._expected()}>"

    @property
    def _name(self) -> str:
        return type(self).__name__

    @abstractmethod
    def _match(self, value: Any, notes: Notes) -> bool:
        """The test itself. It may raise."""

    @abstractmethod
    def _expected(self) -> str: ...

    def _found(self, value: Any, notes: Notes) -> str:
        return show(value)

    def _expired(self) -> bool:
        """True only if nothing can ever hit again."""
        return False

    def _blame(self, value: Any, notes: Notes, where: str) -> Miss | None:
        if self._match(value, notes):
            return None
        return Miss(self, self._expected(), self._found(value, notes), where)

    def _explain(self, value: Any, notes: Notes, where: str) -> Miss | None:
        try:
            return self._blame(value, notes, where)
        except Exception as error:
            return Miss(self, self._expected(), f"an error, {show(error)}", where)


class _Brief(reprlib.Repr):
    def repr1(self, x: Any, level: int) -> str:
        # Printing a distributed tensor's elements would wait for the other ranks.
        if isinstance(x, Tensor | np.ndarray):
            return f"{type(x).__name__} of {x.dtype} with shape {x.shape}"
        return super().repr1(x, level)

    def repr_instance(self, x: Any, level: int) -> str:
        # A container's own repr knows no depth, and repeats a shared part for each path to it.
        contents = _contents(x)
        if contents is None:
            return super().repr_instance(x, level)
        return f"{type(x).__name__}({self.repr1(contents, level)})"

    # reprlib would sort the next three, and comparing distributed tensors would wait too.
    def repr_dict(self, x: dict[Any, Any], level: int) -> str:
        if x and level <= 0:
            return "{...}"
        pairs = list(itertools.islice(x.items(), self.maxdict))
        shown = [f"{self.repr1(k, level - 1)}: {self.repr1(v, level - 1)}" for k, v in pairs]
        return "{" + ", ".join(shown + ["..."] * (len(x) > len(shown))) + "}"

    def repr_set(self, x: Collection[Any], level: int) -> str:
        members = self.repr_list(list(itertools.islice(x, self.maxlist + 1)), level)
        return "{" + members[1:-1] + "}" if x else "set()"

    def repr_frozenset(self, x: frozenset[Any], level: int) -> str:
        return f"frozenset({self.repr_set(x, level) if x else ''})"


def _contents(x: Any) -> list[Any] | dict[Any, Any] | None:
    """What a container holds, in a plain one."""
    cls = type(x)
    if issubclass(cls, dict | UserDict | ChainMap | MappingProxyType):
        return dict(x.items())
    if issubclass(cls, tuple | list | deque | set | frozenset | UserList):
        return list(x)
    if issubclass(cls, SimpleNamespace):
        return dict(vars(x))
    if is_dataclass(cls):
        return {field.name: getattr(x, field.name) for field in fields(cls) if field.repr}
    return None


_brief = _Brief(maxstring=60, maxother=100)


def show(value: object, levels: int = 3) -> str:
    """A short description on one line, whatever the value's ``__repr__`` does."""
    try:
        text = _brief.repr1(value, levels)
    except Exception:
        text = object.__repr__(value)
    return one_line(text)


def one_line(text: str) -> str:
    return text if text.isprintable() else repr(text)[1:-1]


def show_type(cls: type | None) -> str:
    return "a class that is gone" if cls is None else show(cls)


def as_count(value: Any, what: str, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{what} must be an integer, not {show(value)}")
    if value < least:
        raise ValueError(f"{what} must be at least {least}, not {value}")
    return operator.index(value)
