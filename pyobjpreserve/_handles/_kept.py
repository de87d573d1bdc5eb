"""What a library goes on using after a call, kept until one handle is freed."""

import itertools
from collections.abc import Hashable
from typing import Any

from .. import _runtime
from .._locks import Lock
from .._object import RefSet


class Kept(RefSet):
    """The handles are its items, so that it holds off their frees as any RefSet in a field does.

    It also keeps for the parts of its handle, each apart. The part None is the handle itself.
    Each step leaves a value kept for too long, never too briefly, wherever an interrupt stops it.
    """

    now = staticmethod(itertools.count().__next__)  # a clock that never gives one time twice

    def __init__(self) -> None:
        # By id: the value, and how often each part keeps it.
        self.values: dict[int, tuple[Any, dict[Hashable, int]]] = {}
        # By part and slot: the ids, by when they were put there.
        self.slots: dict[tuple[Hashable, Hashable], dict[int, int]] = {}
        # By part and id: those times that still count.
        self.times_of: dict[tuple[Hashable, int], set[int]] = {}
        self.lock = Lock()

    def keep(self, part: Hashable, value: Any) -> None:
        # In garbage, every finalizer runs before `free`. That of a buffer or a file must not.
        hides = hasattr(type(value), "__del__") and not isinstance(value, _runtime.HandleBase)
        self._count_up(part, id(value), _runtime.hide(value) if hides else value, 1)

    def absorb(self, other: "Kept", part: Hashable) -> None:
        """Keep all that another keeps, in no slot. This part takes the place of its handle."""
        for key, (held, counts) in other.values.copy().items():
            for each, count in counts.copy().items():
                self._count_up(part if each is None else each, key, held, count)

    def release(self, part: Hashable, key: int) -> None:
        """Let go of a value once. That may have emptied a slot, which must not do so again."""
        with self.lock():
            self.times_of.pop((part, key), None)
        self._count_down(part, key)

    def replace(self, part: Hashable, slot: Hashable, key: int, began: int) -> None:
        """Put a value that is kept in the slot, and release what was there when the call began.

        Of calls that overlap, any may have been the last in the library, so all their values stay.
        """
        outdated = []
        with self.lock():
            entries = self.slots.setdefault((part, slot), {})
            # A finalizer or a signal handler can come here again, in the middle of this.
            for time in [each for each in entries.copy() if each < began]:
                old = entries.pop(time, 0)
                if time in (times := self.times_of.get((part, old), set())):
                    times.remove(time)
                    if not times:
                        del self.times_of[part, old]
                    outdated.append(old)
            self.times_of.setdefault((part, key), set()).add(time := self.now())
            entries[time] = key
        for old in outdated:
            self._count_down(part, old)

    def _count_up(self, part: Hashable, key: int, held: Any, count: int) -> None:
        with self.lock():
            counts = self.values.setdefault(key, (held, {}))[1]
            counts[part] = counts.get(part, 0) + count
            if isinstance(held, _runtime.HandleBase):
                self.add(held)  # type: ignore[arg-type]

    def _count_down(self, part: Hashable, key: int) -> None:
        with self.lock():
            held, counts = self.values.get(key, (None, {}))
            if part in counts:
                counts[part] -= 1
                if not counts[part]:
                    del counts[part]
                if not counts:
                    del self.values[key]
                    self.discard(held)
