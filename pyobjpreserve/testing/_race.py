"""Running functions at the same moment, on different CPUs."""

import contextlib
import numbers
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from .._notes import add_note

_SPINS = 200


def race(*fns: Callable[[], Any], rounds: int = 1, timeout: float = 60.0) -> list[Any]:
    """Call each function on a thread of its own, all at once, ``rounds`` times over.

    Threads are pinned to different CPUs where the system allows, and start each round together.
    Returns the last round's results, in order. The first exception ends the race and is re-raised.
    A round that lasts ``timeout`` seconds prints every thread's stack and raises ``TimeoutError``.
    """
    if not fns or not all(map(callable, fns)):
        raise TypeError("race() needs one or more functions that take no arguments")
    are_numbers = isinstance(rounds, int) and isinstance(timeout, numbers.Real)
    if not (are_numbers and rounds >= 1 and timeout > 0):
        raise ValueError(f"race() needs rounds >= 1 and timeout > 0, not {rounds!r}, {timeout!r}")
    return _Race(fns, rounds).run(timeout)


class _Race:
    def __init__(self, fns: Sequence[Callable[[], Any]], rounds: int) -> None:
        self.fns = fns
        self.rounds = rounds
        self.cpus = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
        self.barrier = threading.Barrier(len(fns))
        self.reached = [0] * len(fns)
        self.round_began = time.monotonic()
        self.results: list[Any] = [None] * len(fns)
        self.errors: list[BaseException] = []

    def run(self, timeout: float) -> list[Any]:
        threads = [
            threading.Thread(target=self.work, args=(i,), name=f"race-{i}", daemon=True)
            for i in range(len(self.fns))
        ]
        try:
            for thread in threads:
                thread.start()
            for thread in threads:
                while thread.is_alive():
                    left = self.round_began + timeout - time.monotonic()
                    if left <= 0:
                        self.give_up(timeout)
                    thread.join(min(left, 60.0))
            if self.errors:
                raise self.errors[0]
            return self.results
        finally:
            self.barrier.abort()
            self.errors = []  # or the exception, its traceback and this object would be a cycle

    def give_up(self, timeout: float) -> None:
        names = {thread.ident: thread.name for thread in threading.enumerate()}
        for ident, frame in sys._current_frames().items():
            print(f"\nThread {names.get(ident, ident)}:", file=sys.stderr)
            traceback.print_stack(frame, file=sys.stderr)
        if self.errors:  # the likely cause: the others are waiting for the function that failed
            raise self.errors[0]
        raise TimeoutError(
            f"round {max(self.reached)} of the race is still running after {timeout:g} s; "
            "the stacks are on stderr"
        )

    def work(self, index: int) -> None:
        if self.cpus:
            with contextlib.suppress(OSError):
                os.sched_setaffinity(0, {self.cpus[index % len(self.cpus)]})
        for number in range(1, self.rounds + 1):
            try:
                self.barrier.wait()
            except threading.BrokenBarrierError:
                # A round that began runs every function: one may be waiting for another.
                if max(self.reached) < number:
                    return
            self.round_began = time.monotonic()
            self.line_up(index, number)
            try:
                self.results[index] = self.fns[index]()
            except BaseException as error:
                self.errors.append(error)
                self.barrier.abort()
                add_note(error, f"raised by function {index} of race(), in round {number}")
                return

    def line_up(self, index: int, number: int) -> None:
        """Spin briefly: a barrier wakes threads further apart than most races last."""
        self.reached[index] = number
        for _ in range(_SPINS):
            if min(self.reached) >= number:
                return
