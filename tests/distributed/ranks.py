"""The worlds that a test runs in: both sizes on threads, or under mpiexec the one it was given."""

import itertools
import math

import numpy as np
import pytest

import pyobjpreserve.distributed as dist
import pyobjpreserve.tensor as pt
from pyobjpreserve.distributed import Partial, Replicate, Shard

ON_MPI = dist.get_world_size() > 1
SIZES = [dist.get_world_size()] if ON_MPI else [2, 4]
# The ids are out of order, so that a rank's number never passes for its position.
MESHES = [dist.ProcessMesh({2: [1, 0], 4: [[2, 0], [1, 3]]}[size]) for size in SIZES]

each_size = pytest.mark.parametrize("size", SIZES)
each_mesh = pytest.mark.parametrize("mesh", MESHES, ids=map(str, SIZES))
four_ranks = pytest.mark.skipif(4 not in SIZES, reason="needs four ranks")


def on_ranks(where, timeout=60):
    """A decorator that runs the function at once, on a mesh's ranks or on so many."""
    size = where if isinstance(where, int) else math.prod(where.shape)
    return lambda function: dist.launch(function, size, timeout=timeout)


def all_placements(mesh, ndim):
    kinds = [Replicate(), Partial(), *map(Shard, range(ndim))]
    return [
        list(combination)
        for combination in itertools.product(kinds, repeat=mesh.ndim)
        if not any(isinstance(p, Shard) and combination.count(p) > 1 for p in combination)
    ]


def spread(array, mesh, placements, stop_gradient=True):
    """Like shard_tensor, but every position of a pending sum holds a term that is not zero."""
    tensor = dist.shard_tensor(array, mesh, placements, stop_gradient=stop_gradient)
    if array.dtype.kind in "fi" and dist.get_rank() in mesh:
        position = np.unravel_index(mesh.process_ids.index(dist.get_rank()), mesh.shape)
        for axis, placement in enumerate(placements):
            if placement == Partial():
                shift = 1 if position[axis] else 1 - mesh.shape[axis]
                tensor.detach().local_value().add_(shift)
    return tensor


def assert_same(found, expected, note=""):
    with pt.no_grad():
        found, expected = np.asarray(found), np.asarray(expected)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype), note
    tolerance = np.finfo(found.dtype).eps ** 0.66 if found.dtype.kind in "fc" else 0
    assert np.allclose(found, expected, tolerance, tolerance, True), f"{note}\n{found}\n{expected}"
