"""What one builder has built, and what it is building.

The entries are an immutable tuple, read with no lock. A thread that finds no entry adds a pending
one, but only if the tuple is still the one it searched; so of the threads that arrive together,
one builds and the others find its entry and wait. No guard or builder runs under the lock.
"""

from __future__ import annotations

import itertools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from ._arguments import Parameters
from ._groups import CallGuard
from ._guard import show

type Built = Callable[..., Any]


class CacheInfo(NamedTuple):
    hits: int
    misses: int
    maxsize: int
    currsize: int


class Entry:
    __slots__ = ("built", "done", "guard", "thread", "used")

    def __init__(self, guard: CallGuard) -> None:
        self.guard = guard
        self.built: Built | None = None
        self.done = threading.Event()
        self.thread = threading.get_ident()
        self.used = 0


_caches: weakref.WeakSet[Cache] = weakref.WeakSet()
_waiting: dict[int, Entry] = {}  # by thread


class Cache:
    def __init__(self, builder: Built, parameters: Parameters, maxsize: int) -> None:
        self.builder = builder
        self.parameters = parameters
        self.maxsize = maxsize
        self.lock = threading.RLock()  # a finalizer that runs under it may call the function
        self.entries: tuple[Entry, ...] = ()
        self.size = 0  # those that have been kept, not counting builds under way
        self.latest = 0  # the index to try first: only a hint
        # A hit takes one tick, atomically. The other ticks are counted under the lock.
        self.clock = itertools.count()
        self.other_ticks = 0
        self.misses = 0
        _caches.add(self)

    def get(self, values: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Built:
        guard = None
        while True:
            entries = self.entries
            entry = self.search(entries, values)
            if entry is None:
                guard = guard or self.parameters.guard(values)
                entry = Entry(guard)
                if not self.replace(entries, (entry, *entries)):
                    continue
                try:
                    return self.build(entry, values, args, kwargs)
                finally:
                    self.finish(entry)
            if entry.built is None:
                self.wait(entry)
            if entry.built is not None:
                entry.used = next(self.clock)
                return entry.built

    def search(self, entries: tuple[Entry, ...], values: tuple[Any, ...]) -> Entry | None:
        latest = self.latest
        if latest < len(entries) and entries[latest].guard.check(values):
            return entries[latest]
        for index, entry in enumerate(entries):
            if index != latest and entry.guard.check(values):
                self.latest = index
                return entry
        return None

    def replace(self, old: tuple[Entry, ...], new: tuple[Entry, ...], size: int = -1) -> bool:
        """The caller holds ``old``, so nothing is freed under the lock."""
        with self.lock:
            unchanged = self.entries is old
            if unchanged:
                self.entries = new
                self.size = self.size if size < 0 else size
            return unchanged

    def build(
        self, entry: Entry, values: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Built:
        with self.lock:
            self.misses += 1
        built: Built = self.builder(*args, **kwargs)
        if not callable(built):
            raise TypeError(
                f"{self.parameters.owner}() must return the function to call, not {show(built)}"
            )
        # If an argument changed meanwhile, there is no telling which state this was built for.
        if entry.guard.check(values):
            entry.used = self.tick()
            entry.built = built
        return built

    def finish(self, entry: Entry) -> None:
        """Drop the entry if it failed, and those that are expired or too many; wake the waiters."""
        try:
            while True:
                old = self.entries
                ready, pending = [], []
                for other in old:  # one look at each: other threads are finishing theirs
                    if other.built is None:
                        if other is not entry:
                            pending.append(other)
                    elif not other.guard._expired():
                        ready.append(other)
                ready.sort(key=lambda e: e.used, reverse=True)
                del ready[self.maxsize :]
                if self.replace(old, (*ready, *pending), len(ready)):
                    return
        finally:
            entry.done.set()

    def wait(self, entry: Entry) -> None:
        me = threading.get_ident()
        _waiting[me] = entry
        try:
            ahead: Entry | None = entry
            for _ in range(len(_waiting)):
                if ahead is None or ahead.done.is_set():
                    break
                thread = ahead.thread
                if thread == me:
                    raise RecursionError(
                        f"{self.parameters.owner}() was called with the guards it is building for"
                    )
                blocker = _waiting.get(thread)
                ahead = None if ahead.done.is_set() else blocker
            entry.done.wait()
        finally:
            _waiting.pop(me, None)

    def tick(self) -> int:
        with self.lock:
            self.other_ticks += 1
            return next(self.clock)

    def info(self) -> CacheInfo:
        with self.lock:
            hits, misses = self.tick() + 1 - self.other_ticks, self.misses
        return CacheInfo(hits, misses, self.maxsize, self.size)

    def clear(self) -> None:
        with self.lock:
            old, self.entries, self.size = self.entries, (), 0
            self.other_ticks, self.misses = next(self.clock) + 1, 0
        del old


def _after_fork() -> None:
    """The other threads are gone, and with them their locks and their builds."""
    me = threading.get_ident()
    _waiting.clear()
    for cache in list(_caches):
        cache.lock = threading.RLock()
        cache.entries = tuple(e for e in cache.entries if e.built is not None or e.thread == me)


os.register_at_fork(after_in_child=_after_fork)
