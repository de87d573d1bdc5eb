"""Placing and moving tensors. Runs on threads and under mpiexec."""

import copy

import numpy as np
import pytest
from ranks import all_placements, assert_same, each_mesh, each_size, four_ranks, on_ranks, spread

import pyobjpreserve.distributed as dist
import pyobjpreserve.tensor as pt
from pyobjpreserve.distributed import Partial, ProcessMesh, Replicate, Shard

pytestmark = pytest.mark.iterations(1)  # nothing here changes from one run to the next

DATA = np.arange(15.0).reshape(3, 5)


@four_ranks
def test_shards_are_ceiling_sized_and_may_be_empty():
    @on_ranks(4)
    def shards():
        line, grid = ProcessMesh([0, 1, 2, 3]), ProcessMesh([[0, 1], [2, 3]])
        tensors = [
            dist.shard_tensor(np.arange(10), line, [Shard(0)]),
            dist.shard_tensor(np.arange(5), line, [Shard(0)]),
            dist.shard_tensor([[1, 2], [3, 4]], grid, [Shard(1), Shard(0)]),
            dist.shard_tensor([7, 8], grid, [Partial(), Shard(0)]),
        ]
        assert [t.tolist() for t in tensors[1:]] == [[0, 1, 2, 3, 4], [[1, 2], [3, 4]], [7, 8]]
        return [t.local_value().tolist() for t in tensors]

    assert list(zip(*shards, strict=True)) == [
        ([0, 1, 2], [3, 4, 5], [6, 7, 8], [9]),
        ([0, 1], [2, 3], [4], []),
        ([[1]], [[3]], [[2]], [[4]]),
        ([7], [8], [0], [0]),
    ]


@each_mesh
def test_reshard_between_any_two_placements(mesh):
    @on_ranks(mesh)
    def _():
        for before in all_placements(mesh, 2):
            x = spread(DATA, mesh, before, stop_gradient=False)
            whole = [Replicate() if p == Partial() else p for p in before]
            expected = dist.shard_tensor(DATA, mesh, whole).local_value().tolist()
            for after in all_placements(mesh, 2):
                y = dist.reshard(x, mesh, after)
                assert y.placements == after and y.tolist() == DATA.tolist(), (before, after)
                (grad,) = pt.grad(y, x, y.detach())
                assert grad.placements == whole
                assert grad.local_value().tolist() == expected, (before, after)


@each_mesh
@pytest.mark.parametrize("dtype", ["?", "u1", "i8", "f2", "f4", "g", "c8", ">f8"])
def test_every_dtype_moves_and_sums(mesh, dtype):
    @on_ranks(mesh)
    def _():
        data = DATA.astype(dtype)
        x = dist.reshard(pt.from_numpy(data), mesh, [Shard(0)])
        native = data.astype(data.dtype.newbyteorder("="))
        assert_same(x.T.numpy(), native.T)
        assert_same(dist.reshard(x, mesh, [Partial()]).numpy(), native)
        for name in ("sum", "mean", "max", "min"):
            assert_same(getattr(x, name)(0).numpy(), getattr(native, name)(0), name)
        assert_same((x.T @ x).numpy(), native.T @ native)


@each_size
def test_reshard_to_another_mesh_and_back_in_backward(size):
    first, second = ProcessMesh(range(size // 2)), ProcessMesh(range(size - 1, 0, -1))

    @on_ranks(size)
    def _():
        x = dist.shard_tensor(DATA, first, [Shard(1)], stop_gradient=False)
        y = dist.reshard(x * 3, second, [Shard(0)])
        (y * y).sum().backward()
        if dist.get_rank() in second:
            assert_same(y.numpy(), 3 * DATA)
        if dist.get_rank() in first:
            assert_same(x.grad.numpy(), 18 * DATA)


@each_size
def test_a_rank_outside_the_mesh_has_shapes_but_no_values(size):
    mesh = ProcessMesh(range(1, size))

    @on_ranks(size)
    def _():
        x = dist.shard_tensor(DATA, mesh, [Shard(0)], stop_gradient=False)
        total = pt.log(x + 1).max()
        total.backward()
        assert (x.shape, total.shape, x.grad.shape) == ((3, 5), (), (3, 5))
        if dist.get_rank():
            assert total.item() == np.log(15)
            return
        for tensor in (x, total):
            local = tensor.local_value()
            assert local.size == 0 and local.shape == dist.DistInfo.from_tensor(tensor).local_shape
            with pytest.raises(RuntimeError, match="rank 0 is not in ProcessMesh"):
                tensor.numpy()


@each_mesh
def test_local_value_is_a_differentiable_view(mesh):
    @on_ranks(mesh)
    def _():
        x = dist.shard_tensor(DATA, mesh, [Shard(0)], stop_gradient=False)
        assert x.local_value().storage() is x.storage() and not x.local_value().is_dist()
        (first,) = pt.grad((x.local_value() ** 3).sum(), x, create_graph=True)
        assert_same(first.numpy(), 3 * DATA**2)
        assert_same(pt.grad(first.sum(), x)[0].numpy(), 6 * DATA)
        with pytest.raises(ValueError, match="view of a leaf"):
            x.local_value().add_(1)


@each_mesh
def test_copies_keep_the_layout(mesh):
    @on_ranks(mesh)
    def shards():
        x = dist.shard_tensor(DATA, mesh, [Shard(1)], stop_gradient=False)
        for like, values in [
            (copy.deepcopy(x), DATA),
            (pt.ones_like(x), DATA**0),
            (x.detach(), DATA),
        ]:
            assert like.placements == x.placements
            assert_same(like.numpy(), values)
        return x * 1

    for rank, x in enumerate(shards):
        columns = slice(3) if mesh.process_ids.index(rank) < len(shards) // 2 else slice(3, 5)
        assert_same(x.local_value().numpy(), DATA[:, columns])


class Scale(pt.PyLayer):
    @staticmethod
    def forward(ctx, x, factors):
        assert x.is_dist() and all(f.process_mesh == x.process_mesh for f in factors)
        ctx.save_for_backward(x, factors)
        return x * factors[0] * factors[1], x + 1

    @staticmethod
    def backward(ctx, g, unused):
        x, (a, b) = ctx.saved_tensor()
        assert unused.is_dist() and not unused.numpy().any()
        return g * a * b, [(g * x * b).sum(0), (g * x * a).sum()]


@each_mesh
def test_a_layer_replicates_plain_inputs_and_gives_them_plain_gradients(mesh):
    @on_ranks(mesh)
    def _():
        x = dist.shard_tensor(DATA, mesh, [Shard(0)], stop_gradient=False)
        a, b = (pt.to_tensor(v, stop_gradient=False) for v in (DATA[1], np.float64(2)))
        Scale.apply(x, factors=[a, b])[0].sum().backward()
        assert not any(t.is_dist() for t in (a, b, a.grad, b.grad)) and a.inplace_version == 0
        assert x.grad.placements == x.placements
        assert_same(x.grad.numpy(), DATA**0 * DATA[1] * 2)
        assert_same(a.grad.numpy(), DATA.sum(0) * 2)
        assert b.grad.item() == (DATA * DATA[1]).sum()


class Double(pt.PyLayer):
    @staticmethod
    def forward(ctx, x, released):
        assert released.is_dist() and not released.has_data and released.shape == (2,)
        return x * 2

    @staticmethod
    def backward(ctx, g):
        return g * 2, pt.ones([2])


@each_mesh
def test_a_layer_takes_a_released_plain_input(mesh):
    @on_ranks(mesh)
    def _():
        released = pt.to_tensor([1.0, 2.0], stop_gradient=False)
        released.release_data()
        Double.apply(dist.shard_tensor(DATA, mesh, [Shard(0)]), released).backward()
        assert released.grad.tolist() == [1, 1]


@each_size
def test_meshes_must_agree_and_exist(size):
    @on_ranks(size)
    def _():
        x, y = (dist.shard_tensor(DATA, ProcessMesh(ids), []) for ids in ([0, 1], [1, 0]))
        for call in (lambda: x + y, lambda: x.add_(y), lambda: Scale.apply(x, [y, y])):
            with pytest.raises(ValueError, match="different meshes"):
                call()
        with pytest.raises(ValueError, match=f"no rank {size} among"):
            dist.shard_tensor(DATA, ProcessMesh([0, size]), [])


@each_mesh
def test_training_in_place_matches_one_process(mesh, tmp_path):
    def train(place):
        rng = np.random.default_rng(0)
        x, labels = place(rng.normal(size=(5, 3)), 0), place(rng.integers(4, size=5), 0)
        w, v = place(rng.normal(size=(3, 3)), 1), place(rng.normal(size=(3, 4)), 0)
        w.stop_gradient = v.stop_gradient = False
        before = w.placements
        for _ in range(2):
            for _ in range(2):  # gradients add up
                with pt.offload_saved(tmp_path, 0):
                    hidden = pt.recompute(lambda: pt.tanh(x @ w))
                    loss = pt.cross_entropy(pt.exp(hidden) @ v, labels)
                hidden.release_data()
                loss.backward()
            with pt.no_grad():
                for p in (w, v):
                    p.subtract_(0.1 * p.grad)
                    p.clear_grad()
        assert w.placements == before and w.inplace_version == 2
        return w.numpy(), v.numpy()

    expected = train(lambda array, _: pt.to_tensor(array))

    @on_ranks(mesh)
    def _():
        found = train(
            lambda a, axis: dist.shard_tensor(
                a, mesh, [Replicate()] * (axis * (mesh.ndim - 1)) + [Shard(axis)]
            )
        )
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)


@each_mesh
def test_a_change_after_saving_is_caught_through_a_view(mesh):
    @on_ranks(mesh)
    def _():
        x = dist.shard_tensor(DATA, mesh, [Shard(0)], stop_gradient=False) * 1
        y = x * x
        with pt.no_grad():
            x.T[1:3].zero_()
        assert_same(x.numpy(), DATA * [1, 0, 0, 1, 1])
        with pytest.raises(RuntimeError, match="changed in place"):
            y.backward()


@each_mesh
def test_a_view_of_a_tensor_that_gains_a_history_is_refused_as_in_one_process(mesh):
    @on_ranks(mesh)
    def _():
        w = pt.to_tensor(DATA, stop_gradient=False)
        for x in (pt.to_tensor(DATA), dist.shard_tensor(DATA, mesh, [Shard(0)])):
            view = x.T
            x.add_(w)
            with pytest.raises(RuntimeError, match="history no longer describes"):
                view * w.T


@each_mesh
def test_ranks_draw_as_one_process_would(mesh):
    def draw(place):
        x = place(pt.randn([4, 8], "float64"))
        x.stop_gradient = False
        y = pt.recompute(pt.dropout, x)
        y.backward()
        return np.stack([y.numpy(), x.grad.numpy()])

    pt.seed(5)
    expected, following = draw(lambda x: x), pt.rand([3]).tolist()
    pt.seed(5)
    for found in on_ranks(mesh)(lambda: draw(lambda x: dist.shard_tensor(x, mesh, [Shard(1)]))):
        assert_same(found, expected)
    assert pt.rand([3]).tolist() == following


@each_size
def test_a_second_launch_repeats_no_draws(size):
    def draw():
        return pt.rand([4]).tolist() if dist.get_rank() == 1 else None

    assert dist.launch(draw, size)[1] != dist.launch(draw, size)[1]


@each_mesh
def test_recompute_holds_a_released_tensor_that_is_only_resharded(mesh):
    @on_ranks(mesh)
    def _():
        data = dist.shard_tensor(DATA, mesh, [Shard(0)])
        w = pt.to_tensor(DATA, stop_gradient=False)
        y = pt.recompute(lambda: dist.reshard(data, mesh, [Shard(1)]) * w)
        data.release_data()
        y.backward()
        assert_same(w.grad.numpy(), DATA)


@each_mesh
def test_replicas_share_a_dropout_mask_whatever_their_seeds(mesh):
    @on_ranks(mesh)
    def replicas():
        pt.seed(dist.get_rank())
        return pt.dropout(dist.shard_tensor(np.ones(64), mesh, [])).local_value().tolist()

    assert set(replicas[0]) == {0, 2} and replicas == [replicas[0]] * len(replicas)


@each_size
def test_a_reshape_is_a_view_on_all_ranks_or_on_none(size):
    """The last shard has one row, which NumPy can reshape without the copy that the others need."""
    rows = 2 * size - 1

    def bump(x, before):
        x = before(x)
        x.reshape(rows, 4).add_(1)
        return x.numpy()

    @on_ranks(size)
    def _():
        for shape, axis, before in [
            ((2, rows, 2), 1, lambda x: x.transpose([1, 0, 2])),
            ((2, rows, 2), 1, lambda x: x.transpose([1, 0, 2]).exp()),
            ((rows, 2, 2), 0, lambda x: x),
        ]:
            x = dist.shard_tensor(np.zeros(shape), ProcessMesh(range(size)), [Shard(axis)])
            assert_same(bump(x, before), bump(pt.zeros(shape, "float64"), before))
