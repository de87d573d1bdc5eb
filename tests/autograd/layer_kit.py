"""Small layers and checks that the autograd tests share."""

import functools
import threading

import numpy as np

import pyobjpreserve.tensor as pt

undo = []  # called after each test


def leaf(*values, dtype="float64"):
    return pt.to_tensor(values, dtype, stop_gradient=False)


def const(*values, dtype="float64"):
    return pt.to_tensor(values, dtype)


def close(tensor, expected):
    expected = np.asarray(expected, "float64")
    assert tensor.shape == expected.shape
    np.testing.assert_allclose(tensor.numpy(), expected, rtol=1e-6)


def layer(forward, backward=None, name="Custom"):
    methods = {"forward": forward, "backward": backward}
    methods = {k: staticmethod(f) for k, f in methods.items() if f}
    cls = type(name, (pt.PyLayer,), methods)
    undo.extend(functools.partial(delattr, cls, method) for method in methods)
    undo.append(functools.partial(setattr, cls._backward_function, "_known_parameters", None))
    return cls


def notes(error):
    return "\n".join(getattr(error, "__notes__", ()))


def on_thread(function):
    outcome = []

    def run():
        try:
            outcome.append((function(), None))
        except BaseException as error:
            outcome.append((None, error))

    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    result, error = outcome.pop()
    if error is not None:
        raise error
    return result


def unchanged(value):
    return value


class Cube(pt.PyLayer):
    """Saves its input."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x * x

    @staticmethod
    def backward(ctx, g):
        (x,) = ctx.saved_tensor()
        return 3 * g * x * x


class Tanh(pt.PyLayer):
    """Saves its output."""

    @staticmethod
    def forward(ctx, x):
        y = pt.tanh(x)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, g):
        (y,) = ctx.saved_tensor()
        return g * (1 - y * y)


class DoubleInPlace(pt.PyLayer):
    @staticmethod
    def forward(ctx, x):
        return x.multiply_(2)

    @staticmethod
    def backward(ctx, g):
        return 2 * g


class Same(pt.PyLayer):
    """Returns its input, and triples the gradient."""

    @staticmethod
    def forward(ctx, x, in_place=True):
        (ctx.mark_dirty if in_place else ctx.mark_not_inplace)(x)
        return x

    @staticmethod
    def backward(ctx, g):
        return 3 * g


class TwoAndThree(pt.PyLayer):
    """Gives 2x and 3x, and keeps what backward was given."""

    @staticmethod
    def forward(ctx, x, prepare=None):
        a, b = 2 * x, 3 * x
        if prepare:
            prepare(ctx, a, b)
        return a, b

    @staticmethod
    def backward(ctx, ga, gb):
        ctx.given = ga, gb
        return sum(k * g for k, g in ((2, ga), (3, gb)) if g is not None)
