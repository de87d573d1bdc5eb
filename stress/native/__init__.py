"""Native code for the tests and the stress scenarios, reaching the runtime through its capsule.

Pointers are plain integers, and 0 is NULL. Each operation of ``operations.c`` can be run in four
ways: ``attached.release(p)``, ``detached.release(p)``, ``foreign.release(p)`` (on a new pthread),
and over and over on a pthread, with ``looping("release", p)``.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pyobjpreserve as po

from .build import build, load

probe: Any = load("probe", build("probe", sorted(Path(__file__).parent.glob("*.c")), ["-O1", "-g"]))
unwrap: Callable[[po.Object], int] = probe.unwrap
wrap: Callable[[int], Any] = probe.wrap

LEFT, RIGHT, BACK = range(3)


class CNode(po.Object, native="probe.Node"):
    """A type declared in C, with two strong fields and a weak one."""

    left: po.Field[Any]
    right: po.Field[Any]
    back: po.WeakField[Any]


class Caller:
    """Has each operation as a method, which runs it on one kind of thread."""

    def __init__(self, name: str, call: Callable[..., int]) -> None:
        self.__name__ = name
        self._call = call

    def __getattr__(self, operation: str) -> Callable[..., int]:
        if operation not in probe.operations:
            raise AttributeError(operation)
        method = partial(self._call, probe.operations[operation])
        setattr(self, operation, method)
        return method


attached = Caller("attached", probe.attached)
detached = Caller("detached", probe.detached)
foreign = Caller("foreign", probe.foreign)
CALLERS = (attached, detached, foreign)


def borrow(obj: po.Object) -> int:
    """Return the pointer with no reference behind it but the wrapper's."""
    pointer = unwrap(obj)
    attached.release(pointer)
    return pointer


def take(pointer: int) -> Any:
    """Return the wrapper of an owned pointer, or None, and release the pointer."""
    wrapper = wrap(pointer) if pointer else None
    attached.release(pointer)
    return wrapper


def downgrade(obj: po.Object) -> int:
    """Return a new native weak reference."""
    pointer = borrow(obj)
    attached.weak_retain(pointer)
    return pointer


@dataclass
class Tally:
    """What a loop did: how often it ran, and the sum of the operation's results."""

    rounds: int = 0
    total: int = 0


def start(operation: str, *arguments: int) -> int:
    """Repeat an operation on a new pthread. Returns, after the first round, a handle for stop()."""
    return int(probe.start(probe.operations[operation], *arguments))


def stop(handle: int) -> Tally:
    return Tally(*probe.stop(handle))


@contextlib.contextmanager
def looping(operation: str, *arguments: int, threads: int = 1) -> Iterator[Tally]:
    """Repeat an operation on pthreads during the block. The tally is filled in at its end."""
    tally = Tally()
    handles = [start(operation, *arguments) for _ in range(threads)]
    try:
        yield tally
    finally:
        for done in map(stop, handles):
            tally.rounds += done.rounds
            tally.total += done.total
