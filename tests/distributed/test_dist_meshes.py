"""What needs no other rank: meshes, placements, and a rank's view outside launch()."""

import copy
import pickle

import numpy as np
import pytest

import pyobjpreserve.distributed as dist
import pyobjpreserve.tensor as pt
from pyobjpreserve.distributed import DistInfo, Partial, ProcessMesh, Replicate, Shard

GRID = ProcessMesh([[0, 1], [2, 3]], ["x", "y"])
DATA = np.arange(24.0).reshape(4, 6)


def test_a_mesh_is_a_value():
    ids = np.array([[0, 1], [2, 3]], np.int8)
    mesh = ProcessMesh(ids, ("x", "y"))
    ids[0, 0] = 9
    mesh.process_ids.clear()
    assert (mesh.shape, mesh.ndim, mesh.process_ids) == ((2, 2), 2, [0, 1, 2, 3])
    assert {mesh, pickle.loads(pickle.dumps(mesh)), eval(repr(mesh))} == {GRID}
    assert mesh not in (ProcessMesh([[0, 2], [1, 3]], ["x", "y"]), ProcessMesh(range(4)))
    assert ProcessMesh([[5]]).dim_names == ["d0", "d1"]
    assert 3 in mesh and 4 not in mesh


def test_placements_are_values():
    placements = [Shard(0), Shard(1), Replicate(), Partial()]
    assert len({*placements, Shard(np.int64(1)), Partial()}) == 4
    assert pickle.loads(pickle.dumps(placements)) == eval(repr(placements)) == placements


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: ProcessMesh([[0, 1], [1, 2]]), ValueError, "rank 1 is repeated"),
        (lambda: ProcessMesh([[0, 1], [2]]), ValueError, "rectangular"),
        (lambda: ProcessMesh([]), ValueError, "at least one"),
        (lambda: ProcessMesh([0, -1]), ValueError, "negative"),
        (lambda: ProcessMesh([0.0, 1.0]), TypeError, "integer"),
        (lambda: ProcessMesh(2), TypeError, "list"),
        (lambda: ProcessMesh([0, 1], ["a", "b"]), ValueError, "dim_names"),
        (lambda: ProcessMesh([[0, 1]], ["a", "a"]), ValueError, "distinct"),
        (lambda: ProcessMesh([[0, 1]], "ab"), TypeError, "list of strings"),
        (lambda: Shard("0"), TypeError, "integer axis"),
        (lambda: dist.shard_tensor(DATA, GRID, [Shard(2)]), ValueError, r"Shard\(2\).*axis"),
        (lambda: dist.shard_tensor(DATA, GRID, [Shard(-3)]), ValueError, "axis"),
        (lambda: dist.shard_tensor(DATA, GRID, [Shard(1), Shard(-1)]), ValueError, "one mesh axis"),
        (lambda: dist.shard_tensor(DATA, GRID, [Partial()] * 3), ValueError, "more placements"),
        (lambda: dist.shard_tensor(DATA, GRID, [Replicate]), TypeError, "a placement must be"),
        (lambda: dist.shard_tensor(DATA, GRID, Shard(0)), TypeError, "must be a list"),
        (lambda: dist.shard_tensor(DATA, [0, 1], []), TypeError, "ProcessMesh"),
        (lambda: dist.reshard(DATA, GRID, []), TypeError, "needs a Tensor"),
        (lambda: DistInfo.from_tensor(DATA), TypeError, "needs a Tensor"),
        (lambda: dist.launch(None, 2), TypeError, "function"),
        (lambda: dist.launch(int, [0, 1]), TypeError, "number of ranks"),
        (lambda: dist.launch(int, 0), ValueError, "at least 1"),
        (lambda: dist.launch(int, 10**9), ValueError, "at most"),
        (lambda: dist.launch(int, 2, timeout=float("nan")), ValueError, "positive"),
        (lambda: dist.Pipeline([]), ValueError, "at least one"),
        (lambda: dist.Pipeline([3]), TypeError, "callable"),
        (lambda: dist.Pipeline([abs, abs], ranks=[1, 1]), ValueError, "distinct"),
        (lambda: dist.Pipeline([abs, abs]).forward([1]), RuntimeError, "inside launch"),
    ],
)
def test_bad_arguments_are_named(call, kind, message):
    with pytest.raises(kind, match=message):
        call()


def test_outside_launch_a_tensor_is_rank_zeros_view():
    assert (dist.get_rank(), dist.get_world_size()) == (0, 1)
    x = dist.shard_tensor(DATA, GRID, [Shard(1), Shard(0)])
    info = DistInfo.from_tensor(x)
    assert (info.mesh, info.placements) == (x.process_mesh, x.placements)
    assert (x.shape, info.dims_mapping, info.local_shape) == ((4, 6), [1, 0], (2, 3))
    assert (x * 2).local_value().tolist() == (DATA[:2, :3] * 2).tolist()
    assert "Shard(1)" in repr(x)
    with pytest.raises(RuntimeError, match="only inside launch"):
        x.numpy()


def test_placements_are_padded_and_infos_compare_by_value():
    def info(placements, data=DATA):
        return DistInfo.from_tensor(dist.shard_tensor(data, GRID, placements))

    assert info([Shard(-1)]).placements == [Shard(1), Replicate()]
    assert info([Partial()]).dims_mapping == [-1, -1]
    assert len({info([Shard(-1)]), info([Shard(1), Replicate()])}) == 1
    assert len({info([]), info([Partial()]), info([Shard(0)]), info([], DATA[:2])}) == 4
    assert copy.deepcopy(info([Shard(0)])) == info([Shard(0)])
    assert DistInfo.from_tensor(pt.ones([2])) is None


def test_shard_tensor_copies_only_its_part_into_a_new_leaf():
    source = pt.to_tensor(DATA, stop_gradient=False)
    x = dist.shard_tensor(source, GRID, [Shard(0)], "float32")
    assert x.is_leaf and x.requires_grad and x.dtype == pt.float32 and not source.is_dist()
    assert x.storage().nbytes == 12 * 4
    assert dist.shard_tensor(source, GRID, []).storage() is not source.storage()
    assert dist.shard_tensor(source * 2, GRID, [], stop_gradient=True).stop_gradient
    dist.shard_tensor(source * 2, GRID, []).sum().backward()
    assert (source.grad.numpy() == 2).all()


def test_a_pipeline_of_one_stage_needs_no_launch():
    w = pt.to_tensor(3.0, stop_gradient=False)
    assert dist.Pipeline([lambda x: w * x]).forward_backward([1.0, 3.0]) == 6
    assert w.grad.item() == 2
