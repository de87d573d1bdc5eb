"""Backward passes: grad(), higher orders, second passes, exceptions and gradient hooks."""

import tracemalloc
import weakref

import numpy as np
import pytest
from layer_kit import (
    Cube,
    Tanh,
    TwoAndThree,
    close,
    const,
    layer,
    leaf,
    notes,
    on_thread,
)

import pyobjpreserve.tensor as pt


@pytest.mark.parametrize(
    ("prepare", "other"),
    [
        (None, [0]),
        (lambda ctx, a, b: ctx.set_materialize_grads(False), None),
        (lambda ctx, a, b: ctx.mark_non_differentiable(a), [0]),
    ],
)
def test_grad_through_a_layer_agrees_with_backward(prepare, other):
    x, unused = leaf(2), leaf(1)
    _, b = TwoAndThree.apply(x, prepare)
    b.retain_grads()
    loss = b * b
    with pytest.raises(ValueError, match="input 1.*allow_unused"):
        pt.grad(loss, [x, unused])
    found, missing = pt.grad(loss, [x, unused], allow_unused=True, retain_graph=True)
    given = b.grad_fn.given[0]
    assert (given if given is None else given.tolist()) == other
    assert missing is None and x.grad is None and b.grad is None
    loss.backward()
    assert found.tolist() == x.grad.tolist() == [36]


def test_the_dtype_setting_holds_under_grad():
    x = leaf(1, dtype="float32")
    a, _ = TwoAndThree.apply(x, lambda ctx, *_: ctx.set_grad_in_dtype_consistent(False))
    (found,) = pt.grad(a * const(4), x)
    assert a.grad_fn.given[0].dtype == pt.float64
    assert (found.dtype, found.item()) == (pt.float32, 8)


def derivatives(y, x, count):
    found = []
    for _ in range(count):
        (y,) = pt.grad(y, x, create_graph=True)
        found.append(y.item())
    return found


def test_derivatives_are_right_to_any_order():
    x, t = leaf(0.5), np.tanh(0.5)
    assert derivatives(Cube.apply(x), x, 3) == [0.75, 3, 6]
    expected = [1 - t * t, -2 * t * (1 - t * t), (6 * t * t - 2) * (1 - t * t)]
    held = Tanh.apply(x)
    for y in (held, Tanh.apply(x) * 1, pt.tanh(x)):
        assert derivatives(y, x, 3) == pytest.approx(expected)


def test_a_saved_output_made_on_another_thread():
    def forward(ctx, x):
        y = on_thread(lambda: pt.exp(x.detach()))
        ctx.save_for_backward(y)
        return y

    x = leaf(1)
    y = layer(forward, lambda ctx, g: g * ctx.saved_tensor()[0]).apply(x)
    assert y.grad_fn.saved_tensor()[0] is y
    assert derivatives(y * x, x, 2) == pytest.approx([2 * np.e, 3 * np.e])


def test_once_differentiable_refuses_a_second_derivative():
    once = layer(Cube.forward, pt.once_differentiable(Cube.backward), "Once")
    x = leaf(2)
    (first,) = pt.grad(once.apply(x) + x * x, x, create_graph=True)
    close(first, [16])
    for again in (lambda: pt.grad(first, x, retain_graph=True), first.backward):
        with pytest.raises(RuntimeError, match="Once.backward is once_differentiable"):
            again()
    once.apply(x).backward()
    close(x.grad, [12])


@pytest.mark.parametrize("cube", [Cube.apply, lambda x: x**3])
def test_a_second_backward_needs_retain_graph(cube):
    x = leaf(2)
    y = cube(x)
    y.backward(retain_graph=True)
    y.backward()
    close(x.grad, [24])
    for again in (y.backward, lambda: pt.grad(y, x), (y + x).backward):
        with pytest.raises(RuntimeError, match="retain_graph=True"):
            again()
    close(x.grad, [24])


def test_backward_seeds_with_ones_and_skips_a_stopped_tensor():
    x = leaf(1, 2)
    Cube.apply(x).backward()
    close(x.grad, [3, 12])
    stopped = x * 2
    stopped.stop_gradient = True
    for tensor in (stopped, const(1, 2), x.detach()):
        with pytest.warns(pt.GradientWarning, match="no graph"):
            tensor.backward()
        assert tensor.grad is None
    close(x.grad, [3, 12])


class Peculiar(BaseException):
    pass


@pytest.mark.parametrize("place", ["forward", "backward", "hook"])
def test_an_exception_keeps_its_type_names_the_layer_and_leaks_nothing(place):
    seen = []

    def fail_in(here):
        if here == place:
            pt.set_grad_enabled(False)
            raise Peculiar(here)

    def forward(ctx, x):
        y = x * 2
        ctx.save_for_backward(x, y)
        seen.extend(map(weakref.ref, (ctx, x, y, y.storage())))
        fail_in("forward")
        return y

    def run():
        y = layer(forward, lambda ctx, g: fail_in("backward") or g, "Fragile").apply(x * 1)
        y.register_hook(lambda g: fail_in("hook"))
        (y + x).backward()

    x = leaf(1)
    try:
        run()
    except Peculiar as error:
        assert error.args == (place,) and "Fragile" in notes(error)
    else:
        pytest.fail("nothing was raised")
    assert pt.is_grad_enabled() and x.grad is None
    assert [reference() for reference in seen] == [None] * 4


def test_a_missing_method_fails_when_it_would_be_called():
    with pytest.raises(NotImplementedError, match="Custom has no forward"):
        layer(None, lambda ctx, g: g).apply(leaf(1))
    y = layer(lambda ctx, x: x * 2).apply(leaf(1))
    close(y, [2])
    with pytest.raises(NotImplementedError, match="Custom has no backward"):
        y.backward()


@pytest.mark.parametrize("where", [lambda f: f(), on_thread])
def test_backward_inside_backward(where):
    w = leaf(3)

    def forward(ctx, x, depth):
        ctx.x, ctx.depth = x.detach(), depth
        return x * w

    def backward(ctx, g):
        def inner():
            x = ctx.x.detach()
            x.stop_gradient = False
            with pt.enable_grad():
                y = nested.apply(x, ctx.depth - 1) if ctx.depth else x * w
            y.backward(g)
            return x.grad

        return where(inner)

    nested, x = layer(forward, backward), leaf(2)
    (nested.apply(x, 3) + w).backward()
    assert (x.grad.item(), w.grad.item()) == (3, 3)


def test_the_context_is_grad_fn_and_has_the_layers_name():
    contexts, names = [], []

    def forward(ctx, x):
        contexts.append(ctx)
        names.append(ctx.name())
        return x * 2

    x = leaf(1)
    named = layer(forward, lambda ctx, g: names.append(ctx.name()), "Named")
    y = named.apply(x)
    assert y.grad_fn is contexts[0] and x.grad_fn is None
    y.backward()
    del y
    names += [contexts[0].name(), named._backward_function().name()]
    assert names == ["NamedBackward"] * 4
    assert (x * x).grad_fn.name() == "multiply"


@pytest.mark.parametrize("target", ["leaf", "op", "layer"])
def test_hooks_run_in_order(target):
    x, seen = leaf(1), []
    h = x * 1
    _, y = TwoAndThree.apply(h)
    hooked = {"leaf": x, "op": h, "layer": y}[target]
    hooked.register_hook(lambda g: g + 1)
    hooked.register_hook(lambda g: seen.append(g.item()))
    removed = hooked.register_hook(lambda g: g * 1000)
    once = hooked.register_hook(lambda g: (once.remove(), g * 10)[1])
    assert removed.remove() and not removed.remove()
    first, second = (60, 6) if target == "layer" else (40, 4)
    y.backward(retain_graph=True)
    close(x.grad, [first])
    y.backward()
    close(x.grad, [first + second])
    assert seen == [2 if target == "layer" else 4] * 2


def test_bad_hooks_are_refused():
    with pytest.raises(RuntimeError, match="stop_gradient is True"):
        const(1).register_hook(print)
    with pytest.raises(TypeError, match="callable"):
        leaf(1).register_hook(3)
    for result, kind in ((1.0, TypeError), (const(1, 2), ValueError)):
        x = leaf(1)
        x.register_hook(lambda g, result=result: result)
        with pytest.raises(kind, match="a hook must return"):
            (x * 2).backward()
        assert x.grad is None


def test_a_gradient_that_user_code_overwrites_is_its_own():
    x, z, seed = leaf(1), leaf(1), const(1)
    a, b = x * 1, layer(lambda ctx, z: z * 1, lambda ctx, g: g.multiply_(7)).apply(z)
    a.register_hook(lambda g: g.multiply_(5))
    (a + b + x).backward(seed)
    assert (x.grad.item(), z.grad.item(), seed.item()) == (6, 7, 1)
    x.grad = z.grad = None
    (x + z).backward(seed)
    x.grad.zero_()
    assert (z.grad.item(), seed.item()) == (1, 1)


def test_a_node_that_saved_no_tensor_can_run_again():
    w = leaf(1, 2)
    tied = (w[::-1] * 3).reshape([2, 1]).T
    for _ in range(2):
        (tied * const(1, 2)).sum().backward()
    close(w.grad, [12, 6])


@pytest.mark.parametrize("all_or_nothing", [True, False])
def test_all_or_nothing_says_whether_a_failed_pass_changes_gradients(all_or_nothing):
    early, late = leaf(1), leaf(2)
    h = early * 1
    h.register_hook(lambda grad: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (h * late).backward(all_or_nothing=all_or_nothing)
    assert early.grad is None and (late.grad is None) == all_or_nothing


@pytest.mark.thread_unsafe(reason="traces the whole process")
@pytest.mark.iterations(1)
def test_accumulating_needs_no_second_set_of_gradients():
    weights = [pt.to_tensor(np.full((300, 300), 0.001), stop_gradient=False) for _ in range(16)]

    def micro_batch():
        h = pt.ones([1, 300], "float64")
        for w in weights:
            h = h @ w
        pt.backward(h.sum(), all_or_nothing=False)
        return tracemalloc.get_traced_memory()

    tracemalloc.start()
    try:
        held, first = micro_batch()[0], weights[0].grad.numpy()[0, 0]
        tracemalloc.reset_peak()
        assert micro_batch()[1] - held < 4 * weights[0].storage().nbytes
    finally:
        tracemalloc.stop()
    assert weights[0].grad.numpy()[0, 0] == 2 * first


def test_an_array_index_on_more_than_32_axes():
    x = pt.to_tensor(pt.ones([1] * 32 + [2]), stop_gradient=False)
    pt.recompute(lambda x: pt.exp(x[[0, 0]] - 1), x).sum().backward()
    assert x.grad.numpy().ravel().tolist() == [2, 2]


def test_next_functions_walks_a_graph():
    x = leaf(1)
    cube = Cube.apply(x)
    pair = TwoAndThree.apply(cube)
    y = pt.concat([const(1), pair[1] * 2])
    *_, (nothing, _), (product, index) = y.grad_fn.next_functions
    assert (nothing, product.name(), index) == (None, "multiply", 0)
    assert product.next_functions == ((pair[0].grad_fn, 1), (None, 0))
    assert pair[0].grad_fn.next_functions == ((cube.grad_fn, 0),)
    assert cube.grad_fn.next_functions == ((None, 0),)
