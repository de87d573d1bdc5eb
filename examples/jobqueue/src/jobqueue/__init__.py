"""A queue whose C threads run jobs, and hand back the very objects that were submitted."""

import math
import time

import pyobjpreserve as po
from pyobjpreserve.ffi import borrow_cdata, from_cdata, to_cdata

from ._jobqueue import ffi, lib

__all__ = ["Job", "Queue"]

if why := lib.jobqueue_setup():
    raise ImportError(ffi.string(why).decode())


class Job(po.Object, native="jobqueue.Job"):
    """Counts the primes below ``limit``. A job stored in ``then`` is taken out and run next."""

    _limit: int
    _primes: int

    def __init__(self, limit: int) -> None:
        self._limit = limit

    @property
    def primes(self) -> int | None:
        """The count, or None until the job has run."""
        count = self._primes
        return None if count < 0 else count


class Queue(po.Object, native="jobqueue.Queue"):
    """Runs jobs on up to ``workers`` threads, which know nothing of Python."""

    def __init__(self, workers: int = 2) -> None:
        if workers < 1:
            raise ValueError(f"a Queue needs at least one worker, not {workers}")
        lib.queue_set_workers(borrow_cdata(self), workers)

    def submit(self, job: Job) -> None:
        """Queue a job. There is no need to keep a reference to it."""
        status = lib.queue_submit(to_cdata(self), to_cdata(job))
        if status == lib.POBJ_ERR_TYPE:
            raise TypeError(f"submit() needs a Job, not {type(job).__name__}")
        if status != lib.POBJ_OK:
            raise MemoryError("could not queue the job or start a worker")

    def take(self, timeout: float = math.inf) -> Job:
        """Wait for a finished job, and return it."""
        deadline = time.monotonic() + timeout
        while True:  # in short waits, between which Python can handle Ctrl-C
            left = max(0.0, deadline - time.monotonic())
            job: Job | None = from_cdata(
                lib.queue_take(borrow_cdata(self), min(left, 0.1)), steal=True
            )
            if job is not None:
                return job
            if not left:
                raise TimeoutError(f"no job finished within {timeout:g} s")
