"""Collectives on plain tensors, and the layers that people write with them."""

import numpy as np
import pytest
from ranks import all_placements, assert_same, each_mesh, each_size, on_ranks

import pyobjpreserve.distributed as dist
import pyobjpreserve.tensor as pt
from pyobjpreserve.distributed import ReduceOp, _mpi

OPS = {ReduceOp.SUM: np.sum, ReduceOp.MAX: np.max, ReduceOp.MIN: np.min, ReduceOp.PROD: np.prod}


def check_each_collective(size, dtype):
    rank, rows = dist.get_rank(), (np.arange(size * 6).reshape(size, 2, 3) % 5).astype(dtype)
    for op, reduce in (OPS | {ReduceOp.AVG: np.mean} if rows.dtype.kind == "f" else OPS).items():
        dist.all_reduce(total := pt.to_tensor(rows[rank]), op)
        assert_same(total, reduce(rows, 0).astype(dtype))
    dist.broadcast(shared := pt.to_tensor(rows[rank]), src=1)
    assert_same(shared, rows[1])
    dist.all_gather(gathered := [], pt.to_tensor(rows[rank]).T)
    assert_same(pt.stack(gathered), rows.transpose(0, 2, 1))
    dist.reduce_scatter(own := pt.zeros([2, 3], dtype), list(pt.to_tensor(rows)))
    assert_same(own, rows[rank] * size)
    dist.barrier()


@each_size
@pytest.mark.parametrize("dtype", ["float16", "float64", "int32"])
def test_each_collective_gives_numpys_values(size, dtype):
    on_ranks(size)(lambda: check_each_collective(size, dtype))


@each_size
@pytest.mark.thread_unsafe(reason="changes a limit")
def test_a_message_too_large_for_mpi_to_count_goes_in_pieces(size, monkeypatch):
    monkeypatch.setattr(_mpi, "_PIECE", 16)

    @on_ranks(size)
    def losses():
        check_each_collective(size, "float64")
        w = pt.to_tensor(np.ones(9), stop_gradient=False)
        return dist.Pipeline([lambda h: h * w] * size, pt.sum).forward_backward([np.arange(9.0)])

    assert losses == [36] * size


@each_mesh
def test_a_mesh_axis_gives_a_group_and_nothing_is_recorded(mesh):
    @on_ranks(mesh)
    def _():
        group = mesh.get_group(mesh.dim_names[-1])
        x = pt.to_tensor([float(dist.get_rank())], stop_gradient=False)
        dist.all_reduce(x, group=group)
        assert (x.item(), x.is_leaf, x.stop_gradient) == (sum(group.ranks), True, False)
        assert group.ranks[dist.get_rank(group)] == dist.get_rank()


@each_size
@pytest.mark.parametrize(
    "call",
    [
        lambda rank: dist.all_reduce(pt.ones([1 + rank])),
        lambda rank: dist.all_reduce(pt.ones([1]), ReduceOp(rank % 2)),
        lambda rank: dist.broadcast(pt.ones([1]), rank),
        lambda rank: dist.barrier() if rank else dist.all_gather([], pt.ones([1])),
        lambda rank: rank or dist.barrier(),
    ],
)
def test_ranks_that_disagree_find_out(size, call):
    with pytest.raises(RuntimeError, match="mismatched collectives"):
        on_ranks(size)(lambda: call(dist.get_rank()))


@each_mesh
def test_dtensor_from_local_undoes_local_value(mesh):
    data = np.arange(15.0).reshape(5, 3)

    @on_ranks(mesh)
    def _():
        for placements in all_placements(mesh, 2):
            x = dist.shard_tensor(data, mesh, placements, stop_gradient=False)
            again = dist.dtensor_from_local(x.local_value(), mesh, placements)
            assert again.placements == placements
            assert_same(again.numpy(), data)
            assert_same(pt.grad((again * again).sum(), x)[0].numpy(), 2 * data)


class Enter(pt.PyLayer):
    """Every rank uses the same input, so its gradient is the sum of theirs."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        dist.all_reduce(grad)
        return grad


class Leave(pt.PyLayer):
    @staticmethod
    def forward(ctx, term):
        ctx.mark_dirty(term)
        dist.all_reduce(term)
        return term

    @staticmethod
    def backward(ctx, grad):
        return grad


@each_size
def test_a_tensor_parallel_linear_matches_one_process(size):
    rng = np.random.default_rng(0)
    x, up, down = (rng.standard_normal(shape) for shape in [(3, 4), (4, 8), (8, 4)])

    def run(up, down, enter, leave):
        leaves = [pt.to_tensor(array, stop_gradient=False) for array in (x, up, down)]
        y = leave(pt.tanh(enter(leaves[0]) @ leaves[1]) @ leaves[2])
        return [each.numpy() for each in (y, *pt.grad((y * y).sum(), leaves))]

    y, x_grad, up_grad, down_grad = run(up, down, pt.Tensor.clone, pt.Tensor.clone)

    @on_ranks(size)
    def _():
        own = slice(dist.get_rank(), None, size)
        found = run(up[:, own], down[own], Enter.apply, Leave.apply)
        for pair in zip(found, [y, x_grad, up_grad[:, own], down_grad[own]], strict=True):
            assert_same(*pair)
