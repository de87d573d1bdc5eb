"""One rank's connection to the others: the interface that threads and MPI both implement.

Each pair of ranks has two ordered channels, one for collectives and one for pipeline messages. A
collective starts with every member telling every other what it is about to do. So members that
disagree all find out, before any data moves, and a member that has ended is noticed at once.
"""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from numpy.typing import NDArray

from .._locks import life

if TYPE_CHECKING:
    from ..tensor import Tensor

type Array = NDArray[Any]
type Group = tuple[int, ...]
type Parcel = Sequence[Tensor | None]

COLLECTIVES, MESSAGES = range(2)
# After a failure, how long launch() waits for ranks that are busy and have not noticed.
GRACE_SECONDS = 10.0


class AnotherRankFailed(BaseException):
    """Unwinds a rank. It is no ``Exception``, so that the rank's own handlers let it through."""


class Outcome(NamedTuple):
    """How a rank's function ended."""

    value: Any = None
    error: BaseException | None = None
    is_consequence: bool = False  # of another rank's error


class Link(abc.ABC):
    """Used by one thread. After an error the channels are out of step, and it refuses all use."""

    def __init__(self, rank: int, size: int, timeout: float) -> None:
        self.rank, self.size, self.timeout = rank, size, timeout
        self.fault: str | None = None
        self.interrupted = False
        self._life = life()

    @abc.abstractmethod
    def all_gather(self, group: Group, what: str, array: Array) -> list[Array]:
        """Every member's array, to be read only. Their shapes may differ."""

    @abc.abstractmethod
    def all_reduce(self, group: Group, what: str, array: Array) -> Array:
        """The sum of the members' arrays, in a new one."""

    @abc.abstractmethod
    def send(self, peer: int, note: Any, tensors: Parcel) -> None:
        """Hand over stopped tensors, without waiting. The caller must not change them later."""

    @abc.abstractmethod
    def receive(self, peer: int) -> tuple[Any, Parcel]:
        """The next note and tensors that the peer sent."""

    @abc.abstractmethod
    def _post(self, peer: int, channel: int, item: Any) -> None: ...

    @abc.abstractmethod
    def _take(self, peer: int, channel: int, what: str) -> Any: ...

    @abc.abstractmethod
    def _any_failed(self) -> bool: ...

    def other_receiver(self, tensor: Tensor) -> int | None:
        """Note that this rank adds to the tensor's ``.grad``, or give another that does."""
        return None  # processes share no tensor

    def exchange(self, group: Group, what: str, value: Any = None) -> list[Any]:
        """Check that the whole group is doing ``what``, and give each member's small value."""
        self._check_usable()
        mine = group, what, value
        for peer in group:
            if peer != self.rank:
                self._post(peer, COLLECTIVES, mine)
        values = []
        for peer in group:
            theirs = mine if peer == self.rank else self._take(peer, COLLECTIVES, what)
            if theirs[:2] != mine[:2]:
                self._give_up(
                    RuntimeError,
                    f"mismatched collectives: rank {self.rank} is in {what} among {list(group)}, "
                    f"but rank {peer} is in {theirs[1]} among {list(theirs[0])}",
                )
            values.append(theirs[2])
        return values

    def _check_usable(self) -> None:
        if life() != self._life:
            raise RuntimeError(
                f"rank {self.rank} cannot communicate from a forked child, which has no other ranks"
            )
        if self._any_failed():
            self._unwind()
        if self.fault is not None:
            raise RuntimeError(
                f"rank {self.rank} cannot communicate after this error: {self.fault}"
            )

    def _unwind(self) -> NoReturn:
        self.interrupted = True
        raise AnotherRankFailed

    def _give_up(self, kind: type[Exception], message: str) -> NoReturn:
        self.fault = message
        raise kind(message)

    def _peer_ended(self, peer: int, what: str) -> NoReturn:
        if self._any_failed():
            self._unwind()
        self._give_up(
            RuntimeError,
            f"mismatched collectives: rank {peer} returned while rank {self.rank} was waiting for "
            f"it in {what}; every rank must make the same calls",
        )

    def _timed_out(self, awaited: str, what: str) -> NoReturn:
        self._give_up(
            TimeoutError,
            f"rank {self.rank} waited {self.timeout:g} s for {awaited} in {what}: either the ranks "
            "make different calls, or launch() needs a longer timeout",
        )
