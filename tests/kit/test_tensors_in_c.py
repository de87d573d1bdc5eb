"""C code that reads and creates tensors on threads of its own, and the drawing of their graphs."""

import re
import sys
import weakref

import numpy as np
import pytest

import pyobjpreserve as po
import pyobjpreserve.tensor as pt
from pyobjpreserve import debug
from pyobjpreserve.testing import race

ERR_TYPE, ERR_RELEASED, SWAPPED = -2, -4, 128
DTYPES = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "g", "c8", "c16"]
FLOAT32 = DTYPES.index("f4")
MATRIX = np.arange(24, dtype="f4").reshape(4, 6)


@pytest.mark.parametrize(("code", "dtype"), [*enumerate(DTYPES), (FLOAT32 + SWAPPED, "swapped")])
def test_c_reads_dtype_shape_and_strided_data(cpp, code, dtype):
    dtype = np.dtype("f4").newbyteorder() if dtype == "swapped" else np.dtype(dtype)
    array = np.zeros(MATRIX.shape, dtype)
    array[:] = MATRIX
    array = array[::-1, 1::2].T
    *facts, data = cpp.describe_view(cpp.read_tensor(pt.from_numpy(array)), dtype.itemsize)
    assert facts == [code, 0, 3, 4]
    np.testing.assert_array_equal(np.frombuffer(data, dtype).reshape(3, 4), array)


def test_c_is_told_of_read_only_data(cpp):
    tensor = pt.from_numpy(np.broadcast_to(np.float32(7), (1, 2)))
    expected = (FLOAT32, 1, 1, 2, np.float32([7, 7]).tobytes())
    assert cpp.describe_view(cpp.read_tensor(tensor), 4) == expected


def test_a_view_outlasts_release_data(cpp):
    tensor = pt.to_tensor(MATRIX) * 2
    view, storage = cpp.read_tensor(tensor), weakref.ref(tensor.storage())
    tensor.release_data()
    assert cpp.read_tensor(tensor) == ERR_RELEASED
    del tensor
    assert storage() is not None
    assert cpp.describe_view(view, 4)[4] == (MATRIX * 2).tobytes()


def test_reading_races_with_release_data(cpp):
    tensors = [pt.to_tensor(MATRIX) for _ in range(30)]
    readers, releasers = iter(tensors), iter(tensors)

    def read():
        view = cpp.read_tensor(next(readers))
        pt.zeros([4, 6])  # would reuse the memory
        assert view == ERR_RELEASED or cpp.describe_view(view, 4)[4] == MATRIX.tobytes()

    race(read, lambda: next(releasers).release_data(), rounds=len(tensors))


def test_only_tensors_can_be_read(cpp):
    assert cpp.read_tensor(po.Object()) == ERR_TYPE
    assert cpp.read_tensor(pt.Tensor.__new__(pt.Tensor)) == ERR_RELEASED


@pytest.mark.thread_unsafe(reason="another thread's collection would delay the deleter")
def test_a_tensor_made_in_c_trains_and_is_deleted_once(cpp):
    deletions = bytearray(1)
    made = cpp.make_tensor(deletions)
    assert (type(made), made.dtype, made.stop_gradient) == (pt.Tensor, pt.float64, True)
    weights = pt.to_tensor(np.ones(3), stop_gradient=False)
    loss, array = (made * weights).sum(), np.asarray(made)
    del made
    loss.backward()
    assert weights.grad.tolist() == [1, 5, 9]
    assert (array.tolist(), deletions[0]) == ([[0, 2, 4], [1, 3, 5]], 0)
    del array
    assert deletions[0] == 1


class Square(pt.PyLayer):
    @staticmethod
    def forward(ctx, x):
        ctx.name = "the user's own"
        ctx.save_for_backward(x)
        return x * x


def test_to_dot_draws_steps_and_what_they_saved():
    x = pt.to_tensor([1.0, 2.0, 3.0], stop_gradient=False)
    x.name = 'x"'
    loss = Square.apply(x).sum()
    loss.name = "loss"
    x.release_data()
    dot = debug.to_dot(loss)
    labels = dict(re.findall(r'^  (n\d+) \[label="(.*)\\nstrong \d+, weak \d+"\];$', dot, re.M))
    edges = re.findall(r'(n\d+) -> (n\d+) \[label="(.*?)"(, color=blue)?', dot)
    top, leaf = r"Tensor\nfloat32 []\nloss", r"Tensor\nfloat32 [3], released\nx\""
    step = loss.grad_fn.name()
    assert [(labels[a], name, labels[b], bool(blue)) for a, b, name, blue in edges] == [
        (top, "storage", r"Storage\n4 bytes", False),
        (top, "grad_fn", step, False),
        (step, "inputs[0]", "SquareBackward", False),
        ("SquareBackward", "inputs[0]", leaf, False),
        ("SquareBackward", "saved[0]", leaf, True),
        ("SquareBackward", "saved_storage[0]", r"Storage\n12 bytes", True),
    ]


def test_to_dot_draws_a_tensor_that_was_never_initialised():
    assert r'n0 [label="Tensor\nstrong 1, weak 0"]' in debug.to_dot(pt.Tensor.__new__(pt.Tensor))


def test_a_site_is_the_users_line_not_the_packages():
    with debug.tracking():
        kept, line = pt.ones([1]) + 1, sys._getframe().f_lineno
    for cls in (type(kept), type(kept.storage())):
        sites = debug.live_objects().sites[f"pyobjpreserve.tensor.{cls.__name__}"]
        assert sites[f"{__file__}:{line}"] >= 1
