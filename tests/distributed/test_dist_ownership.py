"""A stage owns what it is sent, so that threads, MPI and one process all agree."""

import random

import numpy as np
import pytest
from ranks import assert_same, each_size, on_ranks

import pyobjpreserve.distributed as dist
import pyobjpreserve.tensor as pt

# Each takes the stage's input, its parameter and a buffer that outlives the call.
SENDS = [
    lambda h, w, buffer: (h * w, w[:3]),
    lambda h, w, buffer: (pt.tanh(h * w), None),
    lambda h, w, buffer: (y := h + w, y),
    lambda h, w, buffer: (y := h * w, y[::-1]),
    lambda h, w, buffer: (h * w, buffer[:]),
    lambda h, w, buffer: (h * w, pt.from_numpy(np.asarray(buffer))),
    lambda h, w, buffer: (h + 1, w.detach()),
    lambda h, w, buffer: (h * w, w),
]
RECEIVES = [
    lambda h, other: h if other is None else h * other,
    lambda h, other: h.multiply_(0.5) + (0 if other is None else other),
    lambda h, other: h if other is None else other.add_(h) * h,
]


def model(seed, size):
    chance, rng = random.Random(seed), np.random.default_rng(seed)
    weights = [pt.to_tensor(rng.uniform(-1, 1, 3), stop_gradient=False) for _ in range(size)]
    buffers = [pt.to_tensor(rng.uniform(-1, 1, 3)) for _ in range(size)]

    def stage(w, buffer):
        send, receive = chance.choice(SENDS), chance.choice(RECEIVES)
        return lambda h, other=None: send(receive(h, other), w, buffer)

    return list(map(stage, weights, buffers)), weights, buffers


def loss_of(output):
    return (output[0] ** 2).sum() + (0 if output[1] is None else output[1].sum())


@each_size
def test_random_pipelines_agree_with_one_process(size):
    batches = np.random.default_rng(0).uniform(-1, 1, (3, 3))

    @on_ranks(size)
    def _():
        rank = dist.get_rank()
        for seed in range(40):
            stages, weights, buffers = model(seed, size)
            loss = dist.Pipeline(stages, loss_of).forward_backward(list(batches))
            plain, expected, untouched = model(seed, size)
            total = 0
            for batch in batches:
                values = (pt.to_tensor(batch),)
                for stage in plain:
                    values = [None if v is None else v.clone() for v in stage(*values)]
                total = total + loss_of(values) / len(batches)
            (grad,) = pt.grad(total, expected[rank], allow_unused=True)
            assert loss == pytest.approx(total.item()), seed
            assert_same(weights[rank].numpy(), expected[rank].numpy(), seed)
            assert_same(buffers[rank], untouched[rank], seed)
            assert (grad is None) == (weights[rank].grad is None), seed
            if grad is not None:
                assert_same(weights[rank].grad, grad, seed)
