"""The words in which a binder says what a C function does with its arguments and its result."""

from collections.abc import Callable, Hashable
from types import EllipsisType
from typing import Any, Literal, NamedTuple, Self, overload

from .._handles import Handle

type Owner = EllipsisType | int | type[Handle] | None


def is_handle_class(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Handle)


class Result[H]:
    """A pointer that is to become a handle."""

    def __init__(self, kind: Literal["new", "part", "retained"], cls: Any, owner: object) -> None:
        is_chooser = callable(cls) and not isinstance(cls, type)
        if not (is_chooser or is_handle_class(cls)):
            raise TypeError(
                f"bind.{kind}() needs a subclass of Handle, Self, or a function that gives such a "
                f"class, not {cls!r}"
            )
        if not (owner in (..., None, Self) or type(owner) is int or is_handle_class(owner)):
            raise TypeError(
                f"owner= must be None, the index of an argument, or a class, not {owner!r}"
            )
        self.kind, self.cls, self.owner = kind, cls, owner


class Out(NamedTuple):
    kind: Any = None
    returns: Any = None

    def __call__(self, kind: Any = None, *, returns: Any = None) -> "Out":
        return Out(kind, returns)


class Above(NamedTuple):
    cls: Any


class Argument(NamedTuple):
    """One that Python gives. `expected` is a class, a class or None, Self, or Ellipsis."""

    fate: Literal["used", "consumed", "kept", "released"]
    expected: Any = ...
    slot: Hashable = None

    def __call__(self, expected: Any = ..., *, slot: Hashable = None) -> "Argument":
        if slot is not None and self.fate != "kept":
            raise TypeError(f"slot= is for bind.kept, not bind.{self.fate}")
        hash(slot)
        return self._replace(expected=expected, slot=slot)


out = Out()
"""The role of a pointer that C writes through.

It takes no Python argument, and what C wrote becomes the result. Several give a tuple.
``out(kind, returns=...)`` gives the type that C writes, where the function's own signature does not
say it, and what to make of this one output.

>>> import ctypes, ctypes.util
>>> from pyobjpreserve import bind
>>> lib = ctypes.CDLL(ctypes.util.find_library("sqlite3"))
>>> number = bind.out(ctypes.c_int)
>>> used_and_peak = bind.function(lib.sqlite3_status, ..., number, number, ...)
>>> used, peak = used_and_peak(0, False)
>>> 0 <= used <= peak
True
"""

consumed = Argument("consumed")
"""The role of a handle whose pointer C frees or takes over, even if the call fails.

What it owns is freed first, and it is then closed with no ``free``. ``consumed(C)`` also checks its
class.

>>> import pyobjpreserve as po
>>> class Transaction(po.Handle, free=lambda _: print("aborted")):
...     commit = po.bind.function(lambda _: print("committed"), po.bind.consumed)
>>> with Transaction(1) as transaction:
...     transaction.commit()
committed
"""

kept = Argument("kept")
"""The role of an argument that the library goes on using: a buffer, a callback or an item.

The handle that the call makes, or else the first handle argument, keeps it until that handle is
freed. A handle that is kept is not freed before then, and has its keeper's lock from now on.
``kept(C)`` also checks its class. With ``kept(slot=name)`` it replaces what the last successful
call kept under that name.

>>> import pyobjpreserve as po
>>> class Body(po.Handle, free=lambda _: print("body freed")):
...     pass
>>> class Space(po.Handle, free=lambda _: print("space freed")):
...     add = po.bind.function(lambda space, body: None, ..., po.bind.kept(Body))
>>> with Space(1) as space:
...     space.add(Body(2))
space freed
body freed
"""

released = Argument("released")
"""The role of an argument that was ``kept``, and that the library stops using if the call succeeds.

>>> import pyobjpreserve as po
>>> class Body(po.Handle, free=lambda _: print("body freed")):
...     pass
>>> class Space(po.Handle):
...     add = po.bind.function(lambda space, body: None, ..., po.bind.kept)
...     remove = po.bind.function(lambda space, body: None, ..., po.bind.released)
>>> space, body = Space(1), Body(2)
>>> space.add(body)
>>> space.remove(body)
>>> body.close()  # the space no longer holds off its free
body freed
"""


def above(cls: type[Handle]) -> Above:
    """The role of the nearest handle of this class, from the first handle argument upwards.

    It takes no Python argument. It is for libraries that want their context in every call.

    >>> import pyobjpreserve as po
    >>> class Context(po.Handle):
    ...     pass
    >>> class Shape(po.Handle):
    ...     draw = po.bind.function(print, po.bind.above(Context), ...)
    >>> Shape(2, owner=Context(1)).draw()
    1 2
    """
    if not is_handle_class(cls):
        raise TypeError(f"bind.above() needs a subclass of Handle, not {cls!r}")
    return Above(cls)


@overload
def new[H: Handle](cls: type[H], owner: Owner = ...) -> Result[H]: ...
@overload
def new(cls: object, owner: Owner = ...) -> Result[Any]: ...
def new(cls: object, owner: Owner = ...) -> Result[Any]:
    """For ``returns=``: the result is a new pointer, which a handle of this class will own.

    In a class with ``retain=`` it is a new reference, and may be to an object that has a handle.
    NULL gives None. The owner is the first handle argument, unless ``owner`` is None, the index of
    another argument, or a class to look for as ``above`` does. The class may also be ``Self``, or a
    function from the pointer to a class.

    >>> import pyobjpreserve as po
    >>> class Page(po.Handle, free=lambda address: print("freed", address)):
    ...     pass
    >>> open_page = po.bind.function(lambda: 7, returns=po.bind.new(Page))
    >>> open_page().close()
    freed 7
    """
    return Result("new", cls, owner)


@overload
def part[H: Handle](cls: type[H], owner: Owner = ...) -> Result[H]: ...
@overload
def part(cls: Callable[[Any], type[Handle]] | object, owner: Owner = ...) -> Result[Any]: ...
def part(cls: object, owner: Owner = ...) -> Result[Any]:
    """For ``returns=``: the result belongs to the first handle argument, and is never freed.

    Each address has one handle, which keeps its owner alive. The arguments are as for ``new``.

    >>> import pyobjpreserve as po
    >>> class Row(po.Handle):
    ...     pass
    >>> class Table(po.Handle):
    ...     first_row = po.bind.function(lambda table: table + 8, returns=po.bind.part(Row))
    >>> row = Table(16).first_row()
    >>> row is row.owner.first_row()
    True
    """
    return Result("part", cls, owner)


@overload
def retained[H: Handle](cls: type[H], owner: Owner = None) -> Result[H]: ...
@overload
def retained(cls: object, owner: Owner = None) -> Result[Any]: ...
def retained(cls: object, owner: Owner = None) -> Result[Any]:
    """For ``returns=``: the library counts references to the result, and has not given us one.

    A new handle takes one with its class's ``retain``. The arguments are as for ``new``, but there
    is no owner unless one is named.

    >>> import pyobjpreserve as po
    >>> class Font(po.Handle, retain=lambda _: print("+1"), free=lambda _: print("-1")):
    ...     pass
    >>> default_font = po.bind.function(lambda: 7, returns=po.bind.retained(Font))
    >>> default_font() is default_font()
    +1
    -1
    True
    """
    return Result("retained", cls, owner)
