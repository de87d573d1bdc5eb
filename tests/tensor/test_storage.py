"""Storages that users make, tensors on them, and the buffer protocol."""

import gc
import hashlib
import io
import weakref

import numpy as np
import pytest

import pyobjpreserve.distributed as dist
import pyobjpreserve.tensor as pt
from pyobjpreserve.testing import race


class Arena(pt.Storage):
    def __init__(self, label, floats):
        super().__init__(4 * floats)
        self.label = label


def test_a_storage_keeps_its_identity_while_only_the_graph_holds_it():
    arena = Arena("inputs", 6)
    alive, x = weakref.ref(arena), pt.from_storage(arena, [2, 3], "float32")
    assert (x.tolist(), arena.nbytes, x.stop_gradient) == ([[0] * 3] * 2, 24, True)
    w = pt.to_tensor(1.0, stop_gradient=False)
    loss = (x.add_(2)[1] * w).sum()
    del arena
    assert (type(x.T.storage()), x.storage().label) == (Arena, "inputs")
    del x
    assert alive().label == "inputs"
    loss.backward()
    assert w.grad.item() == 6 and alive() is None


@pytest.mark.thread_unsafe(reason="another thread's collection would make this one do nothing")
def test_a_cycle_through_a_storage_is_collected():
    arena = Arena("cycle", 1)
    arena.view, alive = pt.from_storage(arena, [], "float32"), weakref.ref(arena)
    del arena
    gc.collect()
    assert alive() is None


def test_tensors_on_one_storage_share_their_bytes_and_their_version():
    storage = pt.Storage(12)
    whole = pt.from_storage(storage, 6, "int16").copy_(range(6))
    backwards = pt.from_storage(storage, [2, 2], pt.int16, strides=[-6, 2], offset=8)
    assert backwards.tolist() == [[4, 5], [1, 2]]
    assert pt.from_storage(storage, [1], np.dtype("i2").newbyteorder(), offset=2).item() == 256
    assert pt.from_storage(storage, [0, 9], "float64", offset=12).storage() is storage
    product = whole * pt.to_tensor(1.0, stop_gradient=False)
    backwards.zero_()
    assert whole.tolist() == [0, 0, 0, 3, 0, 0]
    with pytest.raises(RuntimeError, match="changed in place"):
        product.backward()


def test_a_read_only_storage_stays_read_only():
    storage = pt.from_numpy(np.frombuffer(b"abcd", "u1")).storage()
    with pytest.raises(ValueError, match="read-only"):
        pt.from_storage(storage, [2], "uint16").zero_()


@pytest.mark.parametrize(
    ("shape", "strides", "offset", "message"),
    [
        ([5], None, 0, "out of bounds"),
        ([4], None, 1, "out of bounds"),
        ([1], None, -4, "out of bounds"),
        ([0], None, 17, "out of bounds"),
        ([2], [-4], 0, "out of bounds"),
        ([3], [2**62], 0, "out of bounds"),
        ([2**40, 2**40], [0, 0], 0, "out of bounds"),
        ([2**70], None, 2**70, "out of bounds"),
        ([2], [4, 4], 0, "needs 1 strides"),
        ([-1], None, 0, "none negative"),
        ([1] * 65, None, 0, "at most 64"),
    ],
)
def test_a_tensor_must_lie_inside_its_storage(shape, strides, offset, message):
    with pytest.raises(ValueError, match=message):
        pt.from_storage(pt.Storage(16), shape, "float32", strides, offset)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: pt.Storage(-1), ValueError, "from 0 bytes"),
        (lambda: pt.Storage(2**70), ValueError, "256 TiB"),
        (lambda: pt.Storage(1.5), TypeError, "integer"),
        (lambda: pt.ones([1]).storage().__init__(8), RuntimeError, "only once"),
        (lambda: pt.from_storage(Arena.__new__(Arena), [0], "f4"), RuntimeError, "__init__"),
        (lambda: pt.from_storage(b"abcd", [1], "f4"), TypeError, "needs a Storage"),
        (lambda: pt.from_storage(pt.Storage(8), [1], object), TypeError, "dtype must be"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_one_of_two_racing_initialisations_wins():
    def initialise(nbytes):
        try:
            return storage.__init__(nbytes) or nbytes
        except RuntimeError:
            return 0

    for _ in range(20):
        storage = pt.Storage.__new__(pt.Storage)
        assert sum(race(lambda: initialise(8), lambda: initialise(16))) == storage.nbytes


@pytest.mark.parametrize("dtype", ["?", "i8", "u2", "f2", "f4", ">f8", "g", "c8"])
def test_the_buffer_has_the_tensors_form_and_is_read_only(dtype):
    array = np.arange(12).astype(dtype).reshape(3, 4)[::-1, 1::2]
    view = memoryview(pt.from_numpy(array))
    assert (view.readonly, view.shape, view.strides) == (True, array.shape, array.strides)
    np.testing.assert_array_equal(np.asarray(view), array, strict=True)


def test_a_buffer_holds_the_storage_and_not_the_tensor():
    x = pt.to_tensor([1.0, 2.0])
    view, tensor, storage = memoryview(x), weakref.ref(x), weakref.ref(x.storage())
    x.add_(1).release_data()
    with pytest.raises(RuntimeError, match="released"):
        memoryview(x)
    del x
    assert (view.tolist(), tensor()) == ([2, 3], None)
    assert pt.from_numpy(np.asarray(view)).storage() is storage()
    view.release()
    assert storage() is None


def test_bytes_can_be_read_but_never_written():
    w = pt.to_tensor([1.0, 2.0], stop_gradient=False)
    for source in (w, w.storage()):
        assert hashlib.sha256(source).digest() == hashlib.sha256(w.numpy()).digest()
        with pytest.raises(TypeError, match="read-write"):
            io.BytesIO(bytes(8)).readinto(source)
    with pytest.raises(ValueError, match="WRITEABLE"):
        np.asarray(w.detach()).flags.writeable = True


def test_a_distributed_tensor_has_no_buffer():
    x = dist.shard_tensor([1, 2], dist.ProcessMesh([0]), [dist.Shard(0)])
    with pytest.raises(BufferError, match="local_value"):
        memoryview(x)
    assert np.asarray(x).tolist() == memoryview(x.local_value()).tolist() == [1, 2]
