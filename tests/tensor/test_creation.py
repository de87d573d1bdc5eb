import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import pyobjpreserve.tensor as pt
from pyobjpreserve.tensor._ops import _random
from pyobjpreserve.testing import race


@pytest.mark.parametrize(
    ("make", "dtype", "values"),
    [
        (lambda: pt.to_tensor([[1.0], [2]]), "float32", [[1], [2]]),
        (lambda: pt.to_tensor(3), "int64", 3),
        (lambda: pt.to_tensor([True]), "bool", [True]),
        (lambda: pt.to_tensor([]), "float32", []),
        (lambda: pt.to_tensor(1j), "complex64", 1j),
        (lambda: pt.to_tensor([0.1], "float64"), "float64", [0.1]),
        (lambda: pt.to_tensor(np.float64(0.1)), "float64", 0.1),
        (lambda: pt.to_tensor([np.array([0.1])]), "float64", [[0.1]]),
        (lambda: pt.to_tensor([pt.ones([1]), pt.zeros([1])]), "float32", [[1], [0]]),
        (lambda: pt.to_tensor(np.array([1], np.longlong)), "int64", [1]),
        (lambda: pt.Tensor([1, 2], pt.float16), "float16", [1, 2]),
        (lambda: pt.zeros([2]), "float32", [0, 0]),
        (lambda: pt.ones((1, 2), np.uint8), "uint8", [[1, 1]]),
        (lambda: pt.empty([0, 3]), "float32", []),
        (lambda: pt.full([2], 7), "float32", [7, 7]),
        (lambda: pt.full([], 0.1, "float64"), "float64", 0.1),
        (lambda: pt.arange(3), "int64", [0, 1, 2]),
        (lambda: pt.arange(126, 128, dtype="int8"), "int8", [126, 127]),
        (lambda: pt.arange(1, 0, -0.5), "float32", [1, 0.5]),
        (lambda: pt.zeros_like(pt.arange(2)), "int64", [0, 0]),
        (lambda: pt.ones_like(np.zeros(1), "bool"), "bool", [True]),
    ],
)
def test_dtype_and_values(make, dtype, values):
    tensor = make()
    assert (tensor.dtype, tensor.tolist(), tensor.stop_gradient) == (dtype, values, True)


def read_only(array):
    array.flags.writeable = False
    return array


AWKWARD = {
    "empty": lambda: np.zeros((0, 3)),
    "0-d": lambda: np.array(2.0),
    "scalar": lambda: np.float32(2),
    "strided": lambda: np.arange(24.0).reshape(4, 6)[::-2, 1::2],
    "fortran": lambda: np.asfortranarray(np.arange(6.0).reshape(2, 3)),
    "read-only": lambda: read_only(np.arange(3.0)),
    "broadcast": lambda: np.broadcast_to(np.arange(3.0), (2, 3)),
    "swapped": lambda: np.arange(3.0).astype(np.dtype("f4").newbyteorder()),
    "unaligned": lambda: np.frombuffer(b"x" + np.arange(3.0).tobytes(), offset=1),
    "long": lambda: np.arange(3, dtype=np.longdouble),
}


@pytest.mark.parametrize("kind", AWKWARD)
@pytest.mark.parametrize("make", [pt.to_tensor, pt.from_numpy])
def test_awkward_arrays_work(make, kind):
    array = AWKWARD[kind]()
    x = make(array)
    x.stop_gradient = False
    for _ in range(2):
        (x.T.reshape([-1]) * x.T.flatten()).sum().backward()
    assert x.dtype.isnative and x.grad.dtype == x.dtype
    np.testing.assert_array_equal(x.numpy(), array)
    np.testing.assert_array_equal(np.asarray(x.detach()), array)
    np.testing.assert_array_equal(x.grad.numpy(), 4 * array)


def test_to_tensor_copies_and_from_numpy_shares():
    array = np.zeros(4, ">f8")
    copied, shared = pt.to_tensor(array), pt.from_numpy(array[::2])
    array[0] = 1
    shared[1] = 2
    assert (copied.tolist(), shared.tolist(), array.tolist()) == ([0] * 4, [1, 2], [1, 0, 2, 0])
    with pytest.raises(ValueError, match="read-only"):
        pt.from_numpy(read_only(array)).add_(1)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: pt.to_tensor([[1], [2, 3]]), ValueError, "rectangular"),
        (lambda: pt.to_tensor(["1"], "float32"), TypeError, "not strings"),
        (lambda: pt.to_tensor([None]), TypeError, "not Python objects"),
        (lambda: pt.to_tensor(np.zeros(1, "M8[s]")), TypeError, "datetime64"),
        (lambda: pt.to_tensor(np.ma.array([1])), TypeError, "mask"),
        (lambda: pt.to_tensor([300], "int8"), OverflowError, "300"),
        (lambda: pt.to_tensor([1j], "float32"), TypeError, "imaginary"),
        (lambda: pt.to_tensor([1.0], "float33"), TypeError, "float33"),
        (lambda: pt.to_tensor([1.0], stop_gradient="no"), TypeError, "True or False"),
        (lambda: pt.from_numpy([1.0]), TypeError, "NumPy array"),
        (lambda: pt.from_numpy(np.array([None])), TypeError, "dtype"),
        (lambda: pt.from_dlpack([1.0]), TypeError, "__dlpack__"),
        (lambda: pt.zeros([1.5]), TypeError, "shape"),
        (lambda: pt.zeros([-1]), ValueError, "negative"),
        (lambda: pt.arange(0, 1, 0), ValueError, "step"),
        (lambda: pt.arange(129, dtype="int8"), OverflowError, "128"),
        (lambda: pt.arange(1.0, -2, -1, "uint8"), OverflowError, "-1"),
        (lambda: pt.randn([1], "int32"), TypeError, "floating-point"),
        (lambda: pt.Tensor.__new__(pt.Tensor) + 1, RuntimeError, "not initialised"),
        (lambda: pt.ones([1]).__init__([2.0]), RuntimeError, "only once"),
    ],
)
def test_bad_input_is_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_a_list_that_contains_itself_is_refused():
    for copies in (1, 2):
        loop = []
        loop += [loop] * copies
        with pytest.raises(ValueError, match="rectangular"):
            pt.to_tensor(loop)


def draws(seed, once_seeded=lambda: None):
    pt.seed(seed)
    once_seeded()
    return [pt.randn([3]).tolist(), pt.rand([3]).tolist(), pt.dropout(pt.ones([16])).tolist()]


def test_a_seed_repeats_its_draws_whatever_other_threads_draw():
    wait = threading.Barrier(3, timeout=30).wait
    first, again, other = race(*[partial(draws, seed, wait) for seed in (5, 5, 6)], rounds=20)
    assert first == again == draws(5) != other


@pytest.mark.thread_unsafe(reason="replaces the streams of every thread")
def test_threads_without_a_seed_get_distinct_streams(monkeypatch):
    together = threading.Barrier(8)

    class Takers(dict):
        def __len__(self):
            length = super().__len__()
            together.wait(30)  # all of them have now chosen the same number
            return length

    monkeypatch.setattr(_random, "_family", _random._Family(None))
    _random._family._takers = Takers()
    results = race(*[lambda: tuple(pt.randn([4], "float64").tolist())] * 8)
    assert len(set(results)) == 8


def test_distributions():
    pt.seed(0)
    normal, uniform = pt.randn([20000]).numpy(), pt.rand([20000], "float16").numpy()
    assert abs(normal.mean()) < 0.03 and abs(normal.std() - 1) < 0.03
    assert uniform.min() >= 0 and uniform.max() < 1 and abs(uniform.mean() - 0.5) < 0.01
    x = pt.to_tensor(np.ones(20000, np.float32), stop_gradient=False)
    y = pt.dropout(x, 0.75)
    y.backward()
    assert set(y.tolist()) == {0, 4} and abs(y.numpy().mean() - 1) < 0.05
    assert x.grad.tolist() == y.tolist()
    assert pt.dropout(x, training=False) is x
    assert not pt.dropout(x, 1).numpy().any()


def test_randint():
    assert set(pt.randint(-1, 2, [200]).tolist()) == {-1, 0, 1}
    assert (pt.randint(1).tolist(), pt.randint(1).dtype) == ([0], pt.int64)
    assert pt.randint(0, 256, [], "uint8").dtype == pt.uint8
    with pytest.raises(ValueError, match="nothing to draw"):
        pt.randint(3, 3)
    with pytest.raises(TypeError, match="integer dtype"):
        pt.randint(3, dtype="float32")


def test_a_random_state_resumes_the_stream_on_any_thread():
    def draw():
        return pt.randn([3]).tolist(), pt.randint(9, dtype="int32").item(), pt.rand([]).item()

    def resume():
        draw()
        pt.set_rng_state(pickle.loads(saved))
        race(lambda: pt.seed(1))
        return draw()

    pt.seed(0)
    draw()
    saved, expected = pickle.dumps(pt.get_rng_state()), draw()
    assert race(resume, resume) == [expected] * 2


@pytest.mark.parametrize(("state", "error"), [(None, TypeError), ({"state": 1}, ValueError)])
def test_a_bad_random_state_changes_nothing(state, error):
    pt.seed(0)
    before = pt.get_rng_state()
    with pytest.raises(error, match="what get_rng_state"):
        pt.set_rng_state(state)
    assert pt.get_rng_state() == before


@pytest.mark.parametrize("on_this_thread", [False, True])
def test_seeding_one_thread_does_not_make_another_repeat(on_this_thread):
    def draw():
        return pt.randint(10**12).item()

    found = set()
    with ThreadPoolExecutor(1) as trainer, ThreadPoolExecutor(1) as validator:
        for _ in range(4):
            found.add(trainer.submit(draw).result())
            pt.seed(123) if on_this_thread else validator.submit(pt.seed, 123).result()
    assert len(found) == 4


@pytest.mark.thread_unsafe(reason="needs the main thread")
def test_new_threads_follow_the_main_threads_seed_and_no_other():
    def epochs():
        pt.seed(3)
        return [(race(lambda: pt.seed(1)), race(lambda: pt.rand([]).item()))[1][0] for _ in "abc"]

    assert (first := epochs()) == epochs() and len(set(first)) == 3
