"""Declared calls: say once what a C function does with its pointers, and the runtime does the rest.

Through declared calls, no program on any threads can make the library see a freed pointer, a second
free, or two calls at once in one tree of owners. They work over cffi and over ctypes.

>>> import ctypes, ctypes.util
>>> import pyobjpreserve as po
>>> from pyobjpreserve import bind
>>> lib = ctypes.CDLL(ctypes.util.find_library("sqlite3"))
>>> class Connection(po.Handle, free=lib.sqlite3_close):
...     __init__ = bind.constructor(lib.sqlite3_open, ..., bind.out)
...     changes = property(bind.function(lib.sqlite3_total_changes))
>>> with Connection(b":memory:") as db:
...     db.changes
0
>>> db.changes
Traceback (most recent call last):
ValueError: Connection.changes() argument 1: this Connection is closed
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, cast, overload

from .. import _runtime
from .._handles import Handle
from ._declaration import Declaration
from ._roles import Result, above, consumed, kept, new, out, part, released, retained

__all__ = [
    "above",
    "callback",
    "constructor",
    "consumed",
    "function",
    "kept",
    "new",
    "out",
    "part",
    "released",
    "retained",
    "view",
]

type Check = Callable[..., object] | None


@overload
def function[H](
    f: Any,
    *roles: Any,
    returns: Result[H],
    check: Check = None,
    lock: bool = True,
    reentrant: bool = True,
) -> _runtime.Function[H | Any]: ...
@overload
def function[R](
    f: Any,
    *roles: Any,
    returns: Callable[[Any], R],
    check: Check = None,
    lock: bool = True,
    reentrant: bool = True,
) -> _runtime.Function[R]: ...
@overload
def function(
    f: Any,
    *roles: Any,
    returns: None = None,
    check: Check = None,
    lock: bool = True,
    reentrant: bool = True,
) -> _runtime.Function[Any]: ...
def function(
    f: Any,
    *roles: Any,
    returns: Any = None,
    check: Check = None,
    lock: bool = True,
    reentrant: bool = True,
) -> _runtime.Function[Any]:
    """Return a callable that borrows its handle arguments, locks their trees, and calls ``f``.

    In a class it is a method, and ``self`` is checked against that class. It also serves as
    ``free=`` and in ``property``.

    Args:
        f: A function of cffi or ctypes. A Python function will do too, to read a struct's fields
            or make several raw calls. It gets the pointers in place of the handles.
        *roles: One for each of C's arguments, in order. ``...`` takes any value, and is assumed for
            those left out. A subclass of ``Handle``, ``C | None`` or ``typing.Self`` is checked.
            The others are ``out``, ``consumed``, ``above(C)``, ``kept`` and ``released``.
        returns: ``new(C)``, ``part(C)``, ``retained(C)``, or a function of the result.
        check: Called as ``check(result, *arguments)`` with what C returned and the arguments that
            Python gave. It raises on failure, and a new pointer is then freed. It runs under the
            lock, as ``returns`` does.
        lock: False for a function that the library allows at any time, such as a cancel.
        reentrant: False for a function that a callback must not call on the handle whose call it is
            in. That is then a ``RuntimeError``.

    >>> import pyobjpreserve as po
    >>> class Counter(po.Handle):
    ...     plus = po.bind.function(lambda pointer, step: pointer + step, returns=str)
    >>> Counter(40).plus(2)
    '42'
    """
    return Declaration(f, roles, returns, check, bool(lock), bool(reentrant)).build()


def constructor(f: Any, *roles: Any, check: Check = None, lock: bool = True) -> Callable[..., None]:
    """Return an ``__init__`` that calls ``f``, and gives ``self`` the pointer that comes of it.

    That is ``f``'s result, or what it wrote through ``out``. C is not passed ``self``, and neither
    is ``check``. The first handle among the arguments becomes the owner. The rest is as for
    ``function``.

    >>> import pyobjpreserve as po
    >>> class Block(po.Handle, free=lambda address: print("freed", address)):
    ...     __init__ = po.bind.constructor(lambda size: 4096 + size)
    >>> Block(8).close()
    freed 4104
    """
    return Declaration(f, roles, None, check, bool(lock), is_constructor=True).build()


def callback[**P, R](*, error: object = None) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Decorate a function that C will call, below the decorator of cffi or ctypes.

    If it raises, C gets ``error``. The exception then comes out of the declared call or the
    ``close()`` that is running on this thread, or goes to ``sys.unraisablehook`` if there is none.

    >>> from pyobjpreserve import bind
    >>> @bind.callback(error=-1)
    ... def compare(a, b):
    ...     return 1 // 0
    >>> bind.function(lambda: print("C got", compare(1, 2)))()
    Traceback (most recent call last):
    ZeroDivisionError: ...
    """

    def decorate(target: Callable[P, R]) -> Callable[P, R]:
        if not callable(target):
            raise TypeError(f"bind.callback() decorates a function, not {type(target).__name__}")
        wrapper = functools.update_wrapper(_runtime.Callback(target, error), target)
        return cast(Callable[P, R], wrapper)

    return decorate


def view(h: Handle, pointer: Any, size: int, writable: bool = False) -> memoryview:
    """Return a memoryview of ``size`` bytes of the library's memory that holds off ``h``'s free.

    It does so until the view, and every slice or array made from it, is released or dropped.

    >>> import ctypes
    >>> import pyobjpreserve as po
    >>> class Text(po.Handle, free=lambda _: print("freed")):
    ...     pass
    >>> with Text(ctypes.c_char_p(b"hello")) as text:
    ...     letters = po.bind.view(text, text.pointer, 5)
    >>> bytes(letters)
    b'hello'
    >>> letters.release()
    freed
    """
    return _runtime.make_view(h, pointer, size, writable)
