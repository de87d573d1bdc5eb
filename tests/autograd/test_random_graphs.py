"""Random programs, checked against finite differences of the same program in plain NumPy.

A step that is refused with a documented error is left out of the program. POBJ_RANDOM_GRAPHS sets
how many programs run.
"""

import collections
import contextlib
import gc
import os
import random

import numpy as np
import pytest
from layer_kit import DoubleInPlace, Tanh, TwoAndThree, layer, on_thread, unchanged

import pyobjpreserve as po
import pyobjpreserve.tensor as pt

PROGRAMS = int(os.environ.get("POBJ_RANDOM_GRAPHS", "120"))
ONES = np.ones((3, 3))
REFUSALS = ("changed in place", "leaf that needs a gradient", "cannot change a tensor's shape")


def product_forward(ctx, pair):
    ctx.save_for_backward(None, list(pair))
    return pair[0] * pair[1]


def product_backward(ctx, g):
    _, (a, b) = ctx.saved_tensor()
    return g * b, g * a


def alias_forward(ctx, x):
    ctx.mark_not_inplace(x)
    return x


Product = layer(product_forward, product_backward)
Alias = layer(alias_forward, lambda ctx, g: g)
Keep = layer(lambda ctx, x: ctx.mark_dirty(x) or x, lambda ctx, g: g)
AddInto = layer(
    lambda ctx, total, term: ctx.mark_dirty(total) or total.add_(term), lambda ctx, g: (g, g)
)
ElsewhereDouble = layer(lambda ctx, x: on_thread(lambda: x.detach() * 2), lambda ctx, g: 2 * g)


def assign_row(a, b):
    a[:1] = (b * ONES)[1:2, : a.shape[1]]


def both(function):
    return function, function


# Each is a function of two tensors, and the same of two arrays.
OPS = [
    both(lambda a, b: a + b),
    both(lambda a, b: a - 0.5 * b),
    both(lambda a, b: a * b),
    both(lambda a, b: a / (2 + b * b)),
    both(lambda a, b: np.sin(a)),
    both(lambda a, b: np.tanh(a) * b),
    both(lambda a, b: (a * ONES) @ (b * ONES) / 3),
    both(lambda a, b: (a * ONES)[[0, 0, 2]] + b.mean()),
    (lambda a, b: Tanh.apply(a), lambda a, b: np.tanh(a)),
    (lambda a, b: Product.apply(pair=(a * ONES, b * ONES)), lambda a, b: a * b * ONES),
    (lambda a, b: Product.apply([a, a]), lambda a, b: a * a),
    (lambda a, b: TwoAndThree.apply(a)[1] / 3, lambda a, b: a * 1),
    (lambda a, b: ElsewhereDouble.apply(a) / 2, lambda a, b: a * 1),
    (lambda a, b: on_thread(lambda: pt.tanh(a * b)) * b, lambda a, b: np.tanh(a * b) * b),
    (lambda a, b: AddInto.apply(pt.zeros([3, 3], "float64"), a * ONES), lambda a, b: a * ONES),
]
VIEWS = [
    both(lambda a, b: a.T),
    both(lambda a, b: a[::-1]),
    both(lambda a, b: a[-1:]),
    (lambda a, b: a.split(len(a))[0], lambda a, b: a[:1]),
    (lambda a, b: Alias.apply(a), lambda a, b: a),
]
WRITES = [
    (pt.add_, lambda a, b: np.add(a, b, out=a)),
    (pt.multiply_, lambda a, b: np.multiply(a, b, out=a)),
    (lambda a, b: a.copy_(b + a), lambda a, b: np.copyto(a, b + a)),
    (lambda a, b: a.zero_(), lambda a, b: a.fill(0)),
    both(assign_row),
    (lambda a, b: a[::-1].add_(b), lambda a, b: np.add(a[::-1], b, out=a[::-1])),
    (lambda a, b: Keep.apply(a), lambda a, b: None),
    (lambda a, b: DoubleInPlace.apply(a), lambda a, b: np.multiply(a, 2, out=a)),
]


def segment(rng, depth):
    """Two or three steps under recompute. One operand is an argument and the other captured."""
    steps = [
        segment(rng, depth - 1) if depth and rng.random() < 0.3 else rng.choice(OPS)
        for _ in range(rng.randint(2, 3))
    ]

    def run(side, a, b):
        for step in steps:
            a = step[side](a, b)
        if side == 0:  # state on which nothing depends, which must change once for each call
            calls.add_(1)
            first_runs.extend([None] * (not pt.is_recomputing()))
            assert calls._peek_array() == len(first_runs)
        return a

    calls, first_runs = pt.zeros([]), []

    return lambda a, b: pt.recompute(lambda a: run(0, a, b), a), lambda a, b: run(1, a, b)


class Program:
    def __init__(self, seed, directory):
        self.rng = rng = random.Random(seed)
        self.draw = np.random.default_rng(seed).uniform
        self.blocks = [
            *[contextlib.nullcontext] * 6,
            lambda: pt.saved_tensors_hooks(pt.Tensor.numpy, unchanged),
            lambda: pt.saved_tensors_hooks(pt.Tensor.detach, unchanged),
            lambda: pt.offload_saved(directory, 0),
        ]
        self.start = [self.draw(-1, 1, (3, 3)) for _ in range(5)]
        self.values = [pt.to_tensor(v, stop_gradient=i > 2) for i, v in enumerate(self.start)]
        self.usable = list(range(5))
        self.steps, self.loss, self.written = [], self.values[0].sum(), False
        self.inputs, self.seen = [0, 1, 2], {}
        writing = rng.random() < 0.6
        for _ in range(rng.randint(5, 25)):
            self.grow(rng.choices(["op", "segment", "view", "write"], [5, 2, 2, 3 * writing])[0])
            if rng.random() < 0.2 and len(self.usable) > 4:
                self.retire(self.usable.pop(rng.randrange(3, len(self.usable))), True)
        for i in self.usable:
            self.retire(i, rng.random() < 0.3)

    def attempt(self, function, *operands):
        try:
            with self.rng.choice(self.blocks)():
                return True, function(*operands)
        except (RuntimeError, ValueError) as error:
            if not any(text in str(error) for text in REFUSALS):
                raise
            assert self.written or isinstance(error, ValueError), error
            return False, None

    def grow(self, kind):
        rng = self.rng
        i, j = rng.choice(self.usable[-4:]), rng.choice(self.usable)
        table = {"op": OPS, "view": VIEWS, "write": WRITES}
        step = segment(rng, 2) if kind == "segment" else rng.choice(table[kind])
        a, b = self.values[i], self.values[j]
        if step is WRITES[-1] and (i < 3 or a._guarded):
            return  # refused only after the layer has written
        if step is WRITES[2] and np.broadcast_shapes(a.shape, b.shape) != a.shape:
            return
        done, result = self.attempt(step[0], a, b)
        if not done or (kind != "write" and np.abs(result.numpy()).max() > 8):
            return  # large values would make finite differences inexact
        self.steps.append((kind, step[1], i, j))
        if kind == "write":
            self.written = True
            return
        index = len(self.values)
        self.usable.append(index)
        self.values.append(result)
        if kind != "view" and result.requires_grad and rng.random() < 0.3:
            seen = self.seen
            result.register_hook(lambda g: seen.update({index: g.numpy()}) or g * 1)
            self.inputs.append(index)

    def retire(self, i, release):
        tensor = self.values[i]
        weights = self.draw(-1, 1, tensor.shape)
        done, score = self.attempt(lambda: (np.tanh(tensor * 0.5) * weights).sum())
        if done:
            self.loss = self.loss + score
            self.steps.append(("score", weights, i, i))
        if release:
            tensor.release_data()
        if i not in self.inputs and self.rng.random() < 0.5:
            self.values[i] = None

    def reference(self, nudges):
        """The loss in NumPy, with some values moved as soon as they exist."""
        values = [v + nudges.get(i, 0) for i, v in enumerate(self.start)]
        loss = values[0].sum()
        for kind, step, i, j in self.steps:
            if kind == "score":
                loss += (np.tanh(values[i] * 0.5) * step).sum()
            elif kind == "write":
                step(values[i], values[j])
            else:
                result = step(values[i], values[j])
                values.append(result + nudges[len(values)] if len(values) in nudges else result)
        return loss

    def check_slope(self, i, grad):
        direction = self.draw(-1, 1, self.values[i].shape)
        up, down = (self.reference({i: h * direction}) for h in (1e-6, -1e-6))
        found = 0 if grad is None else (np.asarray(grad) * direction).sum()
        assert found == pytest.approx((up - down) / 2e-6, rel=1e-4, abs=1e-6)

    def check_curvature(self):
        x, direction = self.values[0], self.draw(-1, 1, (3, 3))
        (first,) = pt.grad(self.loss, x, create_graph=True)
        (second,) = pt.grad((first * direction).sum(), x, retain_graph=True, allow_unused=True)
        found = 0 if second is None else (second.numpy() * direction).sum()
        up, level, down = (self.reference({0: h * direction}) for h in (2e-5, 0, -2e-5))
        assert found == pytest.approx((up - 2 * level + down) / 4e-10, rel=1e-2, abs=1e-3)

    def check(self):
        assert self.loss.item() == pytest.approx(self.reference({}))
        # After a write, grad() of a tensor is that of its new values, which cannot be nudged here.
        steady = self.inputs[:3] if self.written else self.inputs
        wanted = self.rng.sample(steady, self.rng.randint(1, 3))
        tensors = [self.values[i] for i in wanted]
        partial = pt.grad(self.loss, tensors, retain_graph=True, allow_unused=True)
        for i, grad in zip(wanted, partial, strict=True):
            self.check_slope(i, grad)
        self.check_curvature()
        assert all(self.values[i].grad is None for i in self.inputs)
        self.seen.clear()
        self.loss.release_data()
        self.loss.backward()
        for i in self.inputs:
            self.check_slope(i, self.values[i].grad if i < 3 else self.seen.get(i))


def outcome(seed, directory):
    program = Program(seed, directory)
    try:
        program.check()
    except RuntimeError as error:
        if not program.written or "changed in place" not in str(error):
            raise
        return "refused"
    return "written" if program.written else "plain"


@pytest.mark.thread_unsafe(reason="counts the whole process")
@pytest.mark.iterations(1)
def test_random_programs_have_the_right_gradients_and_leak_nothing(tmp_path):
    outcomes = collections.Counter()
    gc.collect()
    before = po.live_count()
    for seed in range(PROGRAMS):
        try:
            result = outcome(seed, tmp_path)
            outcomes[result] += 1
            if result == "plain":
                assert po.live_count() == before, "freeing needed a collection"
            elif po.live_count() != before:  # a write can tie a tensor to its own history
                gc.collect()
                assert po.live_count() == before
        except BaseException as error:
            error.add_note(f"in the program of seed {seed}")
            raise
    assert min(outcomes["plain"], outcomes["written"]) > PROGRAMS / 8, outcomes
