"""Reading all of an operation's result, whatever it is, and noticing freed memory in it."""

import contextlib
import itertools
import re
import struct
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from ._run import POISON

_FREED = bytes([POISON]) * 8
_FREED_NUMBERS = {struct.unpack_from(code, _FREED)[0] for code in "iIqQfd"}
_ITEMS = 8
# An unknown method might delete a file or wait for ever, so only those named as readers are called.
_READER = re.compile(
    r"(get|read|peek|fetch|is|has|to|as)([_A-Z].*)?"
    r"|tobytes|tolist|value|name|text|data|size|length|count"
)


def shows_freed_memory(value: object, depth: int = 2) -> bool:
    """Read ``value``, and what it leads to in ``depth`` steps. An exception is a fine answer."""
    if type(value) in (int, float):
        return value in _FREED_NUMBERS
    if value is None or type(value) in (bool, str):
        return False
    with contextlib.suppress(Exception), memoryview(value) as view:  # type: ignore[arg-type]
        return _FREED in view.tobytes()
    if is_raw(value):
        return False
    with contextlib.suppress(Exception):
        repr(value)
    for read in _ways_to_read(value) if depth else ():
        with contextlib.suppress(Exception):
            if any(shows_freed_memory(part, depth - 1) for part in read()):
                return True
    return False


def is_raw(value: object) -> bool:
    """Whether this is a number, or a bare pointer of ctypes or cffi, which promises nothing."""
    homes = {base.__module__ for base in type(value).__mro__}
    return isinstance(value, int) or not homes.isdisjoint({"_ctypes", "_cffi_backend"})


def _ways_to_read(value: Any) -> Iterator[Callable[[], list[object]]]:
    yield lambda: [len(value)]
    items = value.values() if type(value) is dict else value
    yield lambda: list(itertools.islice(items, _ITEMS))
    if str(type(value).__module__).partition(".")[0] not in sys.stdlib_module_names:
        yield lambda: [str(value)]
        for name in dir(value):
            if not name.startswith("_"):
                yield partial(_read_attribute, value, name)


def _read_attribute(value: object, name: str) -> list[object]:
    attribute = getattr(value, name)
    if not callable(attribute):
        return [attribute]
    return [attribute()] if _READER.fullmatch(name) and not is_raw(attribute) else []
