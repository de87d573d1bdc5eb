"""Cycle collection beside a large live heap, and in a graph that changes during it."""

import threading
from typing import Any

import pyobjpreserve as po

from ..fuzz import fuzz
from ..native import BACK, CNode, attached, looping, unwrap
from ..scenario import Run, scenario


def ring() -> Any:
    first: Any = CNode()
    first.left = CNode()
    first.left.left, first.left.back, first.note = first, first, "whole"
    return first


def check_whole(first: Any) -> None:
    assert first is None or (first.left.left is first.left.back is first and first.note == "whole")


@scenario
def g6_fuzz(run: Run) -> None:
    """Random graphs are edited during collections and in finalizers, and compared with a model."""
    fuzz(run.seed, max(run.iterations // 20, 1))


@scenario
def g6_large_heap(run: Run) -> None:
    """Automatic collections keep up with garbage, old and new, while other threads poll it."""
    live = [ring() for _ in range(100 * run.iterations)]
    polled = [po.WeakRef(live[0])] * 500
    watcher, finished, pause = CNode(), [], threading.Event()

    def work(index: int) -> None:
        chance = run.random(index)
        try:
            for step in range(50 * run.iterations):
                first = ring()
                if step % 10 == 0:
                    polled[chance.randrange(len(polled))] = po.WeakRef(first)
                    watcher.back = first
                    check_whole(live[slot := chance.randrange(len(live))])
                    live[slot] = first
        finally:
            finished.append(index)

    def poll() -> None:
        while len(finished) < run.threads:
            for ref in polled:
                check_whole(ref.lock())
            pause.wait(0.005)

    pointer = unwrap(watcher)
    with looping("load_and_walk", pointer, BACK, 5) as walks:
        run.on_threads(work, poll)
    attached.release(pointer)
    assert walks.total == 0
    for first in live:
        check_whole(first)
