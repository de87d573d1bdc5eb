"""The ways in which programs update their parameters."""

import contextlib
import operator
import subprocess
import sys

import numpy as np
import pytest
from layer_kit import close, const, layer, leaf

import pyobjpreserve.tensor as pt

OPERATORS = ["iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "imatmul"]


@pytest.mark.parametrize("name", OPERATORS)
def test_an_augmented_assignment_under_no_grad_updates_a_parameter(name):
    assign, values, other = getattr(operator, name), np.array([[5.0, 7], [3, 4]]), np.eye(2) + 2
    w = pt.to_tensor(values, "float32", stop_gradient=False)
    with pt.no_grad():
        assert assign(w, other) is w
    close(w, assign(values, other))
    assert w.is_leaf and not w.stop_gradient and (w.dtype, w.inplace_version) == (pt.float32, 1)


def test_it_binds_a_new_tensor_anywhere_else():
    h = x = leaf(1)
    h += h * 2
    assert pt.grad(h, x)[0].item() == 3
    for tensor in (const(1), x * 1):
        with pt.no_grad():
            assert operator.iadd(tensor, 1) is not tensor
        assert tensor.item() == x.item() == 1


def test_it_does_not_overwrite_a_layers_input_unasked():
    Double, x = layer(lambda ctx, x: operator.imul(x, 2)), leaf(1)
    assert Double.apply(x).item() == 2
    with pt.no_grad(), pt.no_grad():
        assert Double.apply(x).item() == 2
    assert x.item() == 1


def test_it_cannot_change_the_shape():
    with pt.no_grad(), pytest.raises(ValueError, match="`-=` cannot change a tensor's shape"):
        operator.isub(leaf(1), [1, 2])


def test_trainable_is_requires_grad():
    w = leaf(1)
    w.trainable = False
    assert w.stop_gradient and not w.trainable
    w.stop_gradient = False
    assert w.trainable


@pytest.mark.parametrize("as_decorator", [False, True])
def test_a_layer_may_update_a_parameter_under_its_own_no_grad(as_decorator):
    def step(ctx, grad):
        with contextlib.nullcontext() if as_decorator else pt.no_grad():
            operator.isub(w, grad)

    w = leaf(3)
    layer(lambda ctx, x: x * 1, pt.no_grad(step) if as_decorator else step).apply(w).backward()
    assert w.item() == 2


def test_assigning_data_swaps_the_storage_and_nothing_else():
    w, average = leaf(3), const(5)
    loss, kept = w * w, w.data
    w.data = average
    average.add_(1)
    assert (w.item(), kept.item()) == (6, 3) and w.is_leaf and w.trainable
    loss.backward()
    w.data = kept
    w.data -= 0.25 * w.grad
    assert w.item() == 1.5


@pytest.mark.parametrize("turned", [False, True])
def test_data_may_lie_in_another_order(turned):
    values = pt.arange(4.0).reshape(2, 2)
    w = pt.zeros([2, 2]).T if turned else pt.zeros([2, 2])
    w.data = values if turned else values.T * 1
    assert w.tolist() == (values if turned else values.T).tolist()


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        (lambda flat: np.ones(2), TypeError, "must be a Tensor"),
        (lambda flat: flat, ValueError, "shape, dtype or placements"),
        (lambda flat: pt.ones([2]), ValueError, "was given float32"),
        (lambda flat: flat[1:], ValueError, "cannot share the memory"),
    ],
)
def test_data_that_cannot_be_taken_is_refused(source, error, message):
    w, flat = leaf(0, 0), const(1, 2, 3)
    with pytest.raises(error, match=message):
        w.data = source(flat)
    assert w.tolist() == [0, 0]


def test_a_recomputed_function_assigns_data_once():
    def fn(h):
        count.data += 1
        return pt.exp(h)

    count = const(0)
    pt.recompute(fn, leaf(1)).backward()
    assert count.item() == 1


def test_a_hook_may_differentiate_its_own_node():
    x, z = leaf(1), leaf(2)
    out = pt.tanh(0.5 * z + x)

    def solve(grad):
        handle.remove()
        total = grad
        for _ in range(20):
            total = grad + pt.grad(out, z, total, retain_graph=True)[0]
        return total

    handle = out.register_hook(solve)
    out.backward()
    slope = 1 - np.tanh(2.0) ** 2
    close(x.grad, [slope / (1 - 0.5 * slope)])
    with pytest.raises(RuntimeError, match="retain_graph"):
        out.backward()


WRITES_AT_EXIT = """
import gc, threading, time
import pyobjpreserve.tensor as pt

class Closer:
    def __del__(self):
        print(self.buffer.zero_().shape)

def loop():
    while True:
        buffer.copy_(source)

gc.disable()
closer, buffer, source = Closer(), pt.ones([2_000_000]), pt.ones([])
closer.buffer, closer.itself = buffer, closer
del closer
gc.enable()
threading.Thread(target=loop, daemon=True).start()
time.sleep(0.05)
"""


@pytest.mark.thread_unsafe(reason="starts processes")
@pytest.mark.iterations(1)
def test_a_finalizer_can_write_at_exit_to_what_a_daemon_thread_was_writing():
    for _ in range(4):
        command = [sys.executable, "-c", WRITES_AT_EXIT]
        assert subprocess.check_output(command, text=True, timeout=30) == "(2000000,)\n"
