"""What each release pickled still loads. Run this file with a release to record its sample."""

import inspect
import pickle
from pathlib import Path

import pytest

import pyobjpreserve as po
import pyobjpreserve.distributed as dist
import pyobjpreserve.tensor as pt

STORED = Path(__file__).with_name("stored")


def record():
    weight = pt.to_tensor([[1.0, 2.0], [3.0, 4.0]], "float32", stop_gradient=False)
    weight.note = "kept"
    (weight * weight).sum().backward()
    pt.seed(5)
    state = pt.get_rng_state()

    def shard():
        whole = pt.arange(4)
        return pickle.dumps(dist.shard_tensor(whole, dist.ProcessMesh([0, 1]), [dist.Shard(0)]))

    names = [name for name in pt.__all__ if inspect.isfunction(getattr(pt, name))]
    return {
        "weight": weight,
        "shape": weight.shape,
        "random": (state, pt.rand([3]).tolist()),
        "functions": {name: getattr(pt, name) for name in names},
        "shard": dist.launch(shard, 2)[1],
    }


@pytest.mark.thread_unsafe(reason="sets the random state")
@pytest.mark.parametrize("path", sorted(STORED.glob("*.pickle")), ids=lambda path: path.stem)
def test_a_sample_loads_whole(path):
    sample = pickle.loads(path.read_bytes())
    weight, (state, drawn) = sample["weight"], sample["random"]
    assert (weight.tolist(), weight.grad.tolist()) == ([[1, 2], [3, 4]], [[2, 4], [6, 8]])
    assert (weight.dtype, weight.stop_gradient, weight.note) == (pt.float32, False, "kept")
    assert sample["shape"] == (2, 2) and len(sample["functions"]) > 50
    assert all(function is getattr(pt, name) for name, function in sample["functions"].items())
    pt.set_rng_state(state)
    assert pt.rand([3]).tolist() == drawn
    shard = pickle.loads(sample["shard"])
    assert (shard.shape, shard.local_value().tolist()) == ((4,), [2, 3])


def sample_of_this_release():
    return STORED / f"{po.__version__.rpartition('.')[0]}.pickle"


def test_this_release_has_a_sample():
    assert sample_of_this_release().exists()


if __name__ == "__main__":
    sample_of_this_release().write_bytes(pickle.dumps(record(), protocol=4))
