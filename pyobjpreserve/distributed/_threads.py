"""Ranks as threads of this process. Messages are references, left in the receiver's boxes."""

from __future__ import annotations

import functools
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

import numpy as np

from ._link import GRACE_SECONDS, MESSAGES, Array, Group, Link, Outcome, Parcel


class _World:
    """What the ranks of one launch share, all under one lock."""

    def __init__(self, size: int) -> None:
        self.lock = threading.Lock()
        self.wakers = [threading.Condition(self.lock) for _ in range(size)]
        self.launcher = threading.Condition(self.lock)
        # By receiver, sender and channel.
        self.boxes: defaultdict[tuple[int, int, int], deque[Any]] = defaultdict(deque)
        self.waiting: dict[int, tuple[int, int, str]] = {}
        self.outcomes: dict[int, Outcome] = {}
        self.failed = False

    def end(self, rank: int | None, outcome: Outcome) -> None:
        with self.lock:
            if rank is not None:
                self.outcomes[rank] = outcome
            self.failed |= outcome.error is not None
            for waker in (*self.wakers, self.launcher):
                waker.notify()

    def deadlock(self, start: int) -> list[str] | None:
        """The waits that lead from this rank back to it, if none of them can end."""
        rank = start
        steps: list[str] = []
        while rank in self.waiting and len(steps) < len(self.waiting):
            peer, channel, what = self.waiting[rank]
            if self.boxes[rank, peer, channel]:
                break
            steps.append(f"rank {rank} waits for rank {peer} in {what}")
            if (rank := peer) == start:
                return steps
        return None


class ThreadLink(Link):
    def __init__(self, world: _World, rank: int, timeout: float) -> None:
        super().__init__(rank, len(world.wakers), timeout)
        self._world = world

    def all_gather(self, group: Group, what: str, array: Array) -> list[Array]:
        # A copy, because this rank may go on and write to its shard before the others have read it.
        return self.exchange(group, what, array.copy())

    def all_reduce(self, group: Group, what: str, array: Array) -> Array:
        # Every rank adds in the same order, so that replicas agree to the last bit.
        return np.asarray(functools.reduce(np.add, self.all_gather(group, what, array)))

    def send(self, peer: int, note: Any, tensors: Parcel) -> None:
        self._check_usable()
        self._post(peer, MESSAGES, (note, tensors))

    def receive(self, peer: int) -> tuple[Any, Parcel]:
        self._check_usable()
        note, tensors = self._take(peer, MESSAGES, "a pipeline's receive")
        return note, tensors

    def _any_failed(self) -> bool:
        return self._world.failed

    def _post(self, peer: int, channel: int, item: Any) -> None:
        world = self._world
        with world.lock:
            world.boxes[peer, self.rank, channel].append(item)
            world.wakers[peer].notify()

    def _take(self, peer: int, channel: int, what: str) -> Any:
        world, deadline = self._world, time.monotonic() + self.timeout
        with world.lock:
            box = world.boxes[self.rank, peer, channel]
            world.waiting[self.rank] = peer, channel, what
            try:
                while not box:
                    if world.failed or peer in world.outcomes:
                        self._peer_ended(peer, what)
                    if steps := world.deadlock(self.rank):
                        self._give_up(RuntimeError, f"mismatched collectives: {', '.join(steps)}")
                    if (left := deadline - time.monotonic()) <= 0:
                        self._timed_out(f"rank {peer}", what)
                    world.wakers[self.rank].wait(min(left, threading.TIMEOUT_MAX))
            finally:
                del world.waiting[self.rank]
            return box.popleft()


def run_on_threads(run: Callable[[Link], Outcome], size: int, timeout: float) -> dict[int, Outcome]:
    """Gives each rank's outcome; after a failure, those of the ranks that ended in time."""
    world = _World(size)
    threads: list[threading.Thread] = []

    def main(rank: int) -> None:
        world.end(rank, run(ThreadLink(world, rank, timeout)))

    try:
        for rank in range(size):
            thread = threading.Thread(target=main, args=(rank,), name=f"rank {rank}", daemon=True)
            thread.start()
            threads.append(thread)
        with world.lock:
            world.launcher.wait_for(lambda: world.failed or len(world.outcomes) == size)
    except BaseException as error:  # an interrupt, or no more threads
        world.end(None, Outcome(error=error))
        raise
    finally:
        deadline = time.monotonic() + GRACE_SECONDS
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))
        with world.lock:  # an error's traceback leads here, and must not keep tensors or itself
            outcomes, world.outcomes = world.outcomes, {}
            world.boxes.clear()
    return outcomes
