"""Locks that a vanished thread cannot keep.

A child of ``fork`` has only the thread that forked, and an interpreter that is finalizing runs only
the thread that finalizes it. In both, the other threads stop wherever they are, locks and all.
"""

import os
import sys
import threading

type Life = tuple[int, bool]


def life() -> Life:
    """Changes whenever the other threads are lost."""
    return os.getpid(), sys.is_finalizing()


class Lock:
    """Use as ``with lock():``. It is reentrant, and it is free again in each new life.

    So what it guards must be usable wherever its holder stops, as for ``KeyboardInterrupt``.
    """

    def __init__(self) -> None:
        self._by_life: dict[Life, threading.RLock] = {}

    def __call__(self) -> threading.RLock:
        now = life()
        return self._by_life.get(now) or self._by_life.setdefault(now, threading.RLock())
