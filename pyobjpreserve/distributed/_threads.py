"""Ranks as threads of this process. Messages are references, left in the receiver's boxes."""

from __future__ import annotations

import _thread
import contextlib
import functools
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import numpy as np

from ..tensor._extend import this_thread
from ._link import GRACE_SECONDS, MESSAGES, Array, Group, Link, Outcome, Parcel

if TYPE_CHECKING:
    from ..tensor import Tensor

# Seconds. A signal that lands just before a wait, or on another thread, does not end that wait.
_LONGEST_WAIT = 0.5


class _World:
    """What the ranks of one launch share.

    The launcher never takes the lock, since a Ctrl-C could make it leave it held. Instead,
    each of its steps is one call on a dict or a queue. A token in a queue means "look again".
    """

    def __init__(self, size: int) -> None:
        self.lock = threading.Lock()
        self.wakers: list[SimpleQueue[None]] = [SimpleQueue() for _ in range(size)]
        self.supervisor: SimpleQueue[None] = SimpleQueue()
        # By receiver, sender and channel.
        self.boxes: defaultdict[tuple[int, int, int], deque[Any]] = defaultdict(deque)
        self.waiting: dict[int, tuple[int, int, str]] = {}
        self.outcomes: dict[int, Outcome] = {}
        self.failed = self.is_supervised = self.is_over = False
        # Plain tensors that got the gradient of a distributed op, by their ids and the rank.
        self.receivers: WeakValueDictionary[tuple[int, int], Tensor] = WeakValueDictionary()

    def end(self, rank: int, outcome: Outcome) -> None:
        with self.lock:
            self.outcomes[rank] = outcome
            if outcome.error is not None:
                self.failed = True
        self.wake_all()

    def wake_all(self) -> None:
        for waker in (*self.wakers, self.supervisor):
            waker.put(None)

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

    def other_receiver(self, tensor: Tensor) -> int | None:
        world, key = self._world, id(tensor)
        with world.lock:
            if (key, self.rank) not in world.receivers:
                for rank in range(self.size):
                    if (key, rank) in world.receivers:
                        return rank
                world.receivers[key, self.rank] = tensor
        return None

    def _any_failed(self) -> bool:
        return self._world.failed

    def _post(self, peer: int, channel: int, item: Any) -> None:
        world = self._world
        with world.lock:
            world.boxes[peer, self.rank, channel].append(item)
            if peer in world.waiting:
                world.wakers[peer].put(None)

    def _take(self, peer: int, channel: int, what: str) -> Any:
        world, deadline = self._world, time.monotonic() + self.timeout
        while True:
            with world.lock:
                world.waiting.pop(self.rank, None)
                if box := world.boxes[self.rank, peer, channel]:
                    return box.popleft()
                if world.failed or peer in world.outcomes:
                    self._peer_ended(peer, what)
                if (left := deadline - time.monotonic()) <= 0:
                    self._timed_out(f"rank {peer}", what)
                world.waiting[self.rank] = peer, channel, what
                if steps := world.deadlock(self.rank):
                    del world.waiting[self.rank]
                    self._give_up(RuntimeError, f"mismatched collectives: {', '.join(steps)}")
            with contextlib.suppress(Empty):
                world.wakers[self.rank].get(timeout=min(left, _LONGEST_WAIT))


def _supervise(world: _World, run: Callable[[Link], Outcome], timeout: float) -> None:
    """Start the ranks and wait for them, away from a Ctrl-C, which would break ``start()``."""

    def main(rank: int) -> None:
        this_thread.team = team
        world.end(rank, run(ThreadLink(world, rank, timeout)))

    team = object()  # not the world, which a graph would then keep
    world.is_supervised = True  # before reading `failed`; the launcher does the reverse
    threads: list[threading.Thread] = []
    try:
        while (rank := len(threads)) < len(world.wakers) and not world.failed:
            thread = threading.Thread(target=main, args=(rank,), name=f"rank {rank}", daemon=True)
            thread.start()
            threads.append(thread)
    except BaseException as error:  # no more threads
        world.end(len(threads), Outcome(error=error))
    while not world.failed and len(world.outcomes) < len(threads):
        world.supervisor.get()
    deadline = time.monotonic() + GRACE_SECONDS
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))


def run_on_threads(run: Callable[[Link], Outcome], size: int, timeout: float) -> dict[int, Outcome]:
    """Gives each rank's outcome; after a failure, those of the ranks that ended in time."""
    world, job = _World(size), [run]
    ended: SimpleQueue[None] = SimpleQueue()

    def supervise() -> None:
        try:
            _supervise(world, job.pop(), timeout)
        finally:
            world.is_over = True
            ended.put(None)

    def wait() -> None:
        while not world.is_over:
            with contextlib.suppress(Empty):
                ended.get(timeout=_LONGEST_WAIT)

    try:
        supervisor = _thread.start_joinable_thread(supervise, daemon=True)
        wait()
        supervisor.join()
        return world.outcomes.copy()
    except BaseException:  # an interrupt, or no more threads
        world.failed = True
        world.wake_all()
        if world.is_supervised:
            wait()
        raise
    finally:  # an error's traceback leads here, and must not keep tensors or itself
        world.outcomes.clear()
        world.boxes.clear()
