"""Two ways to get a batch's gradients on threads, and Adam."""

import contextlib
import functools
from collections.abc import Sequence
from concurrent.futures import Executor
from typing import Any

import numpy as np
from numpy.typing import NDArray

import pyobjpreserve.distributed as dist
import pyobjpreserve.tensor as pt

from .model import Step, loss_of

type Block = contextlib.AbstractContextManager[Any]
_CHUNK = 1 << 16  # elements, so that Adam's temporaries stay in the cache


def chain(steps: Sequence[Step], saving: Block, x: pt.Tensor) -> pt.Tensor:
    with saving:
        return functools.reduce(lambda h, step: step(h), steps, x)


def data_parallel(
    steps: Sequence[Step], saving: Block, batch: NDArray[Any], pool: Executor, threads: int
) -> float:
    """Each thread takes some of the rows, and they all add to the same parameters' .grad."""

    def work(rows: NDArray[Any]) -> float:
        logits = chain(steps, saving, pt.to_tensor(rows[:, :-1]))
        loss = loss_of(logits, pt.to_tensor(rows[:, 1:])) * (len(rows) / len(batch))
        del logits
        loss.backward(all_or_nothing=False)
        return float(loss)

    return sum(pool.map(work, np.array_split(batch, min(threads, len(batch)))))


def pipelined(steps: Sequence[Step], saving: Block, batch: NDArray[Any], threads: int) -> float:
    """Each thread has some of the steps, and each row is a micro-batch."""
    # The last step, over the whole vocabulary, costs about as much as all the others together.
    shares = np.array_split(np.arange(len(steps) - 1), threads - 1) if threads > 1 else []
    parts = [[steps[i] for i in share] for share in shares]
    parts.append(steps[sum(map(len, parts)) :])
    pipeline = dist.Pipeline([functools.partial(chain, part, saving) for part in parts], loss_of)
    rows = np.split(batch, len(batch))
    inputs, targets = [row[:, :-1] for row in rows], [row[:, 1:] for row in rows]
    return dist.launch(lambda: pipeline.forward_backward(inputs, targets), threads)[0]


def adam(parameter: pt.Tensor, moments: NDArray[np.float32], step: int, rate: float) -> None:
    """Update one parameter and its two moments, and clear its gradient. Steps count from 1."""
    grad, (mean, square) = np.asarray(parameter.grad).reshape(-1), moments.reshape(2, -1)
    with pt.no_grad():
        flat = parameter.reshape([-1])
        for start in range(0, grad.size, _CHUNK):
            part = slice(start, start + _CHUNK)
            mean[part] += 0.1 * (grad[part] - mean[part])
            square[part] += 0.001 * (grad[part] * grad[part] - square[part])
            spread = np.sqrt(square[part] / (1 - 0.999**step)) + 1e-8
            flat[part].subtract_(pt.from_numpy(rate / (1 - 0.9**step) * mean[part] / spread))
    parameter.clear_grad()
