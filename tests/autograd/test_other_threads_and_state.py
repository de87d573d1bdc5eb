"""Layers and recomputed blocks that use a pool, or keep state between calls."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from layer_kit import close, const, layer, leaf, on_thread

import pyobjpreserve.tensor as pt


class Tagged(pt.Tensor):
    pass


def test_what_a_layer_makes_on_another_thread_is_its_own_result():
    x = leaf(1, 2)
    Doubles = layer(lambda ctx, x: on_thread(lambda: Tagged(x.numpy() * 2)), lambda ctx, g: 2 * g)
    y = Doubles.apply(x)
    assert type(y) is Tagged
    close(pt.grad(y, x)[0], [2, 2])


def test_what_another_thread_made_earlier_is_not():
    constant = on_thread(lambda: const(1))
    assert layer(lambda ctx, x: constant).apply(leaf(1)) is not constant and constant.stop_gradient


def test_a_recomputed_block_may_use_a_pool():
    x, w = leaf(0.3, 0.4), leaf(1, 2)
    with ThreadPoolExecutor(2) as pool:

        def block(x):
            left, right = pool.map(lambda k: pt.tanh(x * w * k), (1, 2))
            return left * right

        close(pt.grad(pt.recompute(block, x), w)[0], pt.grad(block(x), w)[0].numpy())


def guarded(state, mean):
    if not pt.is_recomputing():
        with pt.no_grad():
            state.running.multiply_(0.5).add_(mean)


def unguarded(state, mean):
    state.running.multiply_(0.5).add_(mean.detach())


def through_a_view(state, mean):
    state.running[...] = 0.5 * state.running + mean.detach()


def rebound(state, mean):
    if not pt.is_recomputing():
        state.running = 0.5 * state.running + mean.detach()


@pytest.mark.parametrize("update", [guarded, unguarded, through_a_view, rebound])
def test_a_recomputed_block_may_keep_running_statistics(update):
    def train(call):
        w, state = leaf(1, 2), SimpleNamespace(running=const(1, 1))

        def block(x):
            h = x * w
            update(state, mean := h.mean(0))
            return pt.tanh(h - mean)

        x = pt.to_tensor(np.array([[0.1, 0.2], [0.3, 0.5]]))
        (pt.square(call(block, x)) + call(block, 2 * x) ** 3).sum().backward()
        return w.grad.tolist(), state.running.tolist()

    assert train(pt.recompute) == train(lambda block, x: block(x))
    assert not pt.is_recomputing()


@pytest.mark.parametrize("use", [lambda s: s * 1, lambda s: s.item(), lambda s: s.detach()[0]])
def test_state_on_which_a_saved_tensor_depends_cannot_be_replayed(use):
    def block(x):
        with pt.no_grad():
            factor = use(scale.add_(1e-9))
        return pt.tanh(x * factor)

    scale = const(1)
    y = pt.recompute(block, leaf(1))
    with pytest.raises(RuntimeError, match="changed in place.*is_recomputing"):
        y.backward()
    assert scale.inplace_version == 1


def test_paddles_options_are_consumed_unless_the_function_names_them():
    x = leaf(1)
    close(pt.recompute(pt.exp, x, use_reentrant=False, preserve_rng_state=True), [np.e])
    close(pt.recompute(lambda x, use_reentrant: x * use_reentrant, x, use_reentrant=3), [3])
