"""A layer's call takes a native shortcut when it can. Random layers must not be able to tell."""

import random
import re
import warnings

import pytest
from layer_kit import const, layer, leaf

import pyobjpreserve.tensor as pt
from pyobjpreserve.tensor._layers import _pylayer

ARGUMENTS = [
    lambda: leaf(1, 2),
    lambda: leaf(3, 4) * 2,
    lambda: const(5, 6),
    lambda: 7,
    lambda: None,
]
RESULTS = [
    lambda ctx, x: x * 2,
    lambda ctx, x: x * 2,
    lambda ctx, x: x,
    lambda ctx, x: x[:],
    lambda ctx, x: x.clone().add_(1),
    lambda ctx, x: (x * 2, "label", x + 1),
    lambda ctx, x: ctx.mark_not_inplace(x) or x,
    lambda ctx, x: ctx.mark_dirty(x) or x.add_(1),
    lambda ctx, x: x.add_(1) * 1,
    lambda ctx, x: ctx.mark_non_differentiable(y := x * 1) or y,
    lambda ctx, x: ctx.save_for_backward(x, y := x * x) or y,
    lambda ctx, x: x.release_data() or const(0, 0),
    lambda ctx, x: None,
]
GRADIENTS = [
    lambda g: g,
    lambda g: 2 * g,
    lambda g: 3 * g,
    lambda g: None,
    lambda g: g[:1],
    lambda g: 1,
]


def attempt(function):
    try:
        return function()
    except (RuntimeError, ValueError, TypeError) as error:
        # The general path knows more names for an input.
        return type(error), re.sub(r"tensor_\d+_\d+| \(argument [^)]*\)", "", str(error))


def describe(value, inputs):
    if isinstance(value, tuple):
        return [describe(item, inputs) for item in value]
    if not isinstance(value, pt.Tensor):
        return value
    state = value.stop_gradient, value.is_leaf, value.inplace_version, attempt(value.tolist)
    usable = attempt(lambda: (value * 1).stop_gradient)
    return *state, usable, [value is each for each in inputs]


def observe(seed, apply):
    chance = random.Random(seed)
    values = [chance.choice(ARGUMENTS[:3])(), *(chance.choice(ARGUMENTS)() for _ in range(2))]
    inputs = [value for value in values if isinstance(value, pt.Tensor)]
    result, source = chance.choice(RESULTS), chance.choice(inputs)
    rules = [chance.choice(GRADIENTS) for _ in range(len(inputs) + chance.choice([-1, 0, 0, 0, 1]))]
    seen = []

    def forward(ctx, a, b, c):
        seen.append(ctx.needs_input_grad)
        return result(ctx, source)

    def backward(ctx, grad, *others):
        seen.append(describe(ctx.saved_tensor(), inputs))
        return tuple(rule(grad) for rule in rules)

    positional = chance.randint(0, 3)
    keywords = list(zip("abc", values, strict=True))[positional:]
    chance.shuffle(keywords)
    cls = layer(forward, backward)
    with warnings.catch_warnings(record=True, action="always") as caught:
        with pt.set_grad_enabled(chance.random() < 0.85):
            output = attempt(lambda: apply(cls, tuple(values[:positional]), dict(keywords)))
        seen += [describe(output, inputs), describe(tuple(inputs), inputs)]
        first = output[0] if isinstance(output, tuple) else output
        if isinstance(first, pt.Tensor):
            found = attempt(lambda: pt.grad(first, inputs, allow_unused=True))
            seen.append(describe(tuple(found), ()))
    return seen, [str(warning.message) for warning in caught]


@pytest.mark.thread_unsafe(reason="catches warnings")
@pytest.mark.iterations(1)
def test_the_shortcut_agrees_with_the_general_path():
    def in_full(cls, args, kwargs):
        return _pylayer._apply_in_full(cls._backward_function(), args, kwargs)

    for seed in range(1500):
        fast = observe(seed, lambda cls, args, kwargs: cls.apply(*args, **kwargs))
        assert fast == observe(seed, in_full), seed
