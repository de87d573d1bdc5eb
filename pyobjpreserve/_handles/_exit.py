"""Freeing the handles that are still open when the interpreter exits (G13).

A `free` may need any module's globals, so all modules are kept until CPython has removed the last
one from sys.modules. That is after every atexit hook. They are then collected together, and all
handles are freed within that collection, before anything is cleared.

A finalizer that can reach a handle runs before the frees, since it may use the handle. One that
cannot runs after them, since a `free` may use its object: a file that a callback writes to, say.
"""

import atexit
import contextlib
import gc
import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from .. import _runtime
from ._order import holders_first

_has_user_data = False


def expect_user_data() -> None:
    """What C holds as user data can keep a module's globals, and so its files, past the exit."""
    global _has_user_data
    if not _has_user_data:  # or all threads would write to this module
        _has_user_data = True


def _namespace(module: ModuleType) -> dict[str, Any]:
    namespace: dict[str, Any] = object.__getattribute__(module, "__dict__")  # a lazy one stays lazy
    return namespace


def _is_the_programs(name: object) -> bool:
    package = str(name).partition(".")[0]
    return package != "pyobjpreserve" and package not in sys.stdlib_module_names


def _referents(obj: object) -> list[Any]:
    return [*filter(gc.is_tracked, gc.get_referents(obj)), *_runtime.targets_of(obj)]


def _data_of(obj: object) -> list[Any]:
    return [] if issubclass(type(obj), type | FunctionType | ModuleType) else _referents(obj)


class _Reach:
    """Which objects lead to a handle, other than through the standard library's globals."""

    def __init__(self, handles: list[Any], dead_ends: list[object]) -> None:
        self.known = dict.fromkeys(map(id, dead_ends), False) | dict.fromkeys(
            map(id, handles), True
        )

    def __call__(self, start: object) -> bool:
        parents: dict[int, Any] = {id(start): None}
        found = [start]
        for node in found:
            if self.known.get(id(node)):
                while node is not None:
                    self.known[id(node)], node = True, parents[id(node)]
                return True
            for child in () if id(node) in self.known else _referents(node):
                if id(child) not in parents:
                    parents[id(child)] = node
                    found.append(child)
        self.known.update(dict.fromkeys(parents, False))
        return False


def _with_owners(handle: Any) -> Iterator[Any]:
    while handle is not None:
        yield handle
        handle = _runtime.HandleBase.owner.__get__(handle)


def _end_the_users(objects: list[Any], users: list[Any]) -> None:
    """For when no other thread is left, so that nothing will run again that needs these."""
    for user in holders_first(users, _data_of):
        _runtime.finalize(user)
    for view in (each for each in objects if type(each) is memoryview):
        with contextlib.suppress(ValueError, BufferError):
            if type(view.obj) is _runtime.View:
                view.release()


def _prepare(modules: dict[str, ModuleType], is_alone: bool) -> tuple[list[Any], set[int]]:
    """Return the objects to finalize after the frees, and the ids of the handles to leave open."""
    others = [each for name, each in modules.items() if not _is_the_programs(name)]
    reaches = _Reach(_runtime.unfreed_handles(), [*map(_namespace, others)])
    objects = gc.get_objects()
    finalizable = _runtime.having_finalizers(objects)
    later = [each for each in finalizable if not reaches(each)]
    if is_alone:
        _end_the_users(objects, [each for each in finalizable if reaches(each)])
        return later, set()
    # A daemon thread may be in the library with a pointer that it has from h.pointer.
    tethers = (each for each in objects if type(each) is _runtime.Tether)
    return later, {id(handle) for each in tethers for handle in _with_owners(each.handle)}


def _end(modules: dict[str, ModuleType], is_alone: bool) -> None:
    is_held_by_c = _has_user_data and _runtime.live_count()
    if not is_held_by_c and not _runtime.unfreed_handles():
        return
    later, in_use = _prepare(modules, is_alone)

    def choose(garbage: list[Any], handles: list[Any]) -> list[Any]:
        chosen = garbage + [each for each in handles if id(each) not in in_use]
        return holders_first(chosen, _runtime.targets_of)

    # CPython empties the globals that outlive the collections only if their module does too.
    for name in filter(_is_the_programs, modules if is_held_by_c else ()):
        _namespace(modules[name])["__pyobjpreserve_module__"] = modules[name]
    keeper: list[Any] = [[*modules.values()]]
    keeper[0].append(keeper[0])  # so that they go as garbage, and not one by one
    modules.clear()
    _runtime.free_all_at_exit(choose, keeper)
    later.clear()


class _LastEntry:
    """Stands at the end of sys.modules. It is no module, since those wait for a collection."""

    def __init__(self) -> None:
        entries = sys.modules.copy().items()
        self.modules = {name: each for name, each in entries if issubclass(type(each), ModuleType)}
        self.is_alone = len(sys._current_frames()) <= 1

    def __del__(self) -> None:
        # It is itself among the objects that _end finalizes.
        if sys.is_finalizing() and (modules := vars(self).pop("modules", None)):
            _end(modules, self.is_alone)


@atexit.register
def _before_exit() -> None:
    sys.modules[f"{__name__}.last"] = _LastEntry()  # type: ignore[assignment]
