import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from loader import Loader

import pyobjpreserve as po
import pyobjpreserve.tensor as pt
from pyobjpreserve.testing import race

ROWS = np.arange(300, dtype="f4").reshape(100, 3)
train = runpy.run_path(str(Path(__file__).parent.parent / "train.py"))["train"]


def tensors(rows=ROWS):
    return pt.to_tensor(rows), pt.to_tensor(np.arange(len(rows)))


@pytest.fixture
def shared():
    """The same two tensors for all the threads that run a test."""
    return tensors()


def checked_labels(loader, rows=ROWS):
    seen = []
    for features, labels in loader:
        assert type(features) is type(labels) is pt.Tensor
        assert (features.dtype, labels.dtype) == (pt.float32, pt.int64)
        np.testing.assert_array_equal(features.numpy(), rows[labels.numpy()])
        seen += labels.tolist()
    return seen


def test_each_row_comes_once_in_an_order_set_by_the_seed(shared):
    order = checked_labels(Loader(*shared, 7, seed=1, threads=1))
    assert sorted(order) == list(range(100)) != order
    assert checked_labels(Loader(*shared, 9, seed=1, threads=4)) == order
    assert checked_labels(Loader(*shared, 7, seed=2)) != order


def test_the_last_batch_is_short(shared):
    assert [x.shape for x, _ in Loader(*shared, 40)] == [(40, 3), (40, 3), (20, 3)]
    assert list(Loader(*tensors(ROWS[:0]), 4)) == []


def test_strides_are_followed():
    rows = ROWS[::-2, ::2]
    loader = Loader(pt.from_numpy(rows), pt.to_tensor(np.arange(50)), 8)
    assert len(checked_labels(loader, rows)) == 50


def test_threads_share_a_loader(shared):
    loader = Loader(*shared, 2)
    parts = race(*[lambda: checked_labels(loader)] * 3)
    assert sorted(label for part in parts for label in part) == list(range(100))


def test_the_data_may_be_released_meanwhile():
    features, labels = tensors()
    loader = Loader(features, labels, 1)
    features.release_data()
    del labels
    filler = [pt.full(ROWS.shape, -1.0) for _ in range(4)]  # takes any memory that was freed
    assert len(checked_labels(loader)) == 100
    del filler
    with pytest.raises(RuntimeError, match="released"):
        Loader(features, tensors()[1], 1)


def test_a_batch_outlives_an_abandoned_loader(shared):
    features, labels = next(Loader(*shared, 5))
    array = np.asarray(features)
    del features
    np.testing.assert_array_equal(array, ROWS[labels.numpy()])


def test_training():
    assert train(epochs=2) > 0.95


def test_misuse(shared):
    features, labels = shared
    with pytest.raises(TypeError, match="Object, not numpy.ndarray"):
        Loader(ROWS, labels, 1)
    for wrong in (po.Object(), labels, features.astype("float64")):
        with pytest.raises(TypeError, match="float32 matrix"):
            Loader(wrong, labels, 1)
    with pytest.raises(ValueError, match="one label for each row"):
        Loader(features, labels[:5], 1)
    with pytest.raises(ValueError, match="batch_size >= 1"):
        Loader(features, labels, 0)
    with pytest.raises(RuntimeError, match="already"):
        Loader(features, labels, 1).__init__(features, labels, 1)


@pytest.mark.thread_unsafe(reason="starts a subprocess")
def test_exit_with_busy_workers():
    code = (
        "import sys, loader, pyobjpreserve.tensor as pt\n"
        "kept = loader.Loader(pt.ones([9999, 99]), pt.zeros([9999], 'int64'), 999)\n"
        "assert 't' not in getattr(sys, 'abiflags', '') or not sys._is_gil_enabled()\n"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=60)
    assert (result.returncode, result.stderr) == (0, b"")
