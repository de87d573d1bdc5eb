import pytest

import pyobjpreserve.tensor as pt


class Square(pt.PyLayer):
    @staticmethod
    def forward(ctx, x, slope):
        ctx.save_for_backward(x)
        ctx.slope = slope
        return x * x

    @staticmethod
    def backward(ctx, dy):
        return dy * ctx.slope * ctx.saved_tensor()[0]


X = [0.5, -1.5]


def test_accepts_the_right_gradient_and_leaves_its_inputs_alone():
    x = pt.to_tensor(X, stop_gradient=False)
    assert pt.gradcheck(Square.apply, [x, 2.0]) is True
    assert (x.tolist(), x.grad, x.inplace_version) == (X, None, 0)


@pytest.mark.parametrize("slope", [2.0002, float("nan"), 0.0])
def test_rejects_a_slightly_wrong_gradient(slope):
    x = pt.to_tensor(X, stop_gradient=False)
    with pytest.raises(RuntimeError, match=r"output 0 at \(0,\) by input 0 at \(0,\)"):
        pt.gradcheck(Square.apply, [x, slope])
    assert pt.gradcheck(Square.apply, [x, slope], raise_exception=False) is False


def test_rejects_a_dropped_term_and_a_function_that_ignores_its_arguments():
    x = pt.to_tensor(X, stop_gradient=False)
    assert not pt.gradcheck(lambda v: v * v.detach(), x, raise_exception=False)
    with pytest.raises(RuntimeError, match="no gradient reaches"):
        pt.gradcheck(lambda _: x * x, x)
    with pytest.raises(ValueError, match="stop_gradient"):
        pt.gradcheck(pt.exp, x.detach())


def test_replays_random_draws():
    assert pt.gradcheck(lambda v: pt.dropout(v * v), pt.to_tensor(X * 4, stop_gradient=False))


def test_checks_the_tensors_in_a_list():
    a, b = (pt.to_tensor(X, stop_gradient=False) for _ in range(2))
    assert pt.gradcheck(lambda parts: parts[0] * parts[1] * parts[2], [(a, 2, b)])
    with pytest.raises(RuntimeError, match=r"by item 1 of input 1 at \(0,\)"):
        pt.gradcheck(lambda v, parts: v + parts[0] + Square.apply(parts[1], 3), [a, [a, b]])
