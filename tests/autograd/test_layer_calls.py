"""How a layer is called, and what its backward takes and gives."""

import collections
import warnings
import weakref

import numpy as np
import pytest
from layer_kit import (
    Cube,
    DoubleInPlace,
    Same,
    TwoAndThree,
    close,
    const,
    layer,
    leaf,
)

import pyobjpreserve.tensor as pt


def test_gradients_of_keyword_arguments_follow_the_signature():
    def forward(ctx, a, scale=1, b=None, *, c, **rest):
        return a + b + c + sum(rest.values())

    numbered = layer(forward, lambda ctx, g: [k * g for k in (1, 2, 3, 4, 5)])
    a, b, c, z, y = (leaf(1) for _ in range(5))
    numbered.apply(z=z, c=c, y=y, b=b, scale=2, a=a).backward()
    assert [t.grad.item() for t in (a, b, c, z, y)] == [1, 2, 3, 4, 5]

    x = leaf(2)
    Cube.apply(x=x).backward()
    close(x.grad, [12])


@pytest.mark.parametrize("kind", [list, tuple])
def test_a_list_argument_takes_one_list_of_gradients(kind):
    def forward(ctx, parts, w):
        assert type(parts) is kind
        assert ctx.needs_input_grad == ((True, True), True)
        return parts[0] + parts[1] + w

    a, b, w = leaf(1), leaf(1), leaf(1)
    layer(forward, lambda ctx, g: ([g, 2 * g], 3 * g)).apply(kind([a, b]), w).backward()
    assert [t.grad.item() for t in (a, b, w)] == [1, 2, 3]

    for wrong in (lambda ctx, g: ([g], g), lambda ctx, g: ([g] * 3, g), lambda ctx, g: (g, g)):
        with pytest.raises(ValueError, match="'parts'.*list of 2"):
            layer(forward, wrong).apply(kind([a, b]), w).backward()


@pytest.mark.parametrize("wrap", [list, tuple, lambda grads: (grads,)])
def test_the_gradients_of_a_lone_list_argument_need_no_outer_tuple(wrap):
    a, b = leaf(1), leaf(1)
    total = layer(lambda ctx, parts: sum(parts), lambda ctx, g: wrap([g, 2 * g]))
    total.apply([a, b]).backward()
    assert (a.grad.item(), b.grad.item()) == (1, 2)
    with pytest.raises(ValueError, match="list of 3"):
        total.apply([a, b, a]).backward()


HIDERS = [lambda t: {"key": t}, lambda t: [[t]], lambda t: (1, {"key": [t]})]


@pytest.mark.parametrize("hide", HIDERS)
def test_a_hidden_tensor_warns_if_it_needs_a_gradient(hide):
    twice = layer(lambda ctx, x, extra: 2 * x, lambda ctx, g: 2 * g)
    x = leaf(1)
    with pytest.raises(UserWarning, match="Custom.*'extra'"):  # warnings are errors here
        twice.apply(x, hide(leaf(1)))
    twice.apply(x, hide(const(1))).backward()
    close(x.grad, [2])
    with pt.no_grad():
        close(twice.apply(x, hide(leaf(1))), [2])


@pytest.mark.thread_unsafe(reason="the warning filters are the whole process's")
def test_a_hidden_tensor_is_not_tracked():
    x, w = leaf(1), leaf(5)
    scaled = layer(lambda ctx, x, d: (x * d["w"], {"w": d["w"] * 1}), lambda ctx, g: 5 * g)
    with warnings.catch_warnings(record=True, action="always") as caught:
        y, rest = scaled.apply(x, {"w": w})
    assert [warning.filename for warning in caught] == [__file__] * 2
    y.backward()
    close(x.grad, [5])
    assert w.grad is None and rest["w"].stop_gradient


Pair = collections.namedtuple("Pair", "first second")


@pytest.mark.parametrize("make", [list, tuple, Pair._make])
def test_the_result_keeps_its_kind_of_container(make):
    x = leaf(1)
    both = layer(lambda ctx, x: make([x * 2, x * 3]), lambda ctx, a, b: 2 * a + 3 * b)
    result = both.apply(x)
    assert type(result) is type(make([0, 0]))
    (result[0] + 10 * result[1]).backward()
    close(x.grad, [32])
    assert type(layer(lambda ctx, x: (x * 2,)).apply(x)) is tuple


def test_results_may_hold_non_tensors_and_nested_lists():
    def backward(ctx, a, inner):
        assert type(inner) is list and len(inner) == 2
        return a + 2 * inner[0] + 3 * inner[1]

    x, token = leaf(1), object()
    mixed = layer(lambda ctx, x: (token, x * 1, None, [x * 2, "s", x * 3], [7]), backward)
    first, a, nothing, (b, text, c), plain = mixed.apply(x)
    assert (first, nothing, text, plain) == (token, None, "s", [7])
    (a + 10 * b + 100 * c).backward()
    close(x.grad, [321])


@pytest.mark.parametrize("result", [None, 1.5, (), [None, 2], {}, np.ones(2)])
@pytest.mark.parametrize("make", [leaf, const])
def test_a_result_with_no_tensor_is_refused(result, make):
    with pytest.raises(ValueError, match="Custom.forward must return a tensor"):
        layer(lambda ctx, x: result).apply(make(1))


def adder(backward):
    return layer(lambda ctx, a, number, b: a + b, backward, "Adder")


def test_values_that_backward_may_return():
    a, b = leaf(1, 2), leaf(3, 4)
    adder(lambda ctx, g: 2 * g).apply(a, 0, const(3, 4)).backward()
    close(a.grad, [2, 2])
    adder(lambda ctx, g: (None, 5 * g)).apply(a, 0, b).backward()
    close(a.grad, [2, 2])
    close(b.grad, [5, 5])
    for ignored in (const(1, 1), const(1), "anything"):
        stopped, b.grad = const(1, 2), None
        adder(lambda ctx, g, v=ignored: (v, g)).apply(stopped, 0, b).backward()
        close(b.grad, [1, 1])
        assert stopped.grad is None


@pytest.mark.parametrize(
    ("backward", "message"),
    [
        (lambda ctx, g: g, "Adder.backward returned 1 value.*2 tensor input"),
        (lambda ctx, g: (g, None, g), "Adder.backward returned 3 value.*2 tensor input"),
        (lambda ctx, g: (g, 1.0), "input 1.*Adder.*float"),
        (lambda ctx, g: (g.numpy(), g), "input 0.*Adder.*ndarray"),
        (lambda ctx, g: (g, g.sum()), r"input 1.*Adder.*shape \(\).*\(2,\)"),
        (lambda ctx, g: (g, pt.stack([g, g])), r"input 1.*Adder.*shape \(2, 2\)"),
    ],
)
def test_a_wrong_count_type_or_shape_of_gradients_is_refused(backward, message):
    a, b = leaf(1, 2), leaf(3, 4)
    with pytest.raises(ValueError, match=message):
        adder(backward).apply(a, 0, b).backward()
    assert a.grad is None and b.grad is None


@pytest.mark.parametrize(("op", "value", "slope"), [(Same, 5, 15), (DoubleInPlace, 10, 10)])
def test_a_returned_input_is_changed_in_place(op, value, slope):
    x = leaf(1)
    h = x * 5
    assert op.apply(h) is h
    assert (h.inplace_version, h.item()) == (1, value)
    h.backward()
    close(x.grad, [slope])


def test_a_saved_input_that_is_changed_in_place_is_a_saved_output():
    def forward(ctx, h):
        ctx.save_for_backward(h)
        return h.copy_(pt.exp(h))

    x = leaf(0.5)
    y = layer(forward, lambda ctx, g: g * ctx.saved_tensor()[0]).apply(x * 2)
    assert y.grad_fn.saved_tensor()[0] is y
    (first,) = pt.grad(y, x, create_graph=True)
    close(first, [2 * np.e])
    close(pt.grad(first, x)[0], [4 * np.e])
    y = layer(forward).apply(x * 2)
    node = weakref.ref(y.grad_fn)
    del y
    assert node() is None


def test_a_returned_leaf_is_refused_and_a_stopped_input_aliased():
    x, stopped = leaf(1), const(7)
    with pytest.raises(ValueError, match="mark_not_inplace"):
        Same.apply(x)
    assert x.is_leaf and x.inplace_version == 0

    y, alias = layer(lambda ctx, x, s: (x * 2, s), lambda ctx, g, _: 2 * g).apply(x, stopped)
    assert alias is not stopped and alias.storage() is stopped.storage()
    assert stopped.stop_gradient and stopped.grad_fn is None
    (y * alias).backward()
    close(x.grad, [14])


@pytest.mark.parametrize("is_leaf", [True, False])
def test_an_input_marked_not_in_place_comes_back_as_an_alias(is_leaf):
    x = leaf(1)
    given = x if is_leaf else x * 1
    history = given.grad_fn
    y = Same.apply(given, False)
    assert y is not given and y.storage() is given.storage()
    assert y.grad_fn.name() == "SameBackward"
    assert given.grad_fn is history and given.inplace_version == 0
    (y + 10 * given).backward()
    close(x.grad, [13])


def test_a_tensor_returned_twice_gets_two_gradients():
    x = leaf(1)
    a, b = layer(lambda ctx, x: (x * 1,) * 2, lambda ctx, a, b: a + 10 * b).apply(x)
    assert a is not b and a.storage() is b.storage()
    (2 * a + 3 * b).backward()
    close(x.grad, [32])


@pytest.mark.parametrize("make", [leaf, const, lambda v: leaf(v) * 1])
def test_a_captured_tensor_comes_back_as_an_alias(make):
    captured, x, z = make(4), leaf(1), leaf(1)
    before = captured.stop_gradient, captured.grad_fn
    fetch = layer(lambda ctx, x: captured, lambda ctx, g: g)
    a, b = fetch.apply(x), fetch.apply(z)
    assert a is not captured and a.storage() is b.storage() is captured.storage()
    (2 * a + 3 * b).backward()
    assert (x.grad.item(), z.grad.item(), captured.grad) == (2, 3, None)
    assert (captured.stop_gradient, captured.grad_fn) == before


def test_outputs_marked_non_differentiable_are_stopped():
    def forward(ctx, x):
        a, b, c = x * 1, x * 2, x * 3
        ctx.mark_non_differentiable(a)
        ctx.mark_non_differentiable(c)
        return a, b, c

    def backward(ctx, ga, gb, gc):
        assert ga.tolist() == gc.tolist() == [0, 0]
        return 2 * gb

    x = leaf(1, 2)
    a, b, c = layer(forward, backward).apply(x)
    assert [t.stop_gradient for t in (a, b, c)] == [True, False, True]
    (a + b + c).backward()
    close(x.grad, [2, 2])


@pytest.mark.parametrize("materialize", [None, True, False])
def test_an_unused_output_gives_zeros_or_none(materialize):
    def prepare(ctx, a, b):
        if materialize is not None:
            ctx.set_materialize_grads(materialize)

    x = leaf(1, 2)
    _, b = TwoAndThree.apply(x, prepare)
    b.backward()
    close(x.grad, [3, 3])
    unused = b.grad_fn.given[0]
    if materialize is False:
        assert unused is None
    else:
        assert (unused.tolist(), unused.dtype) == ([0, 0], pt.float64)


@pytest.mark.parametrize(("consistent", "seen"), [(True, pt.float32), (False, pt.float64)])
def test_gradients_are_cast_to_the_dtype_that_receives_them(consistent, seen):
    x = leaf(1, dtype="float16")
    h = x.astype("float32")
    a, _ = TwoAndThree.apply(h, lambda ctx, *_: ctx.set_grad_in_dtype_consistent(consistent))
    layer(lambda ctx, a: a * 1, lambda ctx, g: g.astype("float64") * 4).apply(a).backward()
    assert a.grad_fn.given[0].dtype == seen
    assert (x.grad.dtype, x.grad.item()) == (pt.float16, 8)


@pytest.mark.parametrize("dtype", ["int32", "bool"])
def test_integer_outputs_carry_history(dtype):
    def backward(ctx, g):
        assert g.dtype.kind == "f"
        return g

    x = leaf(1.7, 2.2)
    rounded = layer(lambda ctx, x: x.astype(dtype), backward)
    y = rounded.apply(x)
    assert y.dtype == dtype and not y.stop_gradient
    (y.cast("float32") * 0.25).backward()
    close(x.grad, [0.25, 0.25])
    rounded.apply(x).backward(const(0.5, 1.5))
    close(x.grad, [0.75, 1.75])


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("wrap", [lambda value: value, lambda value: [value]])
def test_a_gradient_with_no_axes_serves_an_input_of_one_element(wrap, create_graph):
    x = leaf(3)
    Sum = layer(lambda ctx, given: const(1), lambda ctx, grad: wrap((grad * 5).sum()))
    (found,) = pt.grad(Sum.apply(wrap(x * 2)), x, create_graph=create_graph)
    Sum.apply(wrap(x)).backward()
    assert (found.tolist(), x.grad.tolist()) == ([10], [5])
    with pytest.raises(ValueError, match=r"returned shape \(\), but it needs"):
        Sum.apply(wrap(leaf(1, 2))).backward()


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_gradient_of_one_element_serves_an_input_with_no_axes(create_graph):
    x = leaf(3)
    Loss = layer(lambda ctx, given: const(1), lambda ctx, grad: grad * 5)
    assert pt.grad(Loss.apply(x.sum()), x, create_graph=create_graph)[0].tolist() == [5]
