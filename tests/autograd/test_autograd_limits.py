"""Limits on nesting and size, and arguments that the engine refuses."""

import copy
import dataclasses
import pickle

import pytest
from layer_kit import Cube, close, const, layer, leaf, on_thread

import pyobjpreserve.tensor as pt
from pyobjpreserve.tensor._native import begin_sweep


def nested(value, depth):
    for _ in range(depth):
        value = [value]
    return value


def cyclic(value):
    items = [value]
    items.append(items)
    return items


def doubling(value):
    for _ in range(60):
        value = [value, value]
    return value


def test_sixty_four_levels_are_allowed():
    def backward(ctx, inner):
        (saved,) = ctx.saved_tensor()
        for _ in range(64):
            (saved,), (inner,) = saved, inner
        return inner * saved

    def forward(ctx, x):
        ctx.save_for_backward(nested(x, 64))
        return (nested(x * 1, 64),)

    x = leaf(3)
    (y,) = layer(forward, backward).apply(x)
    for _ in range(64):
        (y,) = y
    y.backward()
    close(x.grad, [3])


TOO_MUCH = [lambda t: nested(t, 66), lambda t: nested(t, 1200), cyclic, doubling]


@pytest.mark.iterations(1)
@pytest.mark.parametrize("make", [*TOO_MUCH, lambda t: [t] * 1_000_001])
def test_too_much_is_refused(make):
    ctx, value = Cube._backward_function(), make(const(1))
    for call in (
        lambda: ctx.save_for_backward(value),
        lambda: ctx.mark_non_differentiable(value),
        lambda: layer(lambda ctx, x: value).apply(leaf(1)),
    ):
        with pytest.raises(ValueError, match="nested 64 deep and hold 1,000,000 items"):
            call()
    value.clear()


@pytest.mark.parametrize("make", TOO_MUCH)
def test_any_nest_can_be_held_or_passed_through(make):
    ctx, tensor, x = Cube._backward_function(), const(1), leaf(2)
    value = make(tensor)
    ctx.hold(value)
    tensor.release_data()
    ctx.restore_held()
    close(tensor, [1])
    passed = layer(lambda ctx, x, _: x * 2, lambda ctx, g: 2 * g).apply(x, {"key": value})
    (passed + pt.recompute(lambda x, _: x * x, x, value)).backward()
    close(x.grad, [6])
    value.clear()


def test_a_wide_layer():
    def forward(ctx, parts):
        outputs = [part * part for part in parts]
        ctx.save_for_backward(*parts, *outputs)
        return outputs

    def backward(ctx, *grads):
        return [2 * g * x for g, x in zip(grads, ctx.saved_tensor(), strict=False)]

    xs = [leaf(i) for i in range(300)]
    pt.concat(layer(forward, backward).apply(xs)).backward()
    assert [x.grad.item() for x in xs] == list(range(0, 600, 2))


def test_a_graph_with_exponentially_many_paths():
    y = x = leaf(1)
    for _ in range(200):
        y = y + y
    close(pt.grad(y, x)[0], [2.0**200])


def test_runaway_nesting_is_a_recursion_error():
    def backward(ctx, g):
        with pt.enable_grad():
            endless.apply(leaf(1)).backward()

    endless, x = layer(lambda ctx, x: x * 1, backward), leaf(1)
    with pytest.raises(RecursionError):
        endless.apply(x).backward()
    assert pt.is_grad_enabled() and x.grad is None


def test_grad_of_intermediates_with_seeds_and_barriers():
    x = leaf(2)
    a, b = x * x, x * 3
    y = a * b
    found = pt.grad([y, a], [x, a, y, x], [const(2), None], retain_graph=True)
    assert [g.item() for g in found] == [76, 13, 2, 76]
    close(pt.grad(y, x, no_grad_vars=a, retain_graph=True)[0], [12])
    with pytest.raises(ValueError, match="allow_unused"):
        pt.grad(y, x, no_grad_vars=[a, b])
    close(pt.grad(y, a)[0], [6])
    a.backward()  # that did not need a's node, and so did not spend it
    close(x.grad, [4])


@pytest.mark.parametrize(
    ("kind", "message", "call"),
    [
        (ValueError, "must have its shape", lambda x, y: y.backward(const(1))),
        (ValueError, "2 gradient.* for 1 output", lambda x, y: pt.backward([y], [None, None])),
        (TypeError, "tensors must be a Tensor", lambda x, y: pt.backward([y, 1])),
        (TypeError, "inputs must be a Tensor", lambda x, y: pt.grad(y, None)),
        (ValueError, "stop_gradient=True", lambda x, y: pt.grad(y, const(1))),
        (TypeError, "real", lambda x, y: y.backward(const(1, 1, dtype="complex64"))),
        (ValueError, "shape", lambda x, y: setattr(x, "grad", const(1))),
        (TypeError, "Tensor", lambda x, y: setattr(x, "grad", [1, 2])),
        (TypeError, "True or False", lambda x, y: setattr(x, "stop_gradient", None)),
        (RuntimeError, "not initialised", lambda x, y: y * pt.Tensor.__new__(pt.Tensor)),
        (RuntimeError, "not initialised", lambda x, y: Cube.apply(pt.Tensor.__new__(pt.Tensor))),
        (RuntimeError, "only once", lambda x, y: x.__init__([1.0])),
        (TypeError, "Backward", lambda x, y: copy.copy(y.grad_fn)),
        (TypeError, "Backward", lambda x, y: pickle.dumps(y.grad_fn)),
    ],
)
def test_bad_arguments_leave_the_graph_whole(kind, message, call):
    x = leaf(1, 2)
    y = Cube.apply(x)
    with pytest.raises(kind, match=message):
        call(x, y)
    y.backward()
    close(x.grad, [3, 12])


def test_grad_does_not_walk_the_history_of_its_inputs():
    old = Cube.apply(leaf(1) * 2)
    x = old * 1
    y = Cube.apply(x=x * 1)
    sweep = begin_sweep((y,), (x._origin(),), (), True, False, False, False, None)
    assert sweep.reaches(x._origin()) and not sweep.reaches(old._origin())
    assert [g.item() for g in pt.grad(y, [x, old], retain_graph=True)] == [192, 192]
    assert [g.item() for g in pt.grad(y, [old, x])] == [192, 192]


def test_grad_of_inputs_that_several_threads_made():
    a = on_thread(lambda: leaf(1))
    b = a * 2 * 3
    c = on_thread(lambda: b * 5) * 7
    y = on_thread(lambda: c * 11)
    slopes = {a: 2310, b: 385, c: 11}
    for inputs in ([a], [b], [c], [a, c], [c, a], [c, b, a]):
        found = pt.grad(y, inputs, retain_graph=True)
        assert [g.item() for g in found] == [slopes[x] for x in inputs]


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    pass


def fail(*_):
    raise Frozen


def in_a_hook(x):
    x.register_hook(fail)
    x.backward()


def in_packing(x):
    with pt.saved_tensors_hooks(fail, fail):
        x * x


def in_recomputing(x):
    runs = [fail, pt.exp]
    pt.recompute(lambda x: runs.pop()(x), x).backward()


@pytest.mark.parametrize(
    "run",
    [
        lambda x: layer(fail).apply(x),
        lambda x: layer(lambda ctx, x: x * 2, fail).apply(x).backward(),
        in_a_hook,
        in_packing,
        in_recomputing,
    ],
)
def test_an_exception_that_refuses_assignment_keeps_its_type_and_gets_its_note(run):
    with pytest.raises(Frozen, match="raised (in|while)"):
        run(leaf(1))
