"""What a library goes on using after a call, kept until one handle is freed."""

import itertools
from collections.abc import Hashable
from typing import Any

from .. import _runtime
from .._locks import Lock
from .._object import RefSet


class Kept(RefSet):
    """The handles are its items, so that it holds off their frees as any RefSet in a field does.

    Each step leaves a value kept for too long, never too briefly, wherever an interrupt stops it.
    """

    now = staticmethod(itertools.count().__next__)  # a clock that never gives one time twice

    def __init__(self) -> None:
        self.values: dict[int, list[Any]] = {}  # by id: the value, and how often it is kept
        self.slots: dict[Hashable, dict[int, int]] = {}  # the ids, by when they were put there
        self.times_of: dict[int, set[int]] = {}  # those that still count for each value
        self.lock = Lock()

    def keep(self, value: Any) -> None:
        is_handle = isinstance(value, _runtime.HandleBase)
        # In garbage, every finalizer runs before `free`. That of a buffer or a file must not.
        held = _runtime.hide(value) if hasattr(type(value), "__del__") and not is_handle else value
        with self.lock():
            self.values.setdefault(id(value), [held, 0])[1] += 1
            if is_handle:
                self.add(value)

    def absorb(self, other: "Kept") -> None:
        """Keep all that another keeps, for good."""
        for key, (held, count) in other.values.copy().items():
            with self.lock():
                self.values.setdefault(key, [held, 0])[1] += count
                if isinstance(held, _runtime.HandleBase):
                    self.add(held)  # type: ignore[arg-type]

    def release(self, key: int) -> None:
        """Let go of a value once. That may have emptied a slot, which must not do so again."""
        with self.lock():
            self.times_of.pop(key, None)
        self._count_down(key)

    def replace(self, slot: Hashable, key: int, began: int) -> None:
        """Put a value that is kept in the slot, and release what was there when the call began.

        Of calls that overlap, any may have been the last in the library, so all their values stay.
        """
        outdated = []
        with self.lock():
            entries = self.slots.setdefault(slot, {})
            # A finalizer or a signal handler can come here again, in the middle of this.
            for time in [each for each in entries.copy() if each < began]:
                if time in self.times_of.get(old := entries.pop(time, 0), ()):
                    self.times_of[old].remove(time)
                    if not self.times_of[old]:
                        del self.times_of[old]
                    outdated.append(old)
            self.times_of.setdefault(key, set()).add(time := self.now())
            entries[time] = key
        for old in outdated:
            self._count_down(old)

    def _count_down(self, key: int) -> None:
        with self.lock():
            if entry := self.values.get(key):
                entry[1] -= 1
                if not entry[1]:
                    del self.values[key]
                    self.discard(entry[0])
