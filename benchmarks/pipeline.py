"""Two balanced pipeline stages on pinned threads, against the same stages on one thread."""

import os
import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

import pyobjpreserve.distributed as dist
import pyobjpreserve.tensor as pt

from .measure import Effort, Round, Row, interleave

LAYERS, WIDTH, ROWS, MICRO_BATCHES = 4, 256, 128, 24  # the layers are each stage's
FEW, MANY = 8, 80


class _Model:
    def __init__(self) -> None:
        pt.seed(0)
        self.batches = [pt.randn([ROWS, WIDTH]) for _ in range(MANY)]
        self.weights = [
            pt.to_tensor(pt.randn([WIDTH, WIDTH]) / WIDTH**0.5, stop_gradient=False)
            for _ in range(2 * LAYERS)
        ]
        self.stages = [partial(self._layers, start) for start in (0, LAYERS)]

    def _layers(self, start: int, x: pt.Tensor) -> pt.Tensor:
        for weight in self.weights[start : start + LAYERS]:
            x = pt.tanh(x @ weight)
        return x

    def serial(self, count: int) -> float:
        total = 0.0
        for batch in self.batches[:count]:
            loss = _loss(self.stages[1](self.stages[0](batch))) / count
            loss.backward()
            total += float(loss)
        return total

    def pipelined(self, count: int) -> float:
        return dist.Pipeline(self.stages, _loss).forward_backward(self.batches[:count])

    def take_gradients(self) -> np.ndarray:
        grads = np.array([weight.grad for weight in self.weights])
        for weight in self.weights:
            weight.clear_grad()
        return grads


def _loss(output: pt.Tensor) -> pt.Tensor:
    return output.square().mean()


def _pinned(step: Callable[[], float], first_cpu: int = 0) -> tuple[float, float]:
    """Each rank's seconds include its wait for the other to start and to finish."""
    if hasattr(os, "sched_setaffinity"):
        cpus = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cpus[(first_cpu + dist.get_rank()) % len(cpus)]})
    start = time.perf_counter()
    loss = step()
    return time.perf_counter() - start, loss


def run(effort: Effort) -> Iterator[Row]:
    model = _Model()
    expected = model.serial(MICRO_BATCHES), model.take_gradients()

    def seconds(step: Callable[[int], float], ranks: int, first_cpu: int = 0) -> float:
        results = dist.launch(partial(_pinned, partial(step, MICRO_BATCHES), first_cpu), ranks)
        np.testing.assert_allclose([loss for _, loss in results], expected[0], rtol=1e-5)
        np.testing.assert_allclose(model.take_gradients(), expected[1], rtol=1e-5, atol=1e-9)
        return max(taken for taken, _ in results)

    twins = model, _Model()

    def apart() -> float:
        """The ceiling just now: each thread does half the work, and waits for nothing."""
        half = partial(_pinned, lambda: twins[dist.get_rank()].serial(MICRO_BATCHES // 2))
        taken = max(taken for taken, _ in dist.launch(half, 2))
        for twin in twins:
            twin.take_gradients()
        return MICRO_BATCHES / taken

    sides: dict[str, Round] = {
        "apart": apart,
        # On each CPU in turn, as in scaling.py.
        "serial": lambda: sum(MICRO_BATCHES / seconds(model.serial, 1, cpu) for cpu in (0, 1)) / 2,
        "pipelined": lambda: MICRO_BATCHES / seconds(model.pipelined, 2),
    }
    rates = interleave(sides, effort.rounds // 2 + 1)
    yield Row("Two separate models, as a control", "serial", rates["apart"], rates["serial"], "/s")
    work = "Two pipeline stages: micro-batches"
    yield Row(work, "serial", rates["pipelined"], rates["serial"], "/s", at_least=1.5)

    def peak(count: int) -> float:
        tracemalloc.start()
        dist.launch(partial(model.pipelined, count), 2)
        highest = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        model.take_gradients()
        return highest

    def worst_peak(count: int) -> float:
        """A peak needs both stages at their fullest at once: give each side as many chances."""
        return max(peak(count) for _ in range(MANY // count))

    sides = {str(count): partial(worst_peak, count) for count in (FEW, MANY)}
    peaks = interleave(sides, effort.rounds // 12 + 1)
    work = f"Peak memory, pipeline of {MANY} micro-batches"
    yield Row(work, f"{FEW} of them", peaks[str(MANY)], peaks[str(FEW)], "B", at_most=1.1)
