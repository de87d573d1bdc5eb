"""Freeing the handles that are still open when the interpreter exits (G13).

A `free` may need any module's globals, so all modules are kept until CPython has removed the last
one from sys.modules. That is after every atexit hook. They are then collected together, and all
handles are freed within that collection, before anything is cleared.

A finalizer that can reach a handle runs before the frees, since it may use the handle. One that
cannot runs after them, since a `free` may use its object: a file that a callback writes to, say.
"""

import _thread
import atexit
import contextlib
import gc
import sys
import threading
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


def _is_array(obj: object) -> bool:
    """The collector cannot see what a NumPy array is a view of."""
    return any(cls.__module__ == "numpy" for cls in type(obj).__mro__[-2:-1])


def _referents(obj: object) -> list[Any]:
    found = [*gc.get_referents(obj), *_runtime.targets_of(obj)]
    if _is_array(obj):
        found.append(getattr(obj, "base", None))
    return [each for each in found if gc.is_tracked(each) or _is_array(each)]


def _data_of(obj: object) -> list[Any]:
    return [] if issubclass(type(obj), type | FunctionType | ModuleType) else _referents(obj)


def _leading_to(handles: list[Any], starts: list[Any], dead_ends: list[object]) -> set[int]:
    """Return the ids of the objects, of those that the starts reach, that lead to a handle."""
    referrers: dict[int, list[int]] = {id(each): [] for each in (*handles, *dead_ends)}
    found = [each for each in starts if id(each) not in referrers]
    referrers.update((id(each), []) for each in found)
    for node in found:
        for child in _referents(node):
            if id(child) not in referrers:
                referrers[id(child)] = []
                found.append(child)
            referrers[id(child)].append(id(node))
    keys = [*map(id, handles)]
    for key in keys:
        keys += referrers.pop(key, ())
    return set(keys)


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
    objects = gc.get_objects()
    finalizable = _runtime.having_finalizers(objects)
    users = _leading_to(_runtime.unfreed_handles(), finalizable, [*map(_namespace, others)])
    later = [each for each in finalizable if id(each) not in users]
    if is_alone:
        _end_the_users(objects, [each for each in finalizable if id(each) in users])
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


def _is_alone() -> bool:
    """Whether no other thread is in Python code.

    Looking at the frames stops the world, so it is the last resort: free-threaded 3.13 can crash
    if it finalizes while a thread is waking from such a stop (CPython's gh-124878).
    """
    # Neither count will do alone. The first is not reset by a fork, and the second includes a
    # library's idle threads.
    if _thread._count() and threading.active_count() > 1:
        return False
    return len(sys._current_frames()) <= 1


class _LastEntry:
    """Stands at the end of sys.modules. It is no module, since those wait for a collection."""

    def __init__(self) -> None:
        entries = sys.modules.copy().items()
        self.modules = {name: each for name, each in entries if issubclass(type(each), ModuleType)}
        self.is_alone = _is_alone()

    def __del__(self) -> None:
        # It is itself among the objects that _end finalizes.
        if sys.is_finalizing() and (modules := vars(self).pop("modules", None)):
            _end(modules, self.is_alone)


@atexit.register
def _before_exit() -> None:
    sys.modules[f"{__name__}.last"] = _LastEntry()  # type: ignore[assignment]
