"""Handles: objects that stand for the pointers of a C library."""

from collections.abc import Callable
from typing import Any, ClassVar, Literal, NamedTuple, SupportsIndex

from .. import _runtime
from .._object import Object
from . import _foreign
from ._kept import Kept
from ._order import in_order, untangle

type Function = Callable[[Any], object] | None
type Threads = Literal["exclusive", "shared", "creator"]

_THREADS = ("exclusive", "shared", "creator")
_INHERITED: Any = object()


class _Family:
    """What a direct subclass of Handle and its descendants share: a space of addresses."""

    def __init__(self) -> None:
        self.find = _runtime.make_finder(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Family, ()


class _Kind(NamedTuple):
    """What a class says about its pointers. c/handles reads it by position."""

    family: _Family
    free: Function = None
    retain: Function = None
    threads: int = 0
    free_is_declared: bool = False
    free_is_foreign: bool = False
    void_pointer: Any = None


class _Address(int):
    """An int that can keep a handle alive."""

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


def _make_kind(name: str, family: _Family, free: Any, retain: Any, threads: object) -> _Kind:
    for role, function in (("free", free), ("retain", retain)):
        if function is not None and not callable(function):
            raise TypeError(f"{role}= must be callable or None, not {type(function).__name__}")
        if _foreign.is_bare_address(function):
            _runtime.keep_loaded(function)
    if retain is not None and free is None:
        raise TypeError(f"{name} has retain= but no free= to drop the reference again")
    if threads not in _THREADS:
        raise ValueError(f"threads= must be one of {_THREADS}, not {threads!r}")
    if is_declared := isinstance(free, _runtime.Function):
        free = vars(free)["_as_free"](name)
    is_foreign = vars(free)["_is_foreign"] if is_declared else _foreign.is_foreign(free)
    void_pointer = _foreign.void_pointer_for(free, retain)
    mode = _THREADS.index(threads)
    return _Kind(family, free, retain, mode, is_declared, is_foreign, void_pointer)


def _name_properties(cls: type) -> None:
    """Tell the declared functions in properties of their class, as Python does for methods."""
    for name, value in list(vars(cls).items()):
        for part, replace in ("fget", "getter"), ("fset", "setter"), ("fdel", "deleter"):
            if isinstance(value, property) and type(getattr(value, part)) is _runtime.Function:
                value = getattr(value, replace)(getattr(value, part)._as_method(cls, name))
                setattr(cls, name, value)


class Handle(_runtime.HandleBase, Object, native="pyobjpreserve.Handle"):
    """An Object that stands for a foreign pointer: a cffi cdata, a ctypes pointer or an int.

    ``class Document(Handle, free=lib.free_document)`` frees each pointer exactly once, when its
    handle is closed, dropped, collected or still open at exit, and before the pointer of its
    ``owner``. Without ``free`` the pointer is borrowed. If the library counts references,
    ``retain`` adds one and ``free`` drops one.

    ``threads`` says what the library allows to [declared calls][pyobjpreserve.bind]. With
    ``"exclusive"``, the default, a handle and all that it owns have one lock. With ``"shared"``
    there is no lock, and with ``"creator"`` only the thread that made a handle may use it.

    >>> import pyobjpreserve as po
    >>> class Block(po.Handle, free=lambda address: print("freed", address)):
    ...     pass
    >>> with Block(1) as outer:
    ...     inner = Block(2, owner=outer)
    freed 2
    freed 1
    >>> inner.closed
    True
    """

    __module__ = "pyobjpreserve"
    __slots__ = ()
    __handle__: ClassVar[_Kind]

    def __init_subclass__(
        cls,
        free: Function = _INHERITED,
        retain: Function = _INHERITED,
        threads: Threads = _INHERITED,
        **kwargs: Any,
    ) -> None:
        super().__init_subclass__(**kwargs)
        # Its own comes first if the class is being made again, as by dataclass(slots=True).
        kinds = [vars(base)["__handle__"] for base in cls.__mro__ if "__handle__" in vars(base)]
        if len({id(kind.family) for kind in kinds}) > 1:
            raise TypeError(f"{cls.__name__} cannot be in two families of handles at once")
        base = kinds[0] if kinds else _Kind(_Family())
        cls.__handle__ = _make_kind(
            cls.__name__,
            base.family,
            base.free if free is _INHERITED else free,
            base.retain if retain is _INHERITED else retain,
            _THREADS[base.threads] if threads is _INHERITED else threads,
        )
        _runtime.prepare_handle_class(cls)
        _name_properties(cls)
        if next(base for base in cls.__mro__ if "find" in vars(base)) is _runtime.HandleBase:
            cls.find = base.family.find  # type: ignore[method-assign]

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {describe_pointer(self)}>"

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        cls: Any = type(self)
        if cls.__reduce__ is object.__reduce__ and cls.__getstate__ is object.__getstate__:
            raise TypeError(
                f"cannot copy or pickle a {cls.__name__}: it stands for one foreign pointer. Its "
                "class can define __reduce__ or __getstate__"
            )
        return super().__reduce_ex__(protocol)


def describe_pointer(handle: Handle) -> str:
    """Return the address, or "closed". A pointer's own repr could read through it."""
    return f"{address:#x}" if (address := handle._open_address()) else "closed"


_runtime.install_helpers(_Address, Kept, untangle, in_order, _foreign.with_length)
