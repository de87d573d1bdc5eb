"""Foreign threads that keep every part of the runtime busy, for exits and forks to interrupt.

``python -m stress.native.churn SEED`` exits in the middle of it.
"""

import gc
import random
import sys
import time
from typing import Any

import pyobjpreserve as po

from . import BACK, CNode, attached, foreign, start, stop, take, unwrap

TARGETS = 300


class Churn:
    """Threads that hold locks, make and free objects, attach to upgrade, and defer releases."""

    def __init__(self, threads: int = 4) -> None:
        self.targets = [CNode() for _ in range(TARGETS)]
        self.holders = po.RefList()
        for target in self.targets:
            target.left = CNode()
            holder = attached.node_new()
            attached.store(holder, BACK, pointer := unwrap(target))
            attached.release(pointer)
            self.holders.append(take(holder))
        self.node = CNode()
        self.doomed = po.RefList(po.Object() for _ in range(TARGETS))
        self.owned = holders, node, doomed = [
            unwrap(each) for each in (self.holders, self.node, self.doomed)
        ]
        jobs: list[Any] = [("upgrade_next", holders, 1), ("shuffle", node), ("shuffle", node)]
        self.walkers = [start(*jobs[i % len(jobs)]) for i in range(max(threads - 1, 1))]
        self.consumer = start("consume", doomed)

    def feed(self) -> None:
        for _ in range(TARGETS - len(self.doomed)):
            self.doomed.append(po.Object())

    def use_everything(self) -> None:
        """In a child of fork(): take each lock that a vanished thread may have held."""
        self.node.left = self.node.right = CNode()
        self.doomed.clear()
        assert all(holder.back.left is not None for holder in self.holders)
        ring = CNode()
        ring.left = ring
        weak = po.WeakRef(ring)
        del ring
        gc.collect()
        assert weak.lock() is None, "the child does not collect cycles"
        freed: list[object] = []
        foreign.release(
            unwrap(type("Last", (po.Object,), {"__del__": lambda _: freed.append(1)})())
        )
        deadline = time.monotonic() + 20
        while not freed:
            assert time.monotonic() < deadline, "the child has no drain thread"
            time.sleep(0.001)

    def stop(self) -> None:
        faults = sum(stop(handle).total for handle in self.walkers)
        stop(self.consumer)
        for pointer in self.owned:
            attached.release(pointer)
        assert faults == 0


if __name__ == "__main__":
    chance = random.Random(sys.argv[1])
    churn = Churn()
    time.sleep(chance.random() / 200)
    churn.feed()
    print("exiting")
