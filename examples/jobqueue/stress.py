"""Submit, take, abandon and collect jobs from several threads at once, and check for leaks."""

import argparse
import gc
import itertools
import time
import weakref

from jobqueue import Job, Queue

from pyobjpreserve.testing import assert_no_leaks, race

BATCH = 200
PRIMES_BELOW = [sum(all(n % d for d in range(2, n)) for n in range(2, top)) for top in range(BATCH)]


class Numbered(Job):
    def __init__(self, limit: int, serial: int, queue: Queue) -> None:
        super().__init__(limit)
        self.limit, self.serial, self.queue = limit, serial, queue
        self.itself = weakref.ref(self)


def one_pass() -> int:
    queue, serials, seen = Queue(workers=3), (itertools.count(0, 2), itertools.count(1, 2)), []

    def submit(stream: int) -> None:
        for limit in range(BATCH):
            queue.submit(Numbered(limit, next(serials[stream]), queue))

    def take() -> None:
        for _ in range(BATCH):
            job = queue.take(60)
            assert job.itself() is job and job.queue is queue
            assert job.primes == PRIMES_BELOW[job.limit]
            seen.append(job.serial)

    def abandon() -> None:
        other = Queue()
        for limit in range(20):
            other.submit(Numbered(limit, 0, other))
        gc.collect()

    race(lambda: submit(0), lambda: submit(1), take, take, abandon, rounds=5)
    assert sorted(seen) == list(range(10 * BATCH))
    return len(seen)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=2)
    deadline = time.monotonic() + parser.parse_args().seconds
    with assert_no_leaks():
        jobs = one_pass()
        while time.monotonic() < deadline:
            jobs += one_pass()
    print(f"{jobs} jobs came back once each, and nothing leaked")
