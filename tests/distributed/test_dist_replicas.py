"""Gradients that cross between plain and distributed tensors are right, or loud."""

import warnings

import numpy as np
import pytest
from ranks import ON_MPI, each_size, on_ranks

import pyobjpreserve.distributed as dist
import pyobjpreserve.tensor as pt
from pyobjpreserve.distributed import ProcessMesh, Replicate, Shard


def leaf():
    return pt.to_tensor([1.0], stop_gradient=False)


def replica(mesh):
    return dist.shard_tensor([1.0], mesh, [Replicate()], stop_gradient=False)


def strictly(size, function):
    def run():
        with warnings.catch_warnings(action="error"):  # where each thread has its own filters
            return function()

    with warnings.catch_warnings(action="error"):
        return on_ranks(size)(run)


def summed(grad):
    dist.all_reduce(grad)


@each_size
@pytest.mark.parametrize("slope", [0, 1])
@pytest.mark.parametrize("with_a_sum", [False, True])
def test_a_replica_that_feeds_shards_needs_the_sum(size, slope, with_a_sum):
    mesh, data = ProcessMesh(range(size)), 1.0 + slope * np.arange(size)

    def run():
        w, x = replica(mesh), dist.shard_tensor(data, mesh, [Shard(0)])
        local = w.local_value()
        if with_a_sum:
            local.register_hook(summed)
        dist.dtensor_from_local(x.local_value() * local, mesh, [Shard(0)]).sum().backward()
        return w.grad.item()

    if with_a_sum:
        assert on_ranks(size)(run) == [data.sum()] * size
    else:
        with pytest.raises(RuntimeError, match="each have their own gradient.*need the sum"):
            on_ranks(size)(run)


@each_size
def test_replicas_must_agree_on_a_local_gradient(size):
    def run(factor):
        w = replica(ProcessMesh(range(size)))
        return pt.grad(w.local_value() * factor, w)[0].item()

    assert on_ranks(size)(lambda: run(3)) == [3] * size
    with pytest.raises(RuntimeError, match="each have their own gradient"):
        on_ranks(size)(lambda: run(dist.get_rank()))


@each_size
@pytest.mark.parametrize(
    "use",
    [
        lambda w, mesh: w,
        lambda w, mesh: w * 1,
        lambda w, mesh: dist.reshard(w, mesh, [Replicate()]),
        lambda w, mesh: dist.dtensor_from_local(w, mesh, [Replicate()]),
    ],
)
def test_a_plain_leaf_gets_a_distributed_ops_gradient_once(size, use):
    mesh, leaves = ProcessMesh(range(size)), [leaf() for _ in range(size + 1)]

    def run(w):
        for _ in range(2):
            (dist.shard_tensor(np.ones((4, 1)), mesh, [Shard(0)]) * use(w, mesh)).sum().backward()
        return w.grad.item()

    assert on_ranks(size)(lambda: run(leaves[dist.get_rank()])) == [8] * size
    if ON_MPI:
        assert on_ranks(size)(lambda: run(leaves[-1])) == [8] * size
    else:
        with pytest.raises(RuntimeError, match="share the plain tensor.*inside the function"):
            on_ranks(size)(lambda: run(leaves[-1]))


@each_size
@pytest.mark.parametrize(
    "program",
    [
        lambda h: dist.all_gather([], h),
        lambda h: dist.reduce_scatter(pt.zeros([1]), [h] * dist.get_world_size()),
        lambda h: (dist.all_reduce(h, dist.ReduceOp.MAX), h.backward()),
        lambda h: (dist.broadcast(h, 0), h.backward()),
    ],
)
@pytest.mark.thread_unsafe(reason="catches warnings")
def test_a_collective_that_loses_a_gradient_warns(size, program):
    with pytest.raises(pt.GradientWarning, match="PyLayer"):
        strictly(size, lambda: program(leaf() * 2))


@each_size
@pytest.mark.thread_unsafe(reason="catches warnings")
def test_averaging_a_loss_for_the_log_does_not(size):
    def run():
        dist.broadcast(w := leaf(), 0)
        (loss := w * 2).backward()
        dist.all_gather([], loss.detach())
        dist.all_reduce(loss, dist.ReduceOp.AVG)
        return loss.item()

    assert strictly(size, run) == [2] * size
