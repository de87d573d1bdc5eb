"""Guards on any object's type, identity and length, and on a user's own test."""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

from ._guard import Guard, Notes, as_count, one_line, show, show_type


class ClassRef(weakref.ref[Any]):
    """A weak reference to a class, which can be pickled."""

    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return ClassRef, (self() or _Stranger,)


class TypeMatchGuard(Guard):
    """The value's type is exactly ``type``, which the guard does not keep alive."""

    __slots__ = ("_type",)

    def __init__(self, type: type) -> None:
        if not inspect.isclass(type):
            raise TypeError(f"TypeMatchGuard needs a class, not {show(type)}")
        self._type = ClassRef(type)

    def _match(self, value: Any, notes: Notes) -> bool:
        return type(value) is self._type()

    def _expected(self) -> str:
        return show_type(self._type())

    def _found(self, value: Any, notes: Notes) -> str:
        return show_type(type(value))

    def _expired(self) -> bool:
        return self._type() is None


class InstanceCheckGuard(Guard):
    """``isinstance(value, types)``. ``types`` may also be a list."""

    __slots__ = ("_types",)

    def __init__(self, types: Any) -> None:
        self._types = tuple(types) if isinstance(types, list | tuple) else (types,)
        try:
            for each in self._types:
                isinstance(_Stranger(), each)
        except TypeError:
            raise TypeError(
                f"InstanceCheckGuard needs a class, a union or a tuple of them, not {show(types)}"
            ) from None

    def _match(self, value: Any, notes: Notes) -> bool:
        return isinstance(value, self._types)

    def _expected(self) -> str:
        return f"an instance of {' or '.join(map(show, self._types)) or 'no class'}"

    def _found(self, value: Any, notes: Notes) -> str:
        return show_type(type(value))


class _Stranger:
    """An instance of none of the user's classes, so that ``isinstance`` tries them all."""


class IdMatchGuard(Guard):
    """The value is ``obj`` itself.

    The guard holds a weak reference, or a strong one if ``obj`` allows none. It never compares
    addresses, which a later object may reuse.
    """

    __slots__ = ("_label", "_strong", "_weak")

    def __init__(self, obj: object) -> None:
        self._weak: weakref.ref[object] | None
        try:
            self._weak, self._strong = weakref.ref(obj), None
        except TypeError:
            self._weak, self._strong = None, obj
        self._label = _label(obj)

    def __reduce__(self) -> tuple[Any, ...]:
        """Whatever pickle makes of the object is the one to match."""
        obj = self._strong if self._weak is None else self._weak()
        return IdMatchGuard, (object() if self._expired() else obj,)

    def _match(self, value: Any, notes: Notes) -> bool:
        if self._weak is None:
            return value is self._strong
        return value is not None and value is self._weak()  # a dead reference gives None

    def _expected(self) -> str:
        return self._label + ", which is gone" * self._expired()

    def _found(self, value: Any, notes: Notes) -> str:
        return _label(value)

    def _expired(self) -> bool:
        return self._weak is not None and self._weak() is None


def _label(obj: object) -> str:
    """Names an object without running any of its code."""
    return "None" if obj is None else one_line(object.__repr__(obj))


class LengthMatchGuard(Guard):
    """``len(value) == n``."""

    __slots__ = ("_length",)

    def __init__(self, n: int) -> None:
        self._length = as_count(n, "a length")

    def _match(self, value: Any, notes: Notes) -> bool:
        return len(value) == self._length

    def _expected(self) -> str:
        return f"length {self._length}"

    def _found(self, value: Any, notes: Notes) -> str:
        return f"length {len(value)}"


class LambdaGuard(Guard):
    """``fn(value)`` is true. The guard keeps ``fn`` alive."""

    __slots__ = ("_fn",)

    def __init__(self, fn: Callable[[Any], object]) -> None:
        if not callable(fn):
            raise TypeError(f"LambdaGuard needs a function, not {show(fn)}")
        lazy = inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction
        if any(is_lazy(fn) for is_lazy in lazy):
            raise TypeError("a generator or async function would always hit: use a plain function")
        self._fn = fn

    def _match(self, value: Any, notes: Notes) -> bool:
        return bool(self._fn(value))

    def _expected(self) -> str:
        return f"a value that {show(self._fn)} accepts"
