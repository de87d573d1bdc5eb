"""Names for objects and edges, found without calling the objects' own ``repr`` or properties."""

import contextlib
import reprlib
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from .._runtime import Field, WeakField


def class_name(cls: type) -> str:
    module = getattr(cls, "__module__", "builtins")
    return cls.__qualname__ if module == "builtins" else f"{module}.{cls.__qualname__}"


def object_name(obj: Any) -> str:
    kind = type(obj)
    if issubclass(kind, type):
        return f"class {class_name(obj)}"
    if kind is types.FunctionType or kind is types.GeneratorType or kind is types.CoroutineType:
        return f"{kind.__name__} {obj.__qualname__}"
    if kind is types.FrameType:
        return f"frame of {obj.f_code.co_qualname}"
    return class_name(kind)


def edge_name(cls: type | None, label: str | None, index: int) -> str:
    """Name a native edge of an instance of ``cls``, as ``child``, ``saved[0]`` or ``[3]``."""
    if label is not None:
        return label if index < 0 else f"{label}[{index}]"
    for name, value in _class_attributes(cls or object):
        if type(value) in (Field, WeakField) and value._key == index:
            return name
    return "<field>"


def attributes(obj: object) -> Iterator[tuple[str, object]]:
    """Yield the slots of ``obj``, its ``__dict__`` under that name, and what is in it."""
    for name, descriptor in _class_attributes(type(obj)):
        kind = type(descriptor)
        if kind is types.MemberDescriptorType or (
            kind is types.GetSetDescriptorType and name == "__dict__"
        ):
            with contextlib.suppress(AttributeError, TypeError):  # empty, or another class's
                value = descriptor.__get__(obj)
                yield name, value
                if name == "__dict__" and type(value) in (dict, types.MappingProxyType):
                    yield from ((k, v) for k, v in value.copy().items() if type(k) is str)


def reference_name(holder: Any, is_held: Callable[[object], bool]) -> str:
    """Name a Python reference, as ``.attribute`` or ``['key']``; empty if it has no name."""
    kind = type(holder)
    if issubclass(kind, dict):
        with contextlib.suppress(RuntimeError):  # another thread resized it
            for key, value in list(dict.items(holder)):
                if is_held(value):
                    plain = type(key) in (str, int, float, bool, bytes, types.NoneType)
                    return f"[{reprlib.repr(key) if plain else f'<{object_name(key)}>'}]"
                if is_held(key):
                    return "(a key)"
    for sequence in (list, tuple, deque):
        if issubclass(kind, sequence):
            with contextlib.suppress(RuntimeError):
                for index, item in enumerate(sequence.__iter__(holder)):
                    if is_held(item):
                        return f"[{index}]"
    return next((f".{name}" for name, value in attributes(holder) if is_held(value)), "")


def _class_attributes(cls: type) -> Iterator[tuple[str, Any]]:
    for base in cls.__mro__:
        yield from vars(base).copy().items()
