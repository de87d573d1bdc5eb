"""What recompute notices about its second run, and what it lets pass."""

import collections
import contextlib
import os
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from layer_kit import Cube, close, const, layer, leaf, on_thread, unchanged

import pyobjpreserve.tensor as pt

MIXES = int(os.environ.get("POBJ_RANDOM_GRAPHS", "100"))
InNumpy = layer(lambda ctx, x: pt.to_tensor(x.numpy() * 1), lambda ctx, g: g)


def parameter(shape, dtype="float64"):
    return pt.to_tensor(np.random.default_rng(0).uniform(-1, 1, shape), dtype, False)


def halves():
    return pt.saved_tensors_hooks(lambda t: t.astype("float16"), lambda t: t.astype("float64"))


def blocks(directory):
    return {
        "nothing": contextlib.nullcontext,
        "offload": lambda: pt.offload_saved(directory, 0),
        "copies": lambda: pt.saved_tensors_hooks(pt.Tensor.numpy, unchanged),
        "halves": halves,
    }


each_block = pytest.mark.parametrize("around", blocks(None))
each_depth = pytest.mark.parametrize("depth", [1, 3])


def nested(depth, fn, h):
    return pt.recompute(lambda h: nested(depth - 1, fn, h * 1), h) if depth else fn(h)


@each_block
@each_depth
@pytest.mark.parametrize(
    "step",
    [
        lambda h, k: pt.tanh(h * (1 + k / 1000)),
        lambda h, k: pt.tanh(h[k]),
        lambda h, k: pt.tanh(h @ np.eye(40) * (1 + k / 1000)),
        lambda h, k: pt.tanh(h + pt.full([40], k / 1000)),
        lambda h, k: InNumpy.apply(h) * (np.random.default_rng(k).random(h.shape) < 0.8),
        lambda h, k: Cube.apply(InNumpy.apply(h) * (1 + k / 1000)),
        lambda h, k: pt.tanh(on_thread(lambda: h * (1 + k / 1000))),
    ],
)
def test_a_changed_variable_is_noticed(step, around, depth, tmp_path):
    k, x = 0, parameter([3, 40])
    with blocks(tmp_path)[around]():
        y = nested(depth, lambda h: step(h, k), x * 1)
    pt.grad(y, x, retain_graph=True)
    k = 1
    with pytest.raises(RuntimeError, match="computed other values"):
        y.backward()


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("beside", [0, -np.inf, np.nan])
def test_one_changed_element_is_noticed_anywhere(dtype, beside):
    x = parameter([123, 457], dtype)
    for place in (0, 1, 29_999, x.size - 1):
        shift = np.zeros(x.shape, dtype)
        shift.flat[place - 1] = beside
        y = pt.recompute(lambda h, shift=shift: pt.square((h + shift).T), x)
        pt.grad(y, x, retain_graph=True)
        shift.flat[place] = 0.5
        with pytest.raises(RuntimeError, match="computed other values"):
            y.backward()


@each_depth
@pytest.mark.parametrize(
    "step",
    [
        lambda h: pt.sin(h * 5000) * (h > 0.3),
        lambda h: pt.square(h.mean() - h.detach().mean()) + pt.relu(h).T.reshape(h.shape),
        lambda h: pt.dropout(pt.relu(InNumpy.apply(h) - 0.3)) ** 2,
        lambda h: pt.sin(InNumpy.apply(pt.sin(h * 5000))),
        lambda h: pt.exp(on_thread(lambda: h * 2)),
        lambda h: pt.exp(h.clone().add_(h)[::-1]),
    ],
)
def test_hooks_may_round_the_arguments(step, depth):
    x = parameter([30, 40])
    with halves():
        y = nested(depth, step, x * 1)
    assert pt.grad(y, x)[0].isfinite().all()


@pytest.mark.parametrize(
    "constant",
    [
        *(np.ones(()), np.ones((0, 1)), np.ones((1,) * 64), np.ones(99, bool)),
        *(np.ones(99, ">i8"), np.ones(99, np.longdouble), np.full(999, 1e308)),
    ],
)
def test_anything_can_be_compared(constant):
    x = leaf(0.5)
    y = pt.recompute(lambda h: h * pt.from_numpy(constant), x)
    assert pt.grad(y, x, pt.zeros_like(y))[0].item() == 0


@pytest.mark.parametrize(
    ("step", "is_exact"),
    [(unchanged, False), (lambda h: h @ np.eye(40), False), (InNumpy.apply, True)],
)
def test_only_an_argument_that_leaves_the_ops_is_kept_unrounded(step, is_exact):
    x = parameter([30, 40])
    with halves():
        y = pt.recompute(lambda h: pt.sin(step(h)), h := x * 1)
    h.zero_()
    error = np.abs(pt.grad(y, x)[0].numpy() - np.cos(x.numpy())).max()
    assert error < 1e-3 and (error < 1e-12) == is_exact


def test_hooks_may_change_the_order_in_memory():
    x = parameter([30, 40])
    with pt.saved_tensors_hooks(pt.Tensor.numpy, unchanged):
        y = pt.recompute(lambda h: pt.sin(h * 1), x.T)
    close(pt.grad(y, x)[0], np.cos(x.numpy()))


def test_a_dropout_on_another_thread_is_never_taken_for_the_first():
    x = parameter([8, 16])
    with ThreadPoolExecutor(1) as pool:
        for _ in range(30):
            y = pt.recompute(lambda h: pool.submit(pt.dropout, h, 0.1).result() @ x.T, x * 1)
            with pytest.raises(RuntimeError, match="on its own thread"):
                y.backward()


def fill_in_place(cache, w):
    cache["buffer"].copy_(pt.cos(cache["frequency"]))
    return cache["buffer"]


@each_block
@each_depth
@pytest.mark.parametrize(
    "fill",
    [
        lambda cache, w: pt.cos(cache["frequency"]),
        lambda cache, w: pt.exp(w),
        lambda cache, w: w / w.norm(),
        lambda cache, w: pt.randn([2], "float64"),
        fill_in_place,
    ],
)
def test_a_cache_may_be_filled_on_first_use(fill, around, depth, tmp_path):
    def gradients(depth, block):
        def fn(h):
            if "table" not in cache:
                cache["table"] = fill(cache, w)
            return pt.sin(pt.dropout(h * cache["table"] * w, 0.3))

        pt.seed(1)
        x, w, cache = parameter([8, 2]), leaf(0.3, 0.6), {"frequency": const(3, 4)}
        cache["buffer"] = const(0, 0)
        with block():
            y = nested(depth, fn, x * 1) + nested(depth, fn, x * 2)
        return np.concatenate([grad.numpy() for grad in pt.grad(y, [x, w])], axis=None)

    found, expected = gradients(depth, blocks(tmp_path)[around]), gradients(0, blocks(0)["nothing"])
    assert found == pytest.approx(expected, abs=0.05 if around == "halves" else 1e-12)


@pytest.mark.parametrize("is_captured", [False, True])
def test_without_a_cache_nothing_of_the_parameters_is_kept(is_captured):
    def fn(h=None):
        inside.append(weakref.ref((scale := pt.exp(w)).storage()))
        return pt.sin((data if h is None else h) * scale)

    w, data, inside = leaf(0), const(0), []
    y = pt.recompute(fn) if is_captured else pt.recompute(fn, data)
    assert inside[0]() is None
    close(pt.grad(y, w)[0], [0])


class Mix:
    """A random nest of recompute, offload, hooks and threads around a few steps.

    Some steps do not repeat. The plain program then takes the values that they had the first time.
    """

    def __init__(self, seed, directory):
        self.rng, self.blocks = random.Random(seed), blocks(directory)
        self.first, self.is_faithful, self.rounds = {}, True, False
        self.is_plain, self.draws = False, np.random.default_rng(seed)
        self.run = self.sequence(3)

    def sequence(self, depth):
        parts = [self.part(depth) for _ in range(self.rng.randint(1, 3))]

        def run(h):
            for part in parts:
                h = part(h)
            return h

        return run

    def part(self, depth):
        kind = self.rng.choice(
            ["step", "recompute", "recompute", "block", "thread"][: 1 + 4 * depth]
        )
        if kind == "step":
            return self.step()
        inner = self.sequence(depth - 1)
        if kind == "block":
            name = self.rng.choices(["offload", "copies", "halves"], [3, 3, 1])[0]
            self.rounds |= name == "halves"

        def run(h):
            if self.is_plain:
                return inner(h)
            if kind != "block":
                return (
                    pt.recompute(inner, h) if kind == "recompute" else on_thread(lambda: inner(h))
                )
            with self.blocks[name]():
                return inner(h)

        return run

    def step(self):
        key = object()

        def varying(value):
            first = self.first.setdefault(key, value)
            return first if self.is_plain else value

        def hooked(h):
            (h := h * 1).register_hook(lambda grad: grad * 0.5)
            return h

        def cached(h):
            if key not in self.first:
                self.first[key] = pt.cos(pt.ones([6], "float64"))
            return pt.sin(h * self.first[key])

        if self.rng.random() < 0.06:
            self.is_faithful = False
            return self.rng.choice(
                [
                    lambda h: pt.tanh(h * varying(self.draws.uniform(0.5, 1.5))),
                    lambda h: pt.sin(h * varying(self.draws.random(h.shape) < 0.9)),
                ]
            )
        steps = [lambda h: pt.tanh(h @ self.w), lambda h: Cube.apply(pt.sin(h)) + h, hooked, cached]
        return self.rng.choice([*steps, lambda h: pt.sin(InNumpy.apply(h) * self.w[0])])

    def gradients(self):
        x, self.w = parameter([20, 6]), parameter([6, 6])
        y = self.run(x * 1) * self.w[1]
        on_thread(y.backward) if self.rng.random() < 0.3 else y.backward()
        return np.concatenate([x.grad.numpy(), self.w.grad.numpy()])


@pytest.mark.iterations(1)
def test_any_mix_gives_the_plain_gradients_or_an_error(tmp_path):
    outcomes = collections.Counter()
    for seed in range(MIXES):
        mix = Mix(seed, tmp_path)
        try:
            found = mix.gradients()
        except RuntimeError as error:
            assert not mix.is_faithful and "the second run of" in str(error), seed
            outcomes["refused"] += 1
            continue
        mix.is_plain = True
        expected = mix.gradients()
        error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
        assert error < (0.02 if mix.rounds else 1e-12), seed
        outcomes["right"] += 1
    assert min(outcomes["refused"], outcomes["right"]) > MIXES / 10, outcomes
