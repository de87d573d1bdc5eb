"""Programs that are legal, but probably lose or reroute a gradient; and ones that do not."""

import numpy as np
import pytest
import scipy.special
from layer_kit import close, const, layer, leaf, on_thread

import pyobjpreserve.tensor as pt

# No layer may be running on any other thread, or NumPy's reads pass in silence.
pytestmark = pytest.mark.thread_unsafe(reason="catches warnings")


def square_marked_apart(ctx, x):
    ctx.mark_not_inplace(x)
    return x.multiply_(x)


def step_outside_no_grad():
    (w := leaf(1)).backward()
    w -= 0.1 * w.grad


def second_order_through(read):
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    square = layer(forward, lambda ctx, g: g * 2 * read(ctx.saved_tensor()[0]))
    return lambda: pt.grad(square.apply(x := leaf(3)), x, create_graph=True)


SUSPECT = {
    "asarray": (lambda: np.asarray(leaf(1)), "detach"),
    "a list of losses": (lambda: np.mean([leaf(1)[0], leaf(2)[0]]), "detach"),
    "dlpack": (lambda: np.from_dlpack(leaf(1)), "detach"),
    "scipy": (lambda: scipy.special.softmax(leaf(1, 2)), "detach"),
    "no graph": (lambda: const(1).sum().backward(), "stop_gradient=False"),
    "where": (lambda: (x := leaf(0, 1)).where(x > 0, -1.0), r"where\(condition, x, y\)"),
    "-=": (step_outside_no_grad, "under no_grad"),
    "to_tensor of losses": (lambda: pt.to_tensor([leaf(1) * 2, leaf(2)]), "stack"),
    "Tensor of losses": (lambda: pt.Tensor(([1.0], leaf(2))), "stack"),
    "returned unwritten": (
        lambda: layer(lambda ctx, x: x, name="Reverse").apply(leaf(1) + 1),
        "Reverse.*mark_not_inplace",
    ),
    "written though apart": (
        lambda: layer(square_marked_apart, name="Squares").apply(leaf(3) * 1),
        "Squares.*mark_dirty",
    ),
}


@pytest.mark.parametrize("case", SUSPECT)
def test_the_warning_names_a_remedy_and_points_at_the_users_line(case):
    program, remedy = SUSPECT[case]
    with pytest.warns(pt.GradientWarning, match=remedy) as caught:
        program()
    assert case == "scipy" or {warning.filename for warning in caught} == {__file__}


@pytest.mark.parametrize("read", [np.asarray, pt.Tensor.numpy, pt.Tensor.tolist, float])
def test_values_taken_in_a_backward_that_is_recorded(read):
    with pytest.warns(pt.GradientWarning, match="once_differentiable"):
        second_order_through(read)()


def test_deliberate_reads_are_silent():
    x = leaf(2)
    assert x.numpy() == x.item() == float(x) == np.asarray(x.detach()) == np.argmax(x) + 2
    assert pt.to_tensor([x.detach(), x.detach()]).tolist() == [[2], [2]]
    with pt.no_grad():
        assert np.asarray(x) == 2
    total = x * 1
    total += x
    close(pt.grad(total, x)[0], [2])


def test_code_inside_a_layer_is_silent_on_any_thread():
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return pt.to_tensor(on_thread(lambda: np.asarray(x) ** 2))

    def backward(ctx, grad):
        return grad * (2 * np.asarray(ctx.saved_tensor()[0]))

    x = leaf(3)
    close(pt.grad(layer(forward, backward).apply(x), x)[0], [6])
    once = layer(forward, pt.once_differentiable(backward))
    close(pt.grad(once.apply(x), x, create_graph=True)[0], [6])


def test_a_gradient_for_a_buffer_that_an_earlier_call_filled_is_not_dropped_in_silence():
    AddInto = layer(lambda ctx, total, term: total.add_(term), lambda ctx, g: (g, g))
    total = const(0)
    AddInto.apply(total, leaf(1))
    with pytest.warns(pt.GradientWarning, match="goes nowhere.*mark_dirty"):
        AddInto.apply(total, leaf(2)).backward()
