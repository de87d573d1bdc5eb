"""A running layer mutes warnings for its own tensors, on any thread, and for no others."""

import warnings

import numpy as np
import pytest
from layer_kit import const, layer, leaf, on_thread

import pyobjpreserve.tensor as pt

pytestmark = pytest.mark.thread_unsafe(reason="catches warnings")


def warns_on_a_pool(make):
    def read():
        with warnings.catch_warnings(record=True, action="always") as caught:
            np.asarray(make())
        return bool(caught)

    return on_thread(read)


@pytest.mark.parametrize("recording", [True, False])
def test_forward_mutes_its_inputs_and_what_comes_of_them_alone(recording):
    other, x = leaf(1), leaf(2, 3)
    earlier, seen = x * 2, {}

    def forward(ctx, items, *, keyword):
        cases = {
            "input": lambda: items[0],
            "keyword": lambda: keyword,
            "computed": lambda: items[0][:1] * keyword[1:] + 1,
            "other": lambda: other,
            "mixed": lambda: items[0] * other,
            "earlier": lambda: earlier,
            "new leaf": lambda: leaf(4),
        }
        seen.update({name: warns_on_a_pool(make) for name, make in cases.items()})
        return const(0)

    with pt.set_grad_enabled(recording):
        layer(forward).apply([x], keyword=leaf(5, 6) + 1)
    assert [name for name in seen if not seen[name]] == ["input", "keyword", "computed"]
    assert warns_on_a_pool(lambda: x)


def test_backward_mutes_its_inputs_outputs_and_saved_tensors():
    captured, other, seen = leaf(7), leaf(1), []

    def forward(ctx, x):
        ctx.x = x
        ctx.save_for_backward(y := x * 2, captured)
        return y

    def backward(ctx, grad):
        for tensor in (ctx.x, *ctx.saved_tensor(), loss, other):
            seen.append(warns_on_a_pool(lambda tensor=tensor: tensor))
        return grad

    loss = layer(forward, backward).apply(leaf(2) + 1).sum()
    loss.backward()
    assert seen == [False, False, False, True, True]


def test_a_call_that_fails_is_over():
    x = leaf(1)
    with pytest.raises(ZeroDivisionError):
        layer(lambda ctx, x: 1 / 0).apply(x)
    assert warns_on_a_pool(lambda: x)
