"""Keeping a recomputed function from writing a second time through another thread.

A pool's thread cannot tell whose work it is doing, and a write by an unrelated thread must go
through. So while a first run lasts, it collects the storages that other threads write to. A write
to one of those during the second run waits. If the run ends without it, it was unrelated, and goes
on. If the run stands still instead, it is waiting for that write, which is then refused.

A run only adds itself to ``active`` and takes itself out, and never waits for a writer.
"""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..._locks import life
from .. import _native

if TYPE_CHECKING:
    from .._storage import Storage
    from .._tensor import Tensor

GUARD = "do what must happen only once under `if not pt.is_recomputing():`"
_PATIENCE, _NAP = 1.0, 0.0005  # seconds


class Run:
    """One run of a function, as other threads see it."""

    def __init__(self, name: str, first: Run | None = None) -> None:
        self.name, self.first = name, first
        self.thread, self.life = threading.get_ident(), life()
        self.written: dict[int, weakref.ref[Storage]] = {}  # by their ids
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

    def ends(self, patience: float) -> bool:
        """Wait for the end. False if it has stood still for so long."""
        steps, since = self.steps, time.monotonic()
        while self in active:
            if self.steps != steps:
                steps, since = self.steps, time.monotonic()
            elif time.monotonic() - since > patience:
                return False
            time.sleep(_NAP)
        return True


active: set[Run] = _native.constant(set())


def before_write(tensor: Tensor, name: str) -> None:
    if (storage := tensor._peek_storage()) is None:
        return
    for run in active.copy():
        if run.thread == threading.get_ident() or run.life != life():
            continue
        if run.first is None:
            run.written[id(storage)] = weakref.ref(storage)
            continue
        earlier = run.first.written.get(id(storage))
        if earlier and earlier() is storage and not run.ends(_PATIENCE + 4 * run.first.seconds):
            raise RuntimeError(
                f"{name} on another thread would change {tensor.name} again, in the second run of "
                f"{run.name}: write on the function's own thread, or {GUARD}"
            )
