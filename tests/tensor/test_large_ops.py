"""The kernels that only large arrays reach, against the plain rules and plain NumPy."""

import tracemalloc

import numpy as np
import pytest

import pyobjpreserve.tensor as pt

pytestmark = pytest.mark.iterations(1)

SHAPE = (70, 64, 16)  # more than one block of rows, and not a whole number of them
IDS = np.random.default_rng(0).geometric(0.1, (9, 40)) % 140 - 70  # with long runs of repeats
MASK = np.random.default_rng(1).random(SHAPE) < 0.5


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


CASES = {
    "cube": (lambda x: x**3, lambda x: x**3),
    "powers": (lambda x: x**2 + x**4.0 + x**1 + x**0, lambda x: x**2 + x**4 + x + 1),
    "root": (lambda x: (abs(x) + 1) ** 0.5, lambda x: (abs(x) + 1) ** 0.5),
    "relu": (pt.relu, lambda x: np.maximum(x, 0)),
    "tanh": (pt.tanh, np.tanh),
    "sigmoid": (pt.sigmoid, lambda x: 1 / (1 + np.exp(-x))),
    "where": (lambda x: pt.where(MASK, x, -x), lambda x: np.where(MASK, x, -x)),
    "arithmetic": (lambda x: -(x * x - x / 3) * 2 / (x * x + 1),) * 2,
    "softmax": (pt.softmax, lambda x: softmax(x, -1)),
    "softmax-middle": (lambda x: x.softmax(1), lambda x: softmax(x, 1)),
    "log_softmax": (pt.log_softmax, lambda x: np.log(softmax(x, -1))),
    "log_softmax-first": (lambda x: x.log_softmax(0), lambda x: np.log(softmax(x, 0))),
    "max": (lambda x: x.max(-1, True), lambda x: x.max(-1, keepdims=True)),
    "pooling": (lambda x: x.reshape(35, 2, 512, 2).min((3, 1)),) * 2,
    "ids": (lambda x: x[IDS],) * 2,
    "weights": (lambda x: x @ x.reshape(-1, 16)[:300].T / 9,) * 2,
    "weights-first": (lambda x: x.reshape(16, -1)[:, :300].T @ x.reshape(70, 16, 64) / 9,) * 2,
}


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["<f4", "<f8", ">f4"])
@pytest.mark.parametrize("name", CASES)
def test_value_and_gradient(name, dtype, order):
    ours, numpy = CASES[name]
    rng = np.random.default_rng(2)
    data = np.array(rng.standard_normal(SHAPE).round(1), dtype, order=order)  # with ties and zeros
    before = data.copy()
    x, exact = pt.from_numpy(data), pt.to_tensor(data, "float64", stop_gradient=False)
    x.stop_gradient = False
    y = ours(x)
    close = {"rtol": np.finfo(dtype).eps * 200, "atol": np.finfo(dtype).eps * 2000}
    assert y.dtype == x.dtype
    np.testing.assert_allclose(y.numpy(), numpy(data.astype("f8")), **close)

    seed = pt.to_tensor(rng.standard_normal(y.shape), y.dtype)
    kept = seed.numpy(), y.numpy()
    (expected,) = pt.grad(ours(exact), exact, seed, create_graph=True)  # by the rules, on tensors
    y.backward(seed, retain_graph=True)
    np.testing.assert_allclose(x.grad.numpy(), expected.numpy(), **close)
    # Here the op gets a gradient that nothing else holds.
    np.testing.assert_allclose(pt.grad(y * seed, x)[0].numpy(), expected.numpy(), **close)
    for found, wanted in zip((seed.numpy(), y.numpy(), data), (*kept, before), strict=True):
        np.testing.assert_array_equal(found, wanted)


def test_what_is_masked_out_gets_zero_even_from_an_infinite_gradient():
    x = pt.to_tensor(np.where(MASK, 1, -1), "float32", stop_gradient=False)
    for y in (pt.relu(x), pt.where(MASK, x, 0.0), pt.where(~MASK, 0.0, x)):
        (grad,) = pt.grad(y, x, np.full(SHAPE, np.inf))
        np.testing.assert_array_equal(grad.numpy(), np.where(MASK, np.inf, 0))


def test_nan_and_huge_values():
    x = pt.to_tensor(np.tile([1, np.nan, -1e30, 1e30], (2000, 1)), "float32", stop_gradient=False)
    np.testing.assert_array_equal(x.relu()[-1].numpy(), np.float32([1, np.nan, 0, 1e30]))
    np.testing.assert_array_equal(x.sigmoid()[-1, 1:].numpy(), [np.nan, 0, 1])
    assert pt.grad(x.max(1), x)[0][-1].tolist() == [0, 1, 0, 0]


def test_a_float16_product_adds_up_in_float32():
    x = pt.to_tensor(np.ones((3, 4096)), "float16", stop_gradient=False)
    y = x @ x.T
    assert (y.dtype, y[0, 0].item(), pt.grad(y, x)[0][0, 0].item()) == (pt.float16, 4096, 6)


@pytest.mark.thread_unsafe(reason="tracemalloc counts the whole process")
@pytest.mark.parametrize(
    "use", [lambda x, w: x @ w, lambda x, w: x @ w.T, lambda x, w: w @ x.reshape(16, 256, 1)]
)
def test_a_batch_does_not_multiply_the_memory_of_a_weights_gradient(use):
    x, w = pt.ones([16, 1, 256]), pt.ones([256, 256])
    w.stop_gradient = False
    loss = use(x, w).sum()
    tracemalloc.start()
    loss.backward()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2.5 * w.storage().nbytes and w.grad[0, 0].item() == 16


@pytest.mark.parametrize("length", [16, 200, 512, 1300])
def test_softmax_of_rows_far_from_zero(length):
    offsets = np.resize([0, -1e4, 95, -95, -20, 60, 1e4], 300)[:, None]
    data = (np.random.default_rng(0).standard_normal((300, length)) * 4 + offsets).astype("f4")
    data[::2, 1::3] = -np.inf
    expected = softmax(data.astype("f8") - offsets, 1)
    np.testing.assert_allclose(pt.softmax(data).numpy(), expected, rtol=1e-5)
    np.testing.assert_allclose(pt.log_softmax(data).exp().numpy(), expected, rtol=1e-5)


@pytest.mark.parametrize("view", [lambda t: t, lambda t: t.reshape(-1), lambda t: t.T.T])
def test_a_gradient_that_something_else_holds_is_never_written_over(view):
    x, y = (pt.to_tensor(np.full((3, 2), v), stop_gradient=False) for v in (2.0, 3.0))
    left, right, seen = view(x * 5), view(y * x), []
    total = left + right  # gives both the same array
    watched = total * 2
    watched.register_hook(seen.append)
    seed = pt.ones_like(watched)
    (watched * 1).backward(seed)
    assert [np.unique(t.numpy()).tolist() for t in (x.grad, y.grad, *seen, seed)] == [
        [16],
        [4],
        [1],
        [1],
    ]


@pytest.mark.parametrize("worst", [-25, -200])
def test_cross_entropy_over_many_classes(worst):
    data = np.random.default_rng(0).standard_normal((4, 20_000)).astype("f4")
    data[0, 7], data[1, 9], data[2, 0] = worst + 10, 30, -np.inf
    x, labels = pt.to_tensor(data, stop_gradient=False), [7, 9, -100, 3]
    p, rows, columns = softmax(data.astype("f8"), 1), [0, 1, 3], [7, 9, 3]
    loss = pt.cross_entropy(x, labels)
    np.testing.assert_allclose(loss.item(), -np.log(p[rows, columns]).mean(), rtol=1e-6)
    (grad,) = pt.grad(loss, x, create_graph=True)
    (curvature,) = pt.grad(grad[0, 5], x, retain_graph=True)
    np.testing.assert_allclose(curvature[0, 6:9].numpy(), -p[0, 5] * p[0, 6:9] / 3, 1e-4, 1e-15)
    loss.backward()
    p[rows, columns] -= 1
    p[2] = 0
    for found in (grad, x.grad):
        np.testing.assert_allclose(found.numpy(), p / 3, rtol=1e-5, atol=1e-7)
