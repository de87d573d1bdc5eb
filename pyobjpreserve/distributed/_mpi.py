"""Ranks as MPI processes.

Announcements are small pickles on one tag, so each peer's arrive in order, and its last says how it
ended. Data moves in buffers. Requests are polled, so that every wait has a time limit, and so that
ranks which share a core leave it to each other.
"""

from __future__ import annotations

import os
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

import numpy as np

from ..tensor._extend import adopt
from . import _outcomes
from ._link import GRACE_SECONDS, MESSAGES, Array, Group, Link, Outcome, Parcel
from ._rank import mpi

_ANNOUNCEMENT, _DATA, _NEW_GROUP = range(3)  # tags
_END = -1  # in place of a channel
_PIECE = 1 << 30  # bytes: before version 4, MPI counts in 32 bits
_EAGER_SECONDS, _LONGEST_NAP = 2e-4, 1e-3
_yield_processor = getattr(os, "sched_yield", lambda: time.sleep(0))  # the same, on Windows


class _Process:
    """What lasts from one launch to the next."""

    def __init__(self) -> None:
        self.launching = threading.Lock()
        self.comm: Any = None
        self.groups: dict[Group, Any] = {}
        self.abandoned: list[Any] = []  # MPI may still use these requests' buffers
        self.out_of_step = False


_process = _Process()


def _wait(done: Callable[[], Any], timeout: float) -> bool:
    start = time.monotonic()
    while not done():
        waited = time.monotonic() - start
        if waited > timeout:
            return False
        if waited < _EAGER_SECONDS:
            _yield_processor()
        else:
            time.sleep(min(waited / 8, _LONGEST_NAP))
    return True


def _pieces(array: Array) -> list[Array]:
    """Flat parts that MPI can count. They are views, if the array is in C order."""
    flat, step = np.ascontiguousarray(array).reshape(-1), max(_PIECE // array.itemsize, 1)
    return [flat[start : start + step] for start in range(0, flat.size, step)]


def _bytes(*arrays: Array | None) -> list[Array]:
    return [part.view(np.uint8) for a in arrays if a is not None for part in _pieces(a)]


class MpiLink(Link):
    def __init__(self, comm: Any, timeout: float) -> None:
        super().__init__(comm.rank, comm.size, timeout)
        self._comm = comm
        self._peers = [peer for peer in range(self.size) if peer != self.rank]
        self._boxes: defaultdict[tuple[int, int], deque[Any]] = defaultdict(deque)
        self._arriving: dict[int, Any] = {}  # each peer's announcement that is on its way
        self._requests: list[Any] = []
        self._ends: dict[int, tuple[bool, bool]] = {}  # whether it failed, and had a fault
        self._outcomes: dict[int, tuple[Array, list[Any]]] = {}  # pickled, and their requests

    def all_gather(self, group: Group, what: str, array: Array) -> list[Array]:
        mine = np.asarray(array, array.dtype.newbyteorder("="))
        shapes = self.exchange(group, what, mine.shape)
        parts = {
            member: mine if member == self.rank else np.empty(shape, mine.dtype)
            for member, shape in zip(group, shapes, strict=True)
        }
        comm, arrays = self._group(group, what), list(parts.values())
        requests = [comm.Ibcast(b, root) for root, part in enumerate(arrays) for b in _bytes(part)]
        self._complete(requests, group, what)
        return arrays

    def all_reduce(self, group: Group, what: str, array: Array) -> Array:
        self.exchange(group, what)
        dtype = array.dtype.newbyteorder("=")
        # MPI sums neither bools nor halves.
        total = np.array(array, {"?": np.int32, "e": np.float32}.get(dtype.char, dtype), order="C")
        comm = self._group(group, what)
        self._complete([comm.Iallreduce(mpi().IN_PLACE, p) for p in _pieces(total)], group, what)
        return total.astype(dtype, copy=False)

    def send(self, peer: int, note: Any, tensors: Parcel) -> None:
        self._check_usable()
        self._post_with_data(
            peer, MESSAGES, note, [t if t is None else t._array() for t in tensors]
        )

    def receive(self, peer: int) -> tuple[Any, Parcel]:
        self._check_usable()
        what = "a pipeline's receive"
        note, arrays, requests = self._take(peer, MESSAGES, what)

        def arrived() -> bool:
            self._poll()
            return not any(requests)  # a request that is complete is false

        if not _wait(arrived, self.timeout):
            self._timed_out(f"rank {peer}", what)
        return note, [None if array is None else adopt(array) for array in arrays]

    def finish(self, outcome: Outcome) -> dict[int, Outcome]:
        """Tell the others how this rank ended, and learn how they did."""
        outcome, packed = _outcomes.pack(outcome)
        self._ends[self.rank] = outcome.error is not None, self.fault is not None
        for peer in self._peers:
            self._post_with_data(peer, _END, self._ends[self.rank], [np.frombuffer(packed, "u1")])

        def settled() -> bool:
            self._poll()
            return len(self._ends) == self.size and not self._requests

        _wait(lambda: self._any_failed() or settled(), float("inf"))
        if _wait(settled, GRACE_SECONDS):
            _process.out_of_step = False
        else:
            _process.abandoned.append(self)
            _abort_at_exit()
        if any(failed or fault for failed, fault in self._ends.values()):
            while _process.groups:  # a collective may have been left half done
                _process.groups.popitem()[1].Free()
        outcomes = {self.rank: outcome}
        for peer, (data, requests) in self._outcomes.items():
            if not any(requests):
                outcomes[peer] = _outcomes.unpack(data.data)
        return outcomes

    def _group(self, group: Group, what: str) -> Any:
        if group not in _process.groups:
            # Creating one cannot be polled, so make sure that no member gave up while it waited.
            self._poll()
            for peer in self._ends.keys() & group:
                self._peer_ended(peer, what)
            everyone = self._comm.Get_group()
            members = everyone.Incl(group)
            _process.groups[group] = self._comm.Create_group(members, _NEW_GROUP)
            members.Free()
            everyone.Free()
        return _process.groups[group]

    def _complete(self, requests: list[Any], group: Group, what: str) -> None:
        def quitter() -> int | None:
            self._poll()
            return next((p for p in group if p in self._ends and self._ends[p][1]), None)

        def over() -> bool:
            return mpi().Request.Testall(requests) or quitter() is not None

        try:
            if not _wait(over, self.timeout):
                self._timed_out(f"ranks {list(group)}", what)
            if any(requests) and (peer := quitter()) is not None:
                self._peer_ended(peer, what)
        finally:
            _process.abandoned += filter(None, requests)

    def _any_failed(self) -> bool:
        self._poll()
        return any(end[0] for end in self._ends.values())

    def _post(self, peer: int, channel: int, item: Any) -> None:
        self._requests.append(self._comm.isend((channel, item), peer, _ANNOUNCEMENT))

    def _post_with_data(self, peer: int, channel: int, note: Any, arrays: list[Any]) -> None:
        forms = [None if array is None else (array.shape, array.dtype.str) for array in arrays]
        self._post(peer, channel, (note, forms))
        self._requests += [self._comm.Isend(piece, peer, _DATA) for piece in _bytes(*arrays)]

    def _take(self, peer: int, channel: int, what: str) -> Any:
        box = self._boxes[peer, channel]

        def over() -> bool:
            failed = self._any_failed()
            # A collective that was announced must be entered if all its members announce it too.
            return bool(box) or peer in self._ends or (failed and channel == MESSAGES)

        if not _wait(over, self.timeout):
            if self._any_failed():
                self.fault = "another rank failed"
                self._unwind()
            self._timed_out(f"rank {peer}", what)
        if not box:
            self._peer_ended(peer, what)
        return box.popleft()

    def _poll(self) -> None:
        for peer in self._peers:
            while peer not in self._ends:  # what follows a peer's end belongs to the next launch
                if peer not in self._arriving:
                    if (message := self._comm.improbe(peer, _ANNOUNCEMENT)) is None:
                        break
                    self._arriving[peer] = message.irecv()
                arrived, announcement = self._arriving[peer].test()
                if not arrived:
                    break
                del self._arriving[peer]
                self._file(peer, *announcement)
        self._requests = [request for request in self._requests if not request.Test()]

    def _file(self, peer: int, channel: int, item: Any) -> None:
        if channel in (MESSAGES, _END):  # received even if never asked for, so that sends complete
            note, forms = item
            arrays: list[Any] = [None if form is None else np.empty(*form) for form in forms]
            requests = [self._comm.Irecv(piece, peer, _DATA) for piece in _bytes(*arrays)]
            self._requests += requests
            if channel == _END:
                self._ends[peer], self._outcomes[peer] = note, (arrays[0], requests)
                return
            item = note, arrays, requests
        self._boxes[peer, channel].append(item)


def _abort_at_exit() -> None:
    """Finalizing MPI would wait for the ranks that are stuck."""
    from mpi4py.run import set_abort_status

    set_abort_status(1)


def run_on_mpi(run: Callable[[Link], Outcome], size: int, timeout: float) -> dict[int, Outcome]:
    """Gives each rank's outcome; after a failure, those of the ranks that ended in time."""
    world = mpi().COMM_WORLD
    if size != world.size:
        raise ValueError(
            f"launch() was asked for {size} ranks, but MPI's world size is {world.size}"
        )
    if not _process.launching.acquire(blocking=False):
        raise RuntimeError("under mpiexec, a process can run only one launch() at a time")
    try:
        if _process.out_of_step:
            raise RuntimeError("an earlier launch() left some ranks behind: restart the MPI job")
        _process.out_of_step = True
        if _process.comm is None:  # our own, so that the program's MPI messages never meet ours
            _process.comm, request = world.Idup()
            if not _wait(request.Test, timeout):
                _abort_at_exit()
                raise TimeoutError(f"not every MPI process called launch() within {timeout:g} s")
        link = MpiLink(_process.comm, timeout)
        return link.finish(run(link))
    finally:
        _process.launching.release()
