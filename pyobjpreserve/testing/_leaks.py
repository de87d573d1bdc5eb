"""Finding the objects that a stretch of code made and left behind.

Objects are told apart by when they were made, so freeing an older one hides no leak.
"""

import contextlib
import gc
import time
from collections.abc import Callable, Iterator

from .. import _runtime
from ..debug._census import LiveObjects, Record, take_census
from ..debug._heap import Heap
from ..debug._holders import explain
from ..debug._sites import now, tracking

# Seconds to wait, each time that a collection frees nothing, for another thread to let go.
_PAUSES = (0.002, 0.02, 0.1)


@contextlib.contextmanager
def assert_no_leaks() -> Iterator[None]:
    """Raise ``AssertionError`` if objects made in the block, on any thread, outlive it.

    Garbage cycles are collected first. If the block raises, nothing is checked.
    """
    __tracebackhide__ = True
    __thread_safe__ = False  # noqa: F841 (pytest-run-parallel reads it, and uses one thread)
    with tracking():
        start = now()
        yield
        end = now()
    if leaked := settle(lambda: survivors(start, end)):
        raise AssertionError(describe_leak(leaked))


def survivors(start: int, end: int) -> list[Record]:
    return [r for r in take_census(since=start) if r.counted and r.site < end]


def settle(find: Callable[[], list[Record]], wait: bool = True) -> list[Record]:
    """Return what ``find`` gives once nothing more can be freed. Finding nothing is cheap."""
    pauses = list(_PAUSES) if wait else []
    left = find()
    if left:
        _runtime.drain()
        left = find()
    while left:
        before = len(left)
        del left  # a record holds its object's class, which may be part of the cycle
        gc.collect()
        _runtime.drain()
        left = find()
        if len(left) >= before:
            if not pauses:
                break
            time.sleep(pauses.pop(0))
    return left


def describe_leak(leaked: list[Record]) -> str:
    count = len(leaked)
    text = f"{count} native object{'s' * (count != 1)} leaked:\n{LiveObjects(leaked)}"
    heap = Heap()
    alive = [record for record in leaked if heap.still_has(record)]
    if not alive:
        return text
    # The likeliest cause is one that no edge explains.
    first = min(alive, key=lambda r: (heap.edges_in[r.address] > 0, r.site))
    return f"{text}\n\n{explain(heap, first.address)}"
