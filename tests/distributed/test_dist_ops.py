"""Every op against its single-process value and gradient. Runs on threads and under mpiexec."""

import random

import numpy as np
import pytest
from ranks import MESHES, all_placements, assert_same, each_mesh, each_size, on_ranks, spread

import pyobjpreserve.distributed as dist
import pyobjpreserve.tensor as pt
from pyobjpreserve.distributed import Partial, ProcessMesh, Replicate, Shard

pytestmark = pytest.mark.iterations(1)  # nothing here changes from one run to the next

SAMPLES = 3  # of each case's placements, on each mesh


def assigned(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def with_shapes(*shapes, **cases):
    return {name: (function, shapes) for name, function in cases.items()}


CASES = {
    **with_shapes(
        (3, 5),
        unary=lambda x: pt.exp(-x) + pt.log(x) * pt.sqrt(x) - pt.sin(x) / pt.cos(x / 4),
        activations=lambda x: pt.tanh(x) + pt.sigmoid(x) + pt.relu(x - 1) + abs(1 - x).square(),
        scalars=lambda x: 2**x + x**2 + 1 / x + (3 - x) + x.clip(0.8, 1.3),
        linear=lambda x: (-x.T + x.T.clone()[::-1]).reshape(5, 1, 3).sum(2).mean(1),
        casts=lambda x: x.astype("float32") + (x * 4).astype("int8"),
        logic=lambda x: ~(x > 1) | (x <= 1.5) & (x != 1),
        sums=lambda x: x.sum(0) + x.sum(1, True) + x.sum(),
        means=lambda x: x.mean(0) + x.mean(1, True) * x.mean() + (x > 1).mean(),
        extremes=lambda x: x.max(0) + x.min(1, True) * x.max() + x.min([1, 0], True),
        ties=lambda x: x.clip(max=1).max(1),
        argmax=lambda x: x.argmax(0) + x.argmax(1, True) + x.argmax(),
        softmax=lambda x: x.softmax(0) + x.log_softmax(),
        loss=lambda x: pt.cross_entropy(x, [4, -100, 0]),
        reshape=lambda x: x.reshape(5, -1).flatten(),
        basic_index=lambda x: x[1] + x[:, None, -1] + x[..., ::-1][:2].sum(0),
        array_index=lambda x: x[[2, 2, 0]][:, [True, False, True, True, False]],
        mask_index=lambda x: x[x > 1],
        split=lambda x: x.split([2, 3], 1)[1],
        steps=lambda x: x.floor() + x.ceil() * x.round(1) + x.sign() * x.rsqrt() + x.log1p(),
        spreads=lambda x: x.var(0) + x.std(1, False, True) + x.logsumexp(0) * x.logsumexp(),
        truth=lambda x: (x > 1.7).any(0) & (x > 0.7).all(1, True) | (x > 3).any() | ~x.all(),
        running=lambda x: x.cumsum(0).tril() + x.cumsum(1).triu(1),
        ordered=lambda x: x.sort(0, True) * x.argsort() + x.topk(2)[0].sum(1, True),
        picked=lambda x: x.gather([2, 0]).slice([1], [1], [4]).contiguous() * x.gather(1, 1),
        measured=lambda x: x.norm(3, 0) * x.norm() + x.scale(2, 1) % 0.7 * x.isfinite() + x // 0.3,
        new_axes=lambda x: x.unsqueeze(1).expand([2, -1, 2, -1])[:1].squeeze(0),
        ids=lambda x: x[(x * 1.4).cast("int32")] + x[:, (x * 2).cast("int64")].sum(0)[..., None],
        along=lambda x: x.take_along_axis(x.argmax(1, True), 1) * x.take_along_axis([[2]], 0),
    ),
    **with_shapes(
        (3, 5),
        (3, 5),
        arithmetic=lambda x, y: (x + y) * (x - y) / y + x**y,
        choices=lambda x, y: pt.where(x > 1, pt.maximum(x, y), pt.minimum(x, y)),
        transposed=lambda x, y: pt.matmul(x, y, transpose_y=True),
        joins=lambda x, y: pt.concat([x, y, x], 1)[:, 3:8] * pt.stack([x, y], 1).sum(1),
        in_place=lambda x, y: x.clone().add_(y).multiply_(y).subtract_(1),
        einsum=lambda x, y: pt.einsum("ij,kj,kl->li", x, y, x) + pt.einsum("ij,ij->i", x, y),
        soft_loss=lambda x, y: pt.cross_entropy(x, y),
    ),
    **with_shapes(
        (3, 5),
        (5,),
        row=lambda x, y: x * y + y,
        vector=lambda x, y: x @ y + y @ x.T + y @ y,
        copy=lambda x, y: x.clone().copy_(y) * x + x.clone().zero_(),
        assign=lambda x, y: assigned(x, 1, y) * assigned(x, [0, 0], y) + assigned(x, (..., 2), 5),
    ),
    **with_shapes((3, 1), (1, 5), outer=lambda x, y: x * y + x @ y),
    **with_shapes((), (3,), scalar=lambda x, y: x.exp() * y + x.sum() + x.max()),
    **with_shapes((3, 1, 2, 3), (2, 3, 1), batched=lambda x, y: (x @ y).transpose([2, 0, 3, 1])),
    **with_shapes(
        (4, 3, 2),
        (2, 2),
        folded=lambda x, w: (x.reshape(12, 2) @ w).reshape(4, 3, 2) * (x @ w),
        regrouped=lambda x, w: x.reshape(2, 12).reshape(8, 3).reshape(4, 6)[:, :2] @ w,
    ),
    **with_shapes((1, 3), empty_shards=lambda x: (-x).max(0) + x.min(0) + x.mean(0) + x.argmax(1)),
    **with_shapes((0, 3), (3, 2), no_elements=lambda x, y: (x @ y).sum(0) + x.max(1).sum()),
}


def evaluate(function, inputs, order):
    """The result, then the gradients of a weighted sum of it, then those of their squares."""
    found = [result := function(*inputs)]
    for level in range(order):
        if result.requires_grad:
            weights = np.arange(1.0, result.size + 1).reshape(result.shape)
            grads = pt.grad(result, inputs, weights, None, level + 1 < order, allow_unused=True)
            found += grads
            assert all(
                g is None or g.is_dist() == x.is_dist() for g, x in zip(grads, inputs, strict=True)
            )
            result = sum((g * g).sum() for g in grads if g is not None)
    return [tensor for tensor in found if tensor is not None]


def check_case(name, mesh, samples, order):
    function, shapes = CASES[name]
    rng, picks = np.random.default_rng(0), random.Random(f"{name}{mesh.shape}")
    arrays = [np.asarray(rng.uniform(0.5, 2, shape)) for shape in shapes]
    expected = evaluate(function, [pt.to_tensor(a, stop_gradient=False) for a in arrays], order)
    options = [all_placements(mesh, len(shape)) for shape in shapes]
    shuffled = [picks.sample(option, len(option)) for option in options]
    for sample in range(samples):
        chosen = [option[sample % len(option)] for option in shuffled]
        inputs = [spread(a, mesh, p, False) for a, p in zip(arrays, chosen, strict=True)]
        if len(inputs) > 1 and sample % 3 == 2:
            inputs[1], chosen[1] = pt.to_tensor(arrays[1], stop_gradient=False), "plain"
        for found, wanted in zip(evaluate(function, inputs, order), expected, strict=True):
            assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype), (name, chosen)
            if found.is_dist():
                assert found.local_value().shape == dist.DistInfo.from_tensor(found).local_shape
            if dist.get_rank() in mesh:
                assert_same(found.numpy(), wanted.numpy(), f"{name} on {chosen}")


@each_mesh
@pytest.mark.parametrize("name", CASES)
def test_value_and_gradient(name, mesh):
    on_ranks(mesh)(lambda: check_case(name, mesh, SAMPLES, 1))


@each_mesh
@pytest.mark.parametrize("name", ["transposed", "softmax", "vector", "means"])
def test_second_derivative(name, mesh):
    on_ranks(mesh)(lambda: check_case(name, mesh, 1, 2))


def test_ranks_outside_the_mesh_follow_every_op():
    @on_ranks(MESHES[0])
    def _():
        for name in sorted(CASES.keys() - {"mask_index"}):  # that one needs the values
            check_case(name, ProcessMesh([1]), 1, 1)


@each_size
@pytest.mark.parametrize("batch", range(1, 9))
def test_a_merged_batch_stays_sharded_only_where_its_chunks_line_up(size, batch):
    data = np.arange(batch * 6.0).reshape(batch, 3, 2)

    @on_ranks(size)
    def _():
        merged = dist.shard_tensor(data, ProcessMesh(range(size)), [Shard(0)]).flatten(0, 1)
        lines_up = -(-batch // size) * 3 == -(-batch * 3 // size)
        assert merged.placements == [Shard(0) if lines_up and batch > 1 else Replicate()]
        assert_same(merged.reshape(data.shape).numpy(), data)


@each_size
def test_nan_and_infinity_cross_shards(size):
    data = np.array([[1, -np.inf], [np.nan, -np.inf], [3, -np.inf]])

    @on_ranks(size)
    def _():
        mesh = ProcessMesh(range(size))
        x = dist.shard_tensor(data, mesh, [Shard(0)])
        assert_same(x.max(0).numpy(), data.max(0))
        assert_same(x.min(0).numpy(), data.min(0))
        assert (dist.shard_tensor([2.0], mesh, [Partial()]) * np.inf).item() == np.inf


@each_size
def test_a_pending_sum_of_narrow_integers_is_finished_before_it_widens(size):
    @on_ranks(size)
    def _():
        x = dist.shard_tensor(np.full((4, 4), 9, np.int8), ProcessMesh(range(size)), [Shard(0)])
        assert (x.T @ x).sum().item() == 16 * (4 * 81 - 256)
        assert ((x > 0).T @ (x > 0)).sum().item() == 16


@each_size
def test_bad_shapes_raise_on_every_rank(size):
    @on_ranks(size)
    def _():
        mesh = ProcessMesh(range(size))
        x, y = (dist.shard_tensor(np.ones((n, 2)), mesh, [Shard(0)]) for n in (3, 4))
        calls = [x.add, x.matmul, x.copy_, lambda y: pt.concat([x, y], 1), lambda y: y.reshape(3)]
        for call in [*calls, lambda y: y[:0].max(0)]:
            with pytest.raises(ValueError):
                call(y)
        with pytest.raises(IndexError):
            x[3]


@each_size
def test_ops_on_shards_need_no_other_rank(size):
    @on_ranks(size)
    def _():
        if dist.get_rank() != 1:
            return
        mesh = ProcessMesh(range(size))
        rows = dist.shard_tensor(np.ones((8, 4)), mesh, [Shard(0)], stop_gradient=False)
        columns = dist.shard_tensor(np.ones((4, 8)), mesh, [Shard(1)])
        hidden = pt.tanh(rows @ np.ones((4, 4)) + columns.T).softmax()
        for result, placement in [
            (hidden, Shard(0)),
            (hidden.max(1), Shard(0)),
            (pt.stack([hidden, rows]).reshape(2, 8, 2, 2)[0], Shard(0)),
            (hidden.reshape(8, 2, 2).flatten(0, 1).reshape(8, 4), Shard(0)),
            (pt.ones([3, 4])[rows.argmax(1)], Shard(0)),
            (columns[np.array([[1, 2]])], Shard(2)),
            (np.ones((2, 4)) @ columns, Shard(1)),
            (columns @ rows - hidden.T @ rows, Partial()),
            (hidden.mean(0).sum(), Partial()),
            (dist.shard_tensor([1.0], mesh, []).exp(), Replicate()),
        ]:
            assert result.placements == [placement]
        hidden.mean().backward()
        with pt.no_grad():
            assert rows.subtract_(rows.grad).zero_().placements == [Shard(0)]
