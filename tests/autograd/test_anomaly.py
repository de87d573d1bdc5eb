"""detect_anomaly names what first made a NaN or an infinity."""

import asyncio

import numpy as np
import pytest
from layer_kit import close, const, layer, leaf, on_thread

import pyobjpreserve.tensor as pt

Root = layer(lambda ctx, x: [pt.sqrt(x)], lambda ctx, g: g / 0.0, "Root")


def the_model(op, x):
    return op(x * 2)


@pytest.mark.parametrize(
    ("op", "value", "message"),
    [
        (pt.sqrt, -1, "sqrt made a NaN"),
        (pt.log, 0, "log made an infinity"),
        (pt.exp, 1000, "exp made an infinity"),
        (lambda h: h - h, np.inf, "subtract made a NaN"),
        (Root.apply, -1, "Root made a NaN"),
        (lambda h: pt.recompute(pt.log, h), -1, "log made a NaN"),
    ],
)
@pytest.mark.parametrize("make", [leaf, const])
def test_forward(op, value, message, make):
    pattern = f"(?s)^{message} in its forward pass.*test_anomaly.py.*in the_model"
    with pytest.raises(RuntimeError, match=pattern), pt.detect_anomaly():
        the_model(op, make(1, value))


@pytest.mark.parametrize(("op", "name"), [(pt.sqrt, "sqrt"), (lambda h: Root.apply(h)[0], "Root")])
@pytest.mark.parametrize("forward_checked", [True, False])
def test_backward(op, name, forward_checked):
    def forward():
        return the_model(op, x) * 3

    x = leaf(0)
    y = pt.detect_anomaly()(forward)() if forward_checked else forward()
    where = r"in the_model\n.*op\(x \* 2\)" if forward_checked else "Run the forward pass under"
    with pytest.raises(RuntimeError, match=f"(?s)^{name}.* an infinity in its backward.*{where}"):
        (y.backward if forward_checked else pt.detect_anomaly()(y.backward))()
    assert x.grad is None


def test_values_that_were_given_are_not_blamed_on_an_op():
    x = leaf(1, 2)
    with pt.detect_anomaly():
        masked = pt.where(const(1, 0, dtype="bool"), x, -np.inf)
        close(pt.softmax(masked + 1), [1, 0])
        assert np.isnan((const(np.nan) * 2).item())
        (x * 2).backward(const(np.nan, 1))
    assert np.isnan(x.grad.tolist()[0])


def test_a_layer_may_use_infinities_inside():
    safe = layer(lambda ctx, x: pt.exp(pt.log(x)), lambda ctx, g: g + pt.exp(pt.log(g * 0)))
    x = leaf(0, 2)
    with pt.detect_anomaly():
        safe.apply(x).backward()
    close(x.grad, [1, 1])


def test_it_is_off_outside_the_block_and_on_other_threads():
    def infinite():
        with np.errstate(all="ignore"):
            y = pt.log(leaf(0))
        return y.item(), vars(y.grad_fn)

    settings = np.geterr()
    with pt.detect_anomaly():
        with pt.detect_anomaly():
            assert on_thread(infinite) == (-np.inf, {})
        with pytest.raises(RuntimeError, match="log"):
            infinite()
    assert infinite() == (-np.inf, {}) and np.geterr() == settings


def test_its_checks_are_not_reads_of_a_recomputed_function():
    double = layer(lambda ctx, x, unread: x * 2, lambda ctx, g: g * 2)
    x, unread = leaf(3), const(1)
    with pt.detect_anomaly():
        y = pt.recompute(lambda h: pt.square(double.apply(h, unread)), x)
    close(pt.grad(y, x)[0], [24])


def test_it_decorates_a_coroutine_function_and_refuses_a_generator():
    @pt.detect_anomaly()
    async def step():
        await asyncio.sleep(0)
        return pt.log(leaf(0))

    def steps():
        yield

    with pytest.raises(RuntimeError, match="log made an infinity"):
        asyncio.run(step())
    with pytest.raises(TypeError, match="with statement"):
        pt.detect_anomaly()(steps)
