"""Two pinned threads against one."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from pyobjpreserve.testing import race

from . import models, workloads
from .measure import Effort, Row, interleave
from .objects import Node

# Called on the thread that will do the work, so that its data is that thread's own.
type Prepare = Callable[[], Callable[[], Any]]


def _create() -> None:
    for _ in range(100):
        Node()


def _count() -> None:
    """Shares nothing, so it shows what two threads can gain on this machine just now."""
    for _ in range(200):
        [0].append(1)


def throughput(prepare: Prepare, cpus: tuple[int, ...], seconds: float) -> float:
    def work() -> float:
        step = prepare()
        step()
        ready.append(None)
        while len(ready) < len(cpus):
            time.sleep(0)
        start, done = time.perf_counter(), 0
        while (now := time.perf_counter()) < start + seconds:
            step()
            done += 1
        return done / (now - start)

    ready: list[None] = []
    return float(sum(race(*(work if cpu in cpus else float for cpu in (0, 1)))))


def run(effort: Effort) -> Iterator[Row]:
    parameters = workloads.ours().weights

    def sharing() -> Callable[[], None]:
        side = workloads.ours()
        side.weights = parameters
        return side.train_step

    block = models.Step(models.ours(), models.CASES[models.BLOCK])

    def sharing_a_block() -> Callable[[], None]:
        step = models.Step(models.ours(), models.CASES[models.BLOCK])
        step.inputs[1:] = block.inputs[1:]
        return step.accumulate

    cases: dict[str, tuple[Prepare, float | None]] = {
        "plain Python, as a control": (lambda: _count, None),
        "100 objects created": (lambda: _create, 1.8),
        "layer round trips": (lambda: workloads.ours().round_trip, 1.8),
        "the tanh chain": (lambda: workloads.ours().chain, 1.8),
        "three layers, shared parameters": (sharing, 1.6),
        "the block, shared parameters": (sharing_a_block, 1.8),
    }
    for work, (prepare, target) in cases.items():
        yield two_threads(work, prepare, effort, target)


def two_threads(work: str, prepare: Prepare, effort: Effort, target: float | None) -> Row:
    # One thread runs on each CPU in turn: on a shared host, the two are often not equally fast.
    sides = {
        name: partial(throughput, prepare, cpus, 2 * effort.seconds)
        for name, cpus in [("first", (0,)), ("both", (0, 1)), ("second", (1,))]
    }
    rates = interleave(sides, effort.rounds)
    alone = [(a + b) / 2 for a, b in zip(rates["first"], rates["second"], strict=True)]
    return Row(f"Two threads: {work}", "one thread", rates["both"], alone, "/s", at_least=target)
