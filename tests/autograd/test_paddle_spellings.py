"""Paddle's private names, and the writable properties of a context."""

import weakref

import pytest
from layer_kit import Cube, TwoAndThree, close, const, layer, leaf

import pyobjpreserve.tensor as pt


def test_clear_dataptr():
    x = leaf(2)
    h = x * 1
    y = Cube.apply(h)
    assert h._is_initialized()
    h._clear_dataptr()
    y._clear_dataptr()
    assert not h._is_initialized() and h.shape == (1,)
    y.backward()
    assert h._is_initialized() and x.grad.item() == 12


def test_a_bare_context_holds_restores_and_pops():
    ctx, a, b = Cube._backward_function(), const(1), const(2)
    assert isinstance(ctx, pt.PyLayerContext) and ctx.needs_input_grad == ()
    ctx._restore_held_tensors()
    ctx._hold_tensors((a, {"b": [b]}))
    ctx.save_for_backward(b)
    storage = weakref.ref(b.storage())
    a._clear_dataptr()
    b._clear_dataptr()
    ctx._pop_saved_impl(b)
    ctx._restore_held_tensors()
    assert a.item() == 1 and storage() is None and not b._is_initialized()


def test_a_bare_context_frees_what_it_holds():
    ctx, a = Cube._backward_function(), const(1)
    storage = weakref.ref(a.storage())
    ctx._hold_tensors(a)
    ctx.container = (a,)
    del a
    assert storage() is not None
    del ctx
    assert storage() is None


def test_a_context_can_hold_again_after_backward():
    def forward(ctx, x):
        ctx.hold(x)
        return x * 1

    y, a = layer(forward, lambda ctx, g: g).apply(leaf(1)), const(3)
    y.backward()
    y.grad_fn.hold(a)
    a.release_data()
    y.grad_fn.restore_held()
    close(a, [3])
    with pytest.raises(RuntimeError, match="retain_graph"):
        y.grad_fn.saved_tensor()


def test_the_properties_of_a_bare_context():
    ctx, a, b = Cube._backward_function(), const(1), const(2)
    assert ctx.container == ctx.non_differentiable == ctx.not_inplace_tensors == ()
    assert ctx.materialize_grads is ctx.grad_in_dtype_consistent is True
    ctx.materialize_grads = ctx.grad_in_dtype_consistent = False
    assert ctx.materialize_grads is ctx.grad_in_dtype_consistent is False
    ctx.non_differentiable, ctx.not_inplace_tensors = (a,), [b]
    assert ctx.non_differentiable[0] is a and ctx.not_inplace_tensors[0] is b

    ctx.container = a
    assert ctx.container is ctx.saved_tensor() is a
    ctx.container = [a, None, b]
    b._clear_dataptr()
    assert type(ctx.container) is list and ctx.container[2] is b and b.item() == 2
    ctx.container = None
    assert ctx.container is None
    for name in ("non_differentiable", "not_inplace_tensors"):
        with pytest.raises(TypeError, match="tensors"):
            setattr(ctx, name, (a, 1))
    assert Cube._backward_function().materialize_grads


def test_the_properties_take_effect_in_forward():
    def forward(ctx, x):
        flag = x * 0
        ctx.container = (x,)
        ctx.non_differentiable = (flag,)
        ctx.not_inplace_tensors = (x,)
        ctx.materialize_grads = False
        ctx.grad_in_dtype_consistent = False
        return x, flag

    def backward(ctx, g, g_flag):
        assert g_flag is None and g.dtype == pt.float64
        return g * ctx.container[0]

    x = leaf(3, dtype="float32")
    y, flag = layer(forward, backward).apply(x)
    assert y is not x and flag.stop_gradient
    (y * const(2)).backward()
    close(x.grad, [6])


def test_needs_input_grad_and_attributes():
    def forward(ctx, a, number, b):
        ctx.name, ctx.needs = "mine", ctx.needs_input_grad
        return a + b

    y = layer(forward, lambda ctx, g: None).apply(const(1), 0, leaf(1))
    assert (y.grad_fn.name, y.grad_fn.needs) == ("mine", (False, True))
    with pytest.raises(ValueError, match="Custom.backward returned 1 value"):
        y.backward()


def test_a_subclass_and_class_methods():
    class Scaled(TwoAndThree):
        factor = 10

        @classmethod
        def backward(cls, ctx, ga, gb):
            return cls.factor * TwoAndThree.backward(ctx, ga, gb)

    x = leaf(1)
    a, _ = Scaled.apply(prepare=None, x=x)
    a.backward()
    assert (a.grad_fn.name(), x.grad.item()) == ("ScaledBackward", 20)


def test_a_saved_output_whose_stop_gradient_forward_cleared_has_the_layers_history():
    def forward(ctx, x):
        y = pt.to_tensor(x.numpy() ** 2, stop_gradient=False)
        ctx.save_for_backward(y)
        return y

    x = leaf(3)
    y = layer(forward, lambda ctx, g: 2 * g * pt.sqrt(ctx.saved_tensor()[0])).apply(x)
    (first,) = pt.grad(y, x, create_graph=True)
    close(pt.grad(first * x, x)[0], [12])


def test_a_saved_parameter_that_is_also_returned_keeps_its_own_history():
    def forward(ctx, x):
        ctx.save_for_backward(w)
        return x * w, w

    x, w = leaf(3), leaf(5)
    y, _ = layer(forward, lambda ctx, g, _: g * ctx.saved_tensor()[0]).apply(x)
    close(pt.grad(pt.grad(y, x, create_graph=True), w)[0], [1])


def test_arguments_can_be_passed_by_their_documented_names():
    x = leaf(2)
    x.register_hook(fn=lambda g: 10 * g)
    y = Cube.apply(x)
    y.grad_fn.release_saved(t=x)
    close(pt.grad(y, x)[0], [120])


def test_the_autograd_module_and_paddles_keywords():
    assert (pt.autograd.PyLayer, pt.autograd.backward) == (pt.PyLayer, pt.backward)
    x = leaf(1)
    (x * 2).backward(grad_tensor=const(3))
    assert x.grad.item() == 6 and pt.grad(x * 2, x, only_inputs=True)[0].item() == 2
    with pytest.raises(ValueError, match="only_inputs must be True"):
        pt.grad(x * 2, x, only_inputs=False)
