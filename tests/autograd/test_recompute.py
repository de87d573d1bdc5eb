"""recompute gives the plain call's values, or an error."""

import contextlib
import weakref

import numpy as np
import pytest
from layer_kit import Cube, Tanh, close, const, layer, leaf, on_thread, unchanged

import pyobjpreserve.tensor as pt


def plain(fn, /, *args, **kwargs):
    return fn(*args, **kwargs)


def nested(call, x, w):
    def inner(h):
        return Tanh.apply(h * w)

    def middle(h):
        scale = pt.cos(h)
        return call(lambda h: call(inner, h) * scale, pt.sin(h))

    return call(middle, call(middle, x * 2))


def keywords(call, x, w):
    def fn(a, *, fn, power, rest):
        return a**power * fn * rest["w"][0]

    return call(fn, x * 1, power=3, fn=pt.exp(w), rest={"w": [w]})


def several_outputs(call, x, w):
    def fn(h):
        return pt.sin(h), {"cube": Cube.apply(h * w)}, "text", h, pt.exp(h)

    a, more, text, same, _ = call(fn, x * 2)
    assert text == "text"
    return a * more["cube"] + same


def dropout(call, x, w):
    def fn(h):
        return pt.dropout(call(lambda h: pt.dropout(h * w, 0.25) * h, h), 0.25) * pt.rand([4])

    return call(fn, x + 1) + call(fn, x) * pt.dropout(w)


def writes_inside(call, x, w):
    def fn(h):
        y = h * 2
        y.multiply_(w)
        y[0] = 1
        return pt.sin(y)

    return call(fn, x * 1)


def one_argument_twice(call, x, w):
    h = x * w
    return call(lambda a, b: pt.sin(a) * b * h * (1 + (a is b)), h, h)


def gradient_inside(call, x, w):
    def fn(h):
        return pt.grad(pt.sin(h * w), h, create_graph=True)[0] * h

    return call(fn, x * 2)


def retained_afterwards(call, x, w):
    h = x * w
    y = call(lambda h: call(pt.sin, h) * h, h)
    h.retain_grads()
    return y


@pytest.mark.parametrize("around", ["nothing", "hooks", "offload", "anomaly"])
@pytest.mark.parametrize(
    "model",
    [
        *(nested, keywords, several_outputs, dropout, writes_inside, one_argument_twice),
        *(gradient_inside, retained_afterwards),
    ],
)
def test_same_values_as_the_plain_call(model, around, tmp_path):
    blocks = {
        "nothing": contextlib.nullcontext,
        "hooks": lambda: pt.saved_tensors_hooks(pt.Tensor.numpy, unchanged),
        "offload": lambda: pt.offload_saved(tmp_path, 0),
        "anomaly": pt.detect_anomaly,
    }

    def run(call, block):
        pt.seed(7)
        x, w = leaf(0.1, 0.5, -0.8, 1.1), leaf(0.9, -0.3, 0.4, 0.6)
        with block():
            y = model(call, x, w)
        (slope,) = pt.grad(y, x, create_graph=True)
        on_thread((y + slope).backward)
        return [t.numpy() for t in (y, slope, x.grad, w.grad)]

    expected = run(plain, contextlib.nullcontext)
    for found, wanted in zip(run(pt.recompute, blocks[around]), expected, strict=True):
        assert found == pytest.approx(wanted, rel=1e-12)


def test_keeps_no_intermediate_and_runs_once_more_for_each_pass():
    inside = []

    def fn(x):
        h = pt.exp(x)
        inside.append(weakref.ref(h.storage()))
        return pt.sin(h), pt.cos(h) * h

    x = leaf(0)
    outputs = pt.recompute(fn, x)
    for runs in (1, 2, 3):
        assert [reference() for reference in inside] == [None] * runs
        pt.backward(outputs, retain_graph=runs < 3)
    with pytest.raises(RuntimeError, match="retain_graph"):
        pt.backward(outputs)
    with pt.no_grad():
        assert pt.recompute(fn, x)[0].stop_gradient


def test_outputs_go_to_separate_passes_and_hooks_fire_once():
    x, seen = leaf(2), []
    x.register_hook(lambda g: seen.append(g.item()))
    square, cube = pt.recompute(lambda x: (x * x, Cube.apply(x)), x)
    square.backward()
    cube.backward()
    assert seen == [4, 12]


def test_a_list_argument_may_change_afterwards():
    x = leaf(2)
    parts = [x, x * 3]
    y = pt.recompute(lambda parts: parts.pop() * parts.pop(), parts)
    y.backward()
    close(x.grad, [12])


class Model:
    def __init__(self):
        self.w, self.deep = const(3), True

    def __call__(self, x):
        return pt.sin(x * self.w) if self.deep else x * self.w


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model, h: model.w.add_(1), "version 0.*version 1"),
        (lambda model, h: h.detach().add_(1), "version 0.*version 1"),
        (lambda model, h: setattr(model, "w", const(4)), "did not read tensor_.* again"),
        (lambda model, h: setattr(model, "deep", False), "saved 1 tensors, and the first 2"),
        (lambda model, h: setattr(model.w, "stop_gradient", False), "stop_gradient changed"),
    ],
)
@pytest.mark.parametrize("hooks", [False, True])
def test_a_second_run_that_would_differ_is_an_error(change, message, hooks):
    model, x = Model(), leaf(1)
    h = x * 1
    with pt.saved_tensors_hooks(unchanged, unchanged) if hooks else contextlib.nullcontext():
        y = pt.recompute(model, h)
    change(model, h)
    with pytest.raises(RuntimeError, match=message):
        y.backward()
    assert x.grad is None


def test_other_values_in_the_second_run_are_an_error():
    y = x = leaf(*range(100))
    for k in (2.0, 3.0):
        y = pt.recompute(lambda h: pt.sin(h * k), y)  # noqa: B023 (the mistake under test)
    foreign = np.random.default_rng(0)
    masked = pt.recompute(lambda h: h * (foreign.random(100) < 0.5), x)
    for result in (y, masked):
        with pytest.raises(RuntimeError, match="second run of recompute.* computed other values"):
            result.backward()


def test_rounding_and_lossy_hooks_are_not():
    x, noise = leaf(1.3, 0), iter([0, 1e-9])
    close(pt.grad(pt.recompute(lambda h: pt.exp(h + next(noise)), x), x)[0], np.exp([1.3, 0]))
    with pt.saved_tensors_hooks(lambda t: t.numpy().round(), unchanged):
        y = pt.recompute(pt.square, x * 1)
    close(pt.grad(y, x)[0], [2, 0])


def test_saved_and_then_changed_inside():
    y = pt.recompute(lambda x: pt.exp(x).add_(1), leaf(1))
    with pytest.raises(RuntimeError, match="exp.*version 0.*version 1"):
        y.backward()


def test_an_exception_in_either_run():
    failing = [True]

    def fn(x):
        y = x * x
        if failing:
            raise KeyError("mine")
        return y

    x = leaf(3)
    with pytest.raises(KeyError, match="mine"):
        pt.recompute(fn, x)
    failing.clear()
    y = pt.recompute(fn, x)
    failing.append(True)
    with pytest.raises(KeyError, match="mine"):
        y.backward()
    failing.clear()
    (y + x * x).backward()
    close(x.grad, [12])
    with pytest.raises(TypeError, match="needs a function"):
        pt.recompute(x)


def test_a_write_to_an_argument_that_hooks_copied_is_an_error():
    x = leaf(3)
    with pt.saved_tensors_hooks(pt.Tensor.clone, unchanged):
        y = pt.recompute(lambda h: pt.sin(h.add_(1)), x * 1)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="changed an argument in place"):
            pt.grad(y, x, retain_graph=True)


@pytest.mark.parametrize("hooks", [False, True])
def test_a_hook_that_the_function_registers_applies_once(hooks):
    def inner(h):
        for tensor in (h, w, product := h * w):
            tensor.register_hook(lambda g: 10 * g)
        return product * product

    x, w = leaf(1), leaf(2)
    with pt.saved_tensors_hooks(unchanged, unchanged) if hooks else contextlib.nullcontext():
        y = pt.recompute(lambda h: pt.recompute(inner, h), x * 1)
    for _ in range(2):
        assert [g.item() for g in pt.grad(y, [x, w], retain_graph=True)] == [800, 400]


def test_a_hook_applies_to_a_pass_inside_the_function_in_both_runs():
    def fn(x):
        h = x * 1
        h.register_hook(lambda g: 10 * g)
        return x * pt.grad(h, x)[0]

    x = leaf(1)
    close(pt.grad(pt.recompute(fn, x), x)[0], [10])


def test_a_write_that_a_pass_inside_the_function_would_repeat_is_made_once():
    def fn(x):
        (slope,) = pt.grad(x * x, x)
        total.add_(slope)

    total = const(0)
    pt.recompute(fn, leaf(3))
    close(total, [6])


@pytest.mark.thread_unsafe(reason="another copy's seed would restart the threads that it watches")
def test_a_seed_in_the_second_run_restarts_no_other_thread():
    def fn(x):
        pt.seed(5)
        return pt.dropout(x)

    x = leaf(*[1] * 16)
    y = pt.recompute(fn, x)
    before = on_thread(lambda: pt.rand([4]).tolist())
    close(pt.grad(y, x)[0], y.numpy())
    assert on_thread(lambda: pt.rand([4]).tolist()) != before


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize("offloaded", [False, True])
@pytest.mark.parametrize("call", [plain, pt.recompute])
def test_a_layer_gets_back_the_parameter_that_it_saved(call, offloaded, released, tmp_path):
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x * w

    def backward(ctx, g):
        x, w = ctx.saved_tensor()
        w.grad = g * x
        return g * w, None

    x, w, fused = leaf(2), leaf(3), layer(forward, backward)
    with pt.offload_saved(tmp_path, 0) if offloaded else contextlib.nullcontext():
        y = call(lambda h: fused.apply(h * h, w), x * 1)
    if released:
        w.release_data()
    y.backward()
    assert (x.grad.item(), w.grad.item(), w.item()) == (12, 4, 3)


def test_arrays_and_nested_lists_among_the_arguments_may_change_afterwards():
    x, mask, options = leaf(*range(100)), np.ones(100), {"more": ([np.ones(100)], [2])}
    options["itself"] = options
    y = pt.recompute(lambda x, a, b: x * a * b["more"][0][0] * b["more"][1][0], x, mask, options)
    mask[1] = options["more"][0][0][2] = options["more"][1][0] = 0
    close(pt.grad(y, x)[0], [2] * 100)


@pytest.mark.parametrize("call", [plain, pt.recompute])
def test_retaining_and_stopping_an_argument_that_enclosing_hooks_keep(call):
    def fn(retained, stopped):
        retained.retain_grads()
        stopped.stop_gradient = True
        return retained * stopped

    x = leaf(2)
    a, b = x * 3, x * 5
    with pt.saved_tensors_hooks(unchanged, unchanged):
        y = call(fn, a, b)
    (y + b).backward()
    assert (a.grad.item(), x.grad.item()) == (10, 30)


@pytest.mark.parametrize("call", [plain, pt.recompute])
@pytest.mark.parametrize("inside", [False, True])
def test_a_returned_argument_that_enclosing_hooks_keep_retains_its_grad(call, inside):
    def fn(a):
        if inside:
            h.retain_grads()
            return a * a, {"same": a}
        return call(lambda b: (b * b, {"same": b}), a)

    h = leaf(2) * 3
    if not inside:
        h.retain_grads()
    with pt.saved_tensors_hooks(unchanged, unchanged):
        y, rest = call(fn, h)
    (y + rest["same"]).backward()
    assert rest["same"].grad.item() == h.grad.item() == 13


@pytest.mark.parametrize("call", [plain, pt.recompute])
def test_the_result_is_what_the_function_returned(call):
    def fn(a):
        a.scale = 10
        skips.append(a)
        return skips

    skips = []
    with pt.saved_tensors_hooks(unchanged, unchanged):
        assert call(fn, leaf(2) * 3) is skips
    assert skips[0].scale == 10


@pytest.mark.parametrize("call", [plain, pt.recompute])
def test_an_argument_that_is_changed_and_returned_keeps_its_new_history(call):
    x = leaf(2)
    with pt.saved_tensors_hooks(unchanged, unchanged):
        y = call(lambda h: h.add_(x), x * 3)
    close(pt.grad(y, x)[0], [4])


@pytest.mark.parametrize("call", [plain, pt.recompute])
def test_a_backward_inside_the_function_adds_to_outer_leaves_once(call):
    def fn(x):
        probe = x.detach()
        probe.stop_gradient = False
        (probe * w).backward()
        return x * probe.grad

    x, w = leaf(2), leaf(3)
    call(fn, x).backward()
    assert (x.grad.item(), w.grad.item()) == (3, 2)
