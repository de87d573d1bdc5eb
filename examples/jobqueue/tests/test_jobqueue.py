import gc
import subprocess
import sys
import time
import weakref

import pytest
from jobqueue import Job, Queue

import pyobjpreserve as po
from pyobjpreserve.testing import race

PRIMES_BELOW = {0: 0, 3: 1, 10: 4, 100: 25, 1000: 168, 10000: 1229}


class Report(Job):
    __slots__ = ("limit",)

    def __init__(self, limit):
        super().__init__(limit)
        self.limit = limit


@pytest.fixture
def shared():
    """One queue for all the threads that run a test."""
    return Queue(workers=3)


def test_the_same_object_comes_back():
    queue, job = Queue(), Report(1000)
    job.note = "kept"
    ref = weakref.ref(job)
    assert job.primes is None
    queue.submit(job)
    del job
    back = queue.take(30)
    assert back is ref()
    assert (type(back), back.limit, back.note, back.primes) == (Report, 1000, "kept", 168)


def test_threads_share_a_queue(shared):
    def submit():
        for limit in PRIMES_BELOW:
            shared.submit(Report(limit))

    def take():
        for _ in PRIMES_BELOW:
            job = shared.take(30)
            assert job.primes == PRIMES_BELOW[job.limit]

    race(submit, take, rounds=10)


def test_a_worker_follows_the_then_field():
    queue, first = Queue(), Report(10)
    first.then = Report(100)
    first.then.then = po.Object()  # not a job: dropped
    queue.submit(first)
    assert [queue.take(30).primes for _ in range(2)] == [4, 25]
    assert first.then is None


@pytest.mark.thread_unsafe(reason="drives the collector")
def test_a_queue_in_a_cycle_with_its_jobs_is_freed():
    queue, job = Queue(), Report(10000)
    job.queue = queue
    queue.submit(job)
    refs = [weakref.ref(queue), weakref.ref(job)]
    del queue, job
    deadline = time.monotonic() + 30
    while any(ref() for ref in refs) and time.monotonic() < deadline:
        time.sleep(0.01)  # until the worker has finished, and let go of the queue
        gc.collect()
    assert [ref() for ref in refs] == [None, None]


def test_misuse():
    with pytest.raises(TypeError, match="needs a Job, not Queue"):
        Queue().submit(Queue())
    with pytest.raises(TypeError, match="Object, not int"):
        Queue().submit(3)
    with pytest.raises(OverflowError):
        Job(2**32)
    with pytest.raises(ValueError, match="negative"):
        Job(-1)
    with pytest.raises(ValueError, match="at least one"):
        Queue(0)
    with pytest.raises(TimeoutError):
        Queue().take(0.001)


@pytest.mark.thread_unsafe(reason="starts a subprocess")
def test_exit_with_busy_workers():
    code = "import jobqueue as j; q = j.Queue(); [q.submit(j.Job(20000)) for _ in range(2000)]"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=60)
    assert (result.returncode, result.stderr) == (0, b"")
