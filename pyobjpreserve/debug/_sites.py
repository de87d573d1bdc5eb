"""Recording where and when objects are made. ``c/python/sites.c`` says what a site is."""

import contextlib
import os
from collections.abc import Iterator

from .. import _runtime
from .._locks import Lock

PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep

_lock = Lock()
_users = 0


@contextlib.contextmanager
def tracking() -> Iterator[None]:
    """Record the line that makes each new object, on every thread. Blocks may nest and overlap."""
    global _users
    with _lock():
        _runtime.track(PACKAGE_FOLDER)
        _users += 1
    try:
        yield
    finally:
        with _lock():
            _users -= 1
            if not _users:
                _runtime.untrack()


def now() -> int:
    """Inside ``tracking()``: a site above those of all older objects, and of no newer one."""
    return _runtime.track(PACKAGE_FOLDER)


def describe_site(site: int) -> str | None:
    """Return ``file:line``, ``C code``, or None for an object that was not tracked."""
    if not site:
        return None
    place = _runtime.place_of(site)
    return f"{place[0]}:{place[1]}" if place else "C code"
