"""Handles: objects that stand for the pointers of a C library."""

from collections.abc import Callable
from typing import Any, ClassVar, NoReturn

from . import _runtime
from ._object import Object

type Function = Callable[[Any], object] | None

_INHERITED: Any = object()


class _Family:
    """What a direct subclass of Handle and its descendants share: a space of addresses."""

    def __init__(self) -> None:
        self.find = _runtime.HandleBase._make_finder(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Family, ()


class Handle(_runtime.HandleBase, Object, native="pyobjpreserve.Handle"):
    """An Object that stands for a foreign pointer: a cffi cdata, a ctypes pointer or an int.

    ``class Document(Handle, free=lib.free_document)`` frees each pointer exactly once, when its
    handle is closed or no longer used, and before the pointer of its ``owner``. Without ``free``
    the pointer is borrowed. If the library counts references, ``retain`` adds one and ``free``
    drops one.
    """

    __module__ = "pyobjpreserve"
    __slots__ = ()
    __handle__: ClassVar[tuple[_Family, Function, Function]]  # the family, free and retain

    def __init_subclass__(
        cls, free: Function = _INHERITED, retain: Function = _INHERITED, **kwargs: Any
    ) -> None:
        super().__init_subclass__(**kwargs)
        # Its own comes first if the class is being made again, as by dataclass(slots=True).
        kinds = [vars(base)["__handle__"] for base in cls.__mro__ if "__handle__" in vars(base)]
        if len({id(kind[0]) for kind in kinds}) > 1:
            raise TypeError(f"{cls.__name__} cannot be in two families of handles at once")
        family, inherited_free, inherited_retain = kinds[0] if kinds else (_Family(), None, None)
        free = inherited_free if free is _INHERITED else free
        retain = inherited_retain if retain is _INHERITED else retain
        for name, function in (("free", free), ("retain", retain)):
            if function is not None and not callable(function):
                raise TypeError(f"{name}= must be callable or None, not {type(function).__name__}")
        if retain is not None and free is None:
            raise TypeError(f"{cls.__name__} has retain= but no free= to drop the reference again")
        cls.__handle__ = (family, free, retain)
        if next(base for base in cls.__mro__ if "find" in vars(base)) is _runtime.HandleBase:
            cls.find = family.find  # type: ignore[method-assign]

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {describe_pointer(self)}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"cannot copy or pickle a {type(self).__name__}: it stands for one foreign pointer"
        )


def describe_pointer(handle: Handle) -> str:
    """Return the address, or "closed". A pointer's own repr could read through it."""
    return f"{address:#x}" if (address := handle._open_address()) else "closed"
