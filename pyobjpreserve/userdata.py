"""Giving a C library one reference to a Python object, as the ``void *`` of a callback.

The library keeps the object alive until it calls the C function at ``RELEASE`` with that pointer.
It may do so on any thread and under its own locks, because the call never waits for Python and
runs no finalizer.
"""

from typing import Any, Final

from . import _runtime
from ._handles import expect_user_data

__all__ = ["RELEASE", "get", "new", "release"]

RELEASE: Final[int] = _runtime.release_address()
"""The address of a C function ``void release(void *)``. Cast it to the library's own type."""


def new(obj: object) -> int:
    """Return an address that owns one reference to ``obj``, which can be anything."""
    expect_user_data()
    return _runtime.userdata_new(obj)


def get(pointer: Any) -> Any:
    """Return the object of a pointer from ``new`` that has not been released."""
    return _runtime.userdata_get(pointer)


def release(pointer: Any) -> None:
    """Drop the reference from Python, for when the library did not take it."""
    _runtime.userdata_release(pointer)
