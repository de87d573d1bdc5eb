"""Running one function on every rank."""

from __future__ import annotations

import contextvars
import functools
import numbers
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from .._notes import add_note
from ..tensor._extend import random_stream
from ._link import AnotherRankFailed, Link, Outcome
from ._mpi import MpiLink, run_on_mpi
from ._rank import is_mpi_rank, launches, running
from ._threads import run_on_threads

_MAX_THREADS = 1024


def launch[T](
    fn: Callable[[], T],
    ranks: int,
    *,
    timeout: float = 300.0,
    backend: Literal["threads", "mpi"] | None = None,
) -> list[T]:
    """Run ``fn()`` on each of ``ranks`` ranks, and return the results in rank order.

    Ranks are threads, or MPI's processes under ``mpiexec``, unless ``backend`` chooses. An
    exception on one ends the others at their next communication, and is raised here. No rank waits
    for another's part in a communication for more than ``timeout`` seconds.
    """
    if backend not in (None, "threads", "mpi"):
        raise ValueError(f"backend must be 'threads', 'mpi' or None, not {backend!r}")
    on_mpi = is_mpi_rank() if backend is None else backend == "mpi"
    if not callable(fn):
        raise TypeError(f"launch() needs a function, not {type(fn).__name__}")
    if isinstance(ranks, bool) or not hasattr(ranks, "__index__"):
        raise TypeError(f"ranks must be the number of ranks, not {ranks!r}")
    if ranks < 1 or (ranks > _MAX_THREADS and not on_mpi):
        raise ValueError(
            f"ranks must be at least 1, and at most {_MAX_THREADS} threads, not {ranks}"
        )
    if not isinstance(timeout, numbers.Real):
        raise TypeError(f"timeout must be a number of seconds, not {timeout!r}")
    if not timeout > 0:
        raise ValueError(f"timeout must be positive, not {timeout}")
    if running.link is not None:
        raise RuntimeError("launch() cannot be called by a rank of another launch()")

    run = functools.partial(_run_rank, fn, random_stream.position())
    try:
        launches.add(run)
        outcomes = (run_on_mpi if on_mpi else run_on_threads)(run, int(ranks), float(timeout))
    finally:
        launches.discard(run)
    try:
        if any(outcome.error is not None for outcome in outcomes.values()):
            raise _first_cause(outcomes, ranks)
        random_stream.move_to(_next_position([outcome.value[1] for outcome in outcomes.values()]))
        return [outcomes[rank].value[0] for rank in range(ranks)]
    finally:
        outcomes.clear()  # or the error's traceback would hold the error


def _run_rank(fn: Callable[[], Any], draws: Any, link: Link) -> Outcome:
    running.link = link
    try:
        if isinstance(link, MpiLink):
            draws = link.exchange(tuple(range(link.size)), "the start of launch()", draws)[0]
        # One stream for all, so that a random plain tensor is a replicated one. An empty context
        # gives threads and processes the same grad mode and hooks, whatever the caller's are.
        return Outcome(random_stream.drawing_from(draws, contextvars.Context().run, fn))
    except AnotherRankFailed:
        return Outcome(None, RuntimeError("launch() was interrupted"), True)
    except BaseException as error:
        return Outcome(None, error, link.interrupted)
    finally:
        running.link = None


def _next_position(ends: list[Any]) -> Any:
    """Where the caller's stream goes on: past every rank's draws, and whatever they seeded."""
    if ends[0] is not None and all(end == ends[0] for end in ends):
        return ends[0]
    bits = np.random.PCG64(0)
    bits.state = random_stream.position()
    return bits.jumped().state


def _first_cause(outcomes: dict[int, Outcome], size: int) -> BaseException:
    failures = {(o.is_consequence, r): o.error for r, o in outcomes.items() if o.error is not None}
    (_, rank), error = min(failures.items())
    add_note(error, f"raised on rank {rank} of {size}")
    if busy := sorted(set(range(size)) - outcomes.keys()):
        add_note(error, f"ranks {busy} are still running, and will end when they next communicate")
    return error
