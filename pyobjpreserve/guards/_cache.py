"""What one builder has built, and what it is building.

The entries are an immutable tuple, read with no lock. A thread that finds no entry adds a pending
one, but only if the tuple is still the one it searched; so of the threads that arrive together,
one builds and the others find its entry and wait. No guard or builder runs under the lock.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from .._locks import Life, Lock, life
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
    __slots__ = ("building", "built", "ended", "guard", "life", "thread", "used")

    def __init__(self, guard: CallGuard) -> None:
        self.guard = guard
        self.built: Built | None = None
        self.ended = False
        self.building = threading.RLock()  # held until the build has ended, well or badly
        self.building.acquire()
        self.life, self.thread = life(), threading.get_ident()
        self.used = 0

    def is_pending(self) -> bool:
        """Whether its build is under way, on a thread that no fork or exit has stopped."""
        return not self.ended and self.life == life()


_waiting: dict[tuple[Life, int], Entry] = {}  # by thread


class Cache:
    def __init__(self, builder: Built, parameters: Parameters, maxsize: int) -> None:
        self.builder = builder
        self.parameters = parameters
        self.maxsize = maxsize
        self.lock = Lock()  # reentrant: a finalizer that runs under it may call the function
        self.entries: tuple[Entry, ...] = ()
        self.size = 0  # those that have been kept, not counting builds under way
        self.latest = 0  # the index to try first: only a hint
        # A hit takes one tick, atomically. The other ticks are counted under the lock.
        self.clock = itertools.count()
        self.other_ticks = 0
        self.misses = 0

    def __reduce__(self) -> tuple[Any, ...]:
        """A function that goes to another process by value starts there with nothing built."""
        return Cache, (self.builder, self.parameters, self.maxsize)

    def get(self, values: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Built:
        guard = None
        while True:
            entries = self.entries
            entry = self.search(entries, values)
            if entry is None:
                guard = guard or self.parameters.guard(values)
                entry = Entry(guard)
                try:
                    if self.replace(entries, (entry, *entries)):
                        return self.build(entry, values, args, kwargs)
                finally:
                    entry.ended = True  # with no call before these two, no interrupt skips them
                    entry.building.release()
                    if entry in self.entries:
                        self.tidy()
                continue
            if entry.built is None and entry.is_pending():
                self.wait(entry)
            if entry.built is None:
                self.tidy()
            else:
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
        with self.lock():
            unchanged = self.entries is old
            if unchanged:
                self.entries = new
                self.size = self.size if size < 0 else size
            return unchanged

    def build(
        self, entry: Entry, values: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Built:
        with self.lock():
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

    def tidy(self) -> None:
        """Drop the entries whose builds failed, and those that are expired or too many."""
        while True:
            old = self.entries
            ready, pending = [], []
            for entry in old:
                if entry.built is None and entry.is_pending():
                    pending.append(entry)
                elif entry.built is not None and not entry.guard._expired():  # perhaps only just
                    ready.append(entry)
            ready.sort(key=lambda e: e.used, reverse=True)
            del ready[self.maxsize :]
            if self.replace(old, (*ready, *pending), len(ready)):
                return

    def wait(self, entry: Entry) -> None:
        me = life(), threading.get_ident()
        try:
            _waiting[me] = entry
            ahead: Entry | None = entry
            for _ in range(len(_waiting)):
                if ahead is None or ahead.ended:
                    break
                thread = ahead.life, ahead.thread
                if thread == me:
                    raise RecursionError(
                        f"{self.parameters.owner}() was called with the guards it is building for"
                    )
                blocker = _waiting.get(thread)
                ahead = None if ahead.ended else blocker
            # In steps, since an interrupt can leave the lock with another waiter.
            while not entry.ended:
                if entry.building.acquire(timeout=0.1):
                    entry.building.release()
        finally:
            _waiting.pop(me, None)

    def tick(self) -> int:
        with self.lock():
            self.other_ticks += 1
            return next(self.clock)

    def info(self) -> CacheInfo:
        with self.lock():
            hits, misses = self.tick() + 1 - self.other_ticks, self.misses
        return CacheInfo(hits, misses, self.maxsize, self.size)

    def clear(self) -> None:
        with self.lock():
            old, self.entries, self.size = self.entries, (), 0
            self.other_ticks, self.misses = next(self.clock) + 1, 0
        del old
