"""In-place ops and views give the right gradient or a clear error, never a wrong one."""

import contextlib
import weakref

import numpy as np
import pytest
from layer_kit import Cube, DoubleInPlace, Same, close, const, layer, leaf, unchanged

import pyobjpreserve.tensor as pt

STALE = "shares its storage with one that was changed in place"


def put(index, value):
    def write(y, w):
        y[index] = value(y, w)

    return write


WRITES = {
    "add": lambda y, w: y.add_(w * w),
    "subtract": lambda y, w: y.subtract_(w[0]),
    "multiply": lambda y, w: y.multiply_(w),
    "scale": lambda y, w: y.multiply_(3),
    "square": lambda y, w: y.multiply_(y),
    "multiply by own view": lambda y, w: y.multiply_(y[::-1]),
    "add own view": lambda y, w: y.add_(y[::-1]),
    "zero": lambda y, w: y.zero_(),
    "copy": lambda y, w: y.copy_(w[1]),
    "item": put(1, lambda y, w: w[2] * w[0]),
    "constant item": put(slice(2), lambda y, w: 5),
    "overlap": put(slice(1, None), lambda y, w: y[:2]),
    "repeated index": put([0, 0, 2], lambda y, w: w),
    "mask": put(np.array([True, False, True]), lambda y, w: w[:2]),
    "layer": lambda y, w: DoubleInPlace.apply(y),
}


@pytest.mark.parametrize("name", WRITES)
@pytest.mark.parametrize("start", [lambda x: x * 2, lambda x: const(1, 2, 3)], ids=["h", "const"])
def test_a_write_has_the_right_gradient(name, start):
    def function(x, w):
        y = start(x)
        earlier = y * 3
        WRITES[name](y, w)
        assert y.inplace_version == 1
        return pt.sin(y) * x + earlier + w

    assert pt.gradcheck(function, [leaf(0.3, -0.4, 0.9), leaf(1.5, 0.2, -0.7)])


VIEWS = {
    "slice": lambda t: t[:2],
    "reshape": lambda t: t.reshape([3, 1]),
    "transpose": lambda t: t.T,
    "split": lambda t: t.split(3)[0],
    "not in place": lambda t: Same.apply(t, False),
}


@pytest.mark.parametrize("view", VIEWS)
def test_a_view_shares_the_version_and_is_refused_after_a_write(view):
    x = leaf(1, 2, 3)
    base = x * 1
    old = VIEWS[view](base)
    base.multiply_(2)
    assert old.storage() is base.storage() and old.inplace_version == 1
    assert old.numpy().flat[0] == 2
    with pytest.raises(RuntimeError, match=STALE):
        old.sum()
    VIEWS[view](base).flatten()[0].backward()
    close(x.grad, [6 if view == "not in place" else 2, 0, 0])


@pytest.mark.parametrize("view", [*VIEWS.values(), pt.no_grad(lambda t: t[:2])])
def test_a_view_of_a_constant_is_refused_once_that_gets_a_history(view):
    base = const(1, 2, 3)
    old, cut = view(base), base.detach()[:2]
    base.multiply_(leaf(2))
    with pytest.raises(RuntimeError, match=STALE):
        old.sum()
    assert cut.sum().item() == 6


def under_hooks(function):
    def call(tensor):
        with pt.saved_tensors_hooks(unchanged, unchanged):
            return function(tensor)

    return call


USES = {
    "op": pt.sin,
    "layer": Cube.apply,
    "backward": pt.backward,
    "add to": lambda t: t.add_(1),
    "zero": pt.zero_,
    "assign to": lambda t: t.__setitem__(0, 1),
    "copy from": lambda t: const(0, 0, 0).copy_(t),
    "assign from": lambda t: const(0, 0, 0).__setitem__(..., t),
    "recompute": lambda t: pt.recompute(pt.sin, t),
    "recompute under hooks": under_hooks(lambda t: pt.recompute(pt.sin, t)),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("make", [lambda: leaf(1, 2, 3) * 1, lambda: const(1, 2, 3)])
def test_a_base_is_refused_after_a_write_through_its_view(make, use):
    base, w = make(), leaf(5)
    view = base[:1].multiply_(w)
    with pytest.raises(RuntimeError, match=STALE):
        USES[use](base)
    assert base.tolist() == base.detach().clone().tolist() == [5, 2, 3]
    view.backward()
    close(w.grad, [1])


def test_a_layer_that_writes_to_a_view_leaves_its_base_behind():
    base = leaf(1, 2) * 1
    Same.apply(base[:1])
    close(base * 1, [1, 2])
    DoubleInPlace.apply(base[:1])
    with pytest.raises(RuntimeError, match=STALE):
        base.sum()


@pytest.mark.parametrize(
    "result",
    [
        lambda ctx, h: h + 0,
        lambda ctx, h: [h.reshape([1])],
        lambda ctx, h: ctx.mark_not_inplace(h) or h,
    ],
)
@pytest.mark.filterwarnings("ignore:.*marked not in place")
def test_an_input_that_a_layer_overwrites_but_does_not_return_is_refused(result):
    def forward(ctx, number, calls, h):
        calls.add_(1)
        return result(ctx, h.multiply_(3))

    x, calls = leaf(2), const(0)
    h = x * 1
    y = layer(forward, lambda ctx, g: (None, 3 * g)).apply(0, calls, h)
    with pytest.raises(RuntimeError, match=STALE):
        h.backward()
    (sum(y) * calls).backward()
    close(x.grad, [3])


def test_a_layer_saves_writes_and_releases_its_input():
    def forward(ctx, h):
        ctx.save_for_backward(h)
        h.copy_(pt.exp(h)).release_data()
        return h

    x = leaf(1)
    y = layer(forward, lambda ctx, g: g * ctx.saved_tensor()[0]).apply(x * 1)
    (first,) = pt.grad(y, x, create_graph=True)
    close(first, [np.e])
    close(pt.grad(first, x)[0], [np.e])
    layer(forward, lambda ctx, g: g * ctx.saved_tensor()[0]).apply(x * 1).backward()
    close(x.grad, [np.e])


@pytest.mark.parametrize("returned", [True, False])
def test_a_layer_that_writes_to_a_view_and_releases_it_leaves_its_base_behind(returned):
    def forward(ctx, view):
        copy = view.multiply_(2).clone()
        view.release_data()
        return view if returned else copy

    base = leaf(1, 2) * 1
    layer(forward).apply(base[:1])
    with pytest.raises(RuntimeError, match=STALE):
        base.sum()


def test_a_layer_cannot_hide_a_write_to_a_view_of_a_leaf_by_releasing_it():
    with pytest.raises(ValueError, match="a view of a leaf"):
        layer(lambda ctx, view: view.zero_().release_data() or view).apply(leaf(1, 2)[:1])


def test_an_input_that_is_released_and_returned_counts_as_changed():
    x = leaf(2)
    h = x * 1
    y = Cube.apply(h)
    assert (
        layer(lambda ctx, h: ctx.mark_dirty(h) or h.release_data() or h, lambda ctx, g: -g).apply(h)
        is h
    )
    with pytest.raises(RuntimeError, match="saved at version 0 and is now at version 1"):
        pt.grad(y, x, create_graph=True)


def test_an_input_that_was_released_before_the_call_is_not_changed_in_place():
    x = leaf(2)
    h = x * 1
    y = Cube.apply(h)
    h.release_data()
    with pytest.raises(RuntimeError, match="released by release_data.*mark_not_inplace"):
        layer(lambda ctx, h: h).apply(h)
    negated = layer(lambda ctx, h: ctx.mark_not_inplace(h) or h, lambda ctx, g: -g).apply(h)
    close(pt.grad(negated, x, retain_graph=True)[0], [-1])
    close(pt.grad(pt.grad(y, x, create_graph=True), x)[0], [12])


def test_an_input_that_a_layer_releases_is_freed_at_once():
    def forward(ctx, h):
        storage = weakref.ref(h.storage())
        result = h * 2
        h.release_data()
        alive.append(storage() is not None)
        return result

    alive = []
    layer(forward).apply(leaf(1) * 1)
    assert alive == [False]


def test_each_of_several_saved_outputs_keeps_its_own_version_and_history():
    def forward(ctx, a, b, c, first_buffer, second_buffer):
        ctx.save_for_backward(second_buffer.copy_(pt.exp(2 * c)), b, a, b)
        ctx.save_for_backward(*ctx.saved_tensor(), first_buffer.copy_(pt.exp(c)))
        a.copy_(pt.exp(a))
        b.multiply_(3).copy_(pt.exp(b))
        return first_buffer, a, second_buffer, b

    def backward(ctx, g1, ga, g2, gb):
        second, b, a, _, first = ctx.saved_tensor()
        return ga * a, 3 * gb * b, g1 * first + 2 * g2 * second, None, None

    x = leaf(0)
    outputs = layer(forward, backward).apply(x * 1, x * 1, x * 1, const(0), const(0))
    for output, rate in zip(outputs, (1, 1, 2, 3), strict=True):
        (slope,) = pt.grad(output, x, create_graph=True)
        close(slope, [rate])
        close(pt.grad(slope, x, retain_graph=True)[0], [rate * rate])


@pytest.mark.parametrize("name", WRITES)
@pytest.mark.parametrize("target", [unchanged, lambda x: x[:]], ids=["leaf", "view"])
def test_a_leaf_that_needs_a_gradient_is_not_overwritten(name, target):
    x = leaf(1, 2, 3)
    with pytest.raises(ValueError, match="leaf that needs a gradient"):
        WRITES[name](target(x), const(1, 1, 1))
    assert x.is_leaf
    if name != "layer":  # its forward has run by then
        assert (x.tolist(), x.inplace_version) == ([1, 2, 3], 0)


def test_a_step_under_no_grad():
    x = leaf(1, 2)
    for expected in ([0.5, 1], [0.25, 0.5]):
        (x * x).backward()
        with pt.no_grad():
            assert x.subtract_(0.25 * x.grad) is x
        x.grad.zero_()
        close(x, expected)
    assert x.is_leaf and x.inplace_version == 2


def test_writes_to_constants_leave_their_views_usable():
    base, x = const(1, 2), leaf(1)
    view = base[1:]
    base.add_(1)
    view[0] = 7
    (view * x + base.sum()).backward()
    close(x.grad, [7])


def test_filling_a_buffer_row_by_row():
    x, buffer = leaf(1, 2), pt.zeros([3, 2], "float64")
    for i in range(3):
        buffer[i] = x * i
        buffer[i] += x
    buffer.backward()
    close(x.grad, [6, 6])


def test_a_refused_write_changes_nothing():
    x, frozen = const(1, 2, dtype="int32"), np.ones(2)
    frozen.flags.writeable = False
    for kind, write in [
        (ValueError, lambda: x.add_([[1], [2]])),
        (TypeError, lambda: x.multiply_(0.5)),
        (IndexError, lambda: x.__setitem__(2, 0)),
        (ValueError, lambda: x.copy_([1, 2, 3])),
        (ValueError, lambda: pt.from_numpy(frozen).zero_()),
    ]:
        with pytest.raises(kind):
            write()
    assert (x.tolist(), x.inplace_version, frozen.tolist()) == ([1, 2], 0, [1, 1])


def test_hooks_stay_with_the_old_values_and_retained_grads_follow():
    x, seen = leaf(1), []
    y = x * 1
    y.retain_grads()
    y.register_hook(lambda g: seen.append(g.item()))
    y.multiply_(3)
    (y * 2).backward()
    assert (seen, y.grad.item(), x.grad.item()) == ([6], 2, 6)


def test_a_saved_grad_that_backward_adds_to_is_noticed():
    x, w = leaf(1), leaf(1)
    (x * 2).backward()
    y = x.grad * w
    (x * 2).backward()
    with pytest.raises(RuntimeError, match="changed in place"):
        y.backward()


def test_an_assigned_grad_is_never_written_to():
    a, b, shared = leaf(1), leaf(1), const(10)
    a.grad = b.grad = shared
    (a + 2 * b).backward()
    b.grad = a.grad
    (a + 2 * b).backward()
    assert (a.grad.item(), b.grad.item(), shared.item()) == (12, 13, 10)


@pytest.mark.parametrize("hooks", [False, True])
def test_a_layer_that_changes_what_it_saved(hooks):
    def forward(ctx, h):
        ctx.save_for_backward(h)
        return h.add_(1) * 1

    block = pt.saved_tensors_hooks(unchanged, unchanged) if hooks else contextlib.nullcontext()
    with pytest.raises(RuntimeError, match="version 0.*version 1"), block:
        layer(forward, Cube.backward).apply(leaf(1) * 1).backward()


@pytest.mark.parametrize("by_keyword", [False, True])
@pytest.mark.parametrize("ending", [lambda: 1 / 0, lambda: None])
def test_a_layer_that_writes_and_then_fails_leaves_its_input_unusable(by_keyword, ending):
    def forward(ctx, untouched, written):
        written.multiply_(5)
        return ending()

    x, failing = leaf(3), layer(forward)
    a, b = x * 1, x * 1
    with pytest.raises((ZeroDivisionError, ValueError)):
        failing.apply(a, written=b) if by_keyword else failing.apply(a, b)
    close(pt.grad(a, x)[0], [1])
    with pytest.raises(RuntimeError, match="changed in place"):
        pt.grad(b, x)


@pytest.mark.parametrize("released", [False, True])
def test_a_stopped_buffer_that_a_layer_fills_saves_and_returns_is_a_saved_output(released):
    def forward(ctx, x, out):
        ctx.save_for_backward(out.copy_(x * x))
        if released:
            out.release_data()
        return out

    x, out = leaf(3), (leaf(0) * 1).add_(1).detach()  # its storage has had a recorded write
    y = layer(forward, lambda ctx, g: 2 * g * pt.sqrt(ctx.saved_tensor()[0])).apply(x, out)
    (first,) = pt.grad(y, x, create_graph=True)
    close(pt.grad(first * x, x)[0], [12])
    close(y * 2, [18])
    assert out.stop_gradient
