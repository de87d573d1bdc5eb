"""Keeping a recomputed function from writing a second time through another thread.

A pool's thread cannot tell whose work it is doing, and a write by an unrelated thread must go
through. So while a first run lasts, it collects what other threads change: a storage, or a tensor's
``.data``, ``.grad`` or hooks. A change to one of those during the second run waits. If the run ends
without it, it was unrelated, and goes on. If the run stands still instead, it is waiting for that
change, which is then refused.

A run only adds itself to ``active`` and takes itself out, and never waits for a writer.
"""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from ..._locks import life
from .. import _native

GUARD = "do what must happen only once under `if not pt.is_recomputing():`"
_PATIENCE, _NAP = 1.0, 0.0005  # seconds


class _Thread(threading.local):
    # What the ranks of one launch have in common. They wait for each other, but do their own work.
    team: object = None


this_thread = _native.constant(_Thread())


class Run:
    """One run of a function, as other threads see it."""

    def __init__(self, name: str, first: Run | None = None) -> None:
        self.name, self.first = name, first
        self.thread, self.team, self.life = threading.get_ident(), this_thread.team, life()
        self.changed: dict[int, weakref.ref[Any]] = {}  # by their ids
        self.steps = 0  # rises as long as a second run gets on
        self.seconds = 0.0

    def call[T](self, function: Callable[..., T], /, *args: Any) -> T:
        began = time.monotonic()
        try:
            active.add(self)
            return function(*args)
        finally:
            active.discard(self)
            self.seconds = time.monotonic() - began

    def has_changed(self, thing: object) -> bool:
        earlier = self.changed.get(id(thing))
        return earlier is not None and earlier() is thing

    def ends(self, patience: float) -> bool:
        """Wait for the end. False if it has stood still for so long.

        That is counted in naps, since the clock also runs while the process is suspended.
        """
        steps, naps = self.steps, 0
        while self in active:
            if self.steps != steps:
                steps, naps = self.steps, 0
            elif (naps := naps + 1) * _NAP > patience:
                return False
            time.sleep(_NAP)
        return True


active: set[Run] = _native.constant(set())


def employers() -> list[Run]:
    """The runs for which this thread may be doing the work that it begins now."""
    thread, team, now = threading.get_ident(), this_thread.team, life()
    return [
        run
        for run in active.copy()
        if run.thread != thread and run.life == now and (team is None or run.team is not team)
    ]


def before_change(runs: list[Run], things: Sequence[Any], action: str) -> None:
    """``runs`` are the ``employers()`` from when the action began."""
    for run in runs:
        if run not in active:
            continue
        if run.first is None:
            for thing in things:
                run.changed[id(thing)] = weakref.ref(thing)
        elif any(map(run.first.has_changed, things)) and not run.ends(
            _PATIENCE + 4 * run.first.seconds
        ):
            raise RuntimeError(
                f"{action} on another thread would happen again, in the second run of {run.name}: "
                f"do it on the function's own thread, or {GUARD}"
            )
