"""Saved tensors, releasing data, and hooks on what is saved."""

import contextlib
import weakref

import numpy as np
import pytest
from layer_kit import Cube, Tanh, close, const, layer, leaf, on_thread, unchanged, undo

import pyobjpreserve.tensor as pt
from pyobjpreserve.testing import race

CUBES = [Cube.apply, lambda x: x**3]
TANHS = [Tanh.apply, pt.tanh]


def bare():
    return Cube._backward_function()


def copying_hooks():
    return pt.saved_tensors_hooks(lambda t: t.numpy(), pt.to_tensor)


def test_what_may_be_saved():
    ctx, a, b = bare(), const(1), leaf(2)
    assert ctx.saved_tensor() == ctx.saved_tensors == ()
    ctx.save_for_backward(a, None, [b, (a, None), []])
    first, nothing, nested = ctx.saved_tensor()
    assert first is a and nothing is None
    assert type(nested) is list and nested[0] is b and nested[2] == []
    assert type(nested[1]) is tuple and nested[1][0] is a and nested[1][1] is None
    for other in (1, "text", np.ones(1), {"key": a}):
        ctx.save_for_backward(other, [a, [other]])
        first, (tensor, [second]) = ctx.saved_tensor()
        assert first is second is other and tensor is a
    ctx.save_for_backward(b)
    (only,) = ctx.saved_tensors
    assert only is b


def test_a_saved_input_is_preserved():
    class Tagged(pt.Tensor):
        __slots__ = ("tag",)

    def backward(ctx, g):
        (saved,) = ctx.saved_tensor()
        assert saved is reference() and type(saved) is Tagged
        assert (saved.tag, saved.note) == (1, "kept")
        return g * saved, None

    def forward(ctx, x, c):
        ctx.save_for_backward(c)
        return x * c

    x, c = leaf(1), Tagged([5.0])
    c.tag, c.note, reference = 1, "kept", weakref.ref(c)
    y = layer(forward, backward).apply(x, c)
    del c
    y.backward()
    close(x.grad, [5])
    assert reference() is None


def test_a_saved_output_comes_back_as_itself_or_an_equal():
    x = leaf(0.5)
    y = Tanh.apply(x)
    ctx, reference = y.grad_fn, weakref.ref(y)
    assert ctx.saved_tensor()[0] is y
    del y
    assert reference() is None
    (again,) = ctx.saved_tensor()
    close(again, np.tanh([0.5]))
    assert again.grad_fn is ctx
    again.backward()
    close(x.grad, 1 - np.tanh([0.5]) ** 2)


@pytest.mark.parametrize("tanh", TANHS)
def test_a_saved_output_makes_no_cycle(tanh):
    y = tanh(leaf(0.5))
    references = [weakref.ref(part) for part in (y, y.grad_fn, y.storage())]
    del y
    assert [reference() for reference in references] == [None] * 3


PACKERS = {
    "no hooks": contextlib.nullcontext,
    "itself": lambda: pt.saved_tensors_hooks(unchanged, unchanged),
    "detach": lambda: pt.saved_tensors_hooks(lambda t: [t.detach()], lambda box: box[0]),
    "array": lambda: pt.saved_tensors_hooks(np.asarray, pt.from_numpy),
}


@pytest.mark.parametrize("hooks", PACKERS)
@pytest.mark.parametrize("alias", [unchanged, pt.Tensor.detach, lambda t: t[1:]])
def test_a_write_to_a_saved_tensor_is_refused_in_backward(hooks, alias):
    for op, name in ((Cube.apply, "Cube"), (pt.sin, "sin"), (Tanh.apply, "Tanh"), (pt.exp, "exp")):
        x = leaf(1, 2)
        h = (x * 1).add_(1)
        with PACKERS[hooks]():
            y = op(h)
        changed, version = (h, 1) if name in ("Cube", "sin") else (y, 0)
        with pt.no_grad():
            alias(changed).add_(1)
        with pytest.raises(RuntimeError, match=f"{name}.*version {version}.*version {version + 1}"):
            y.backward()
        assert x.grad is None


@pytest.mark.parametrize("cube", CUBES)
def test_a_packed_copy_keeps_its_values(cube):
    x = leaf(2)
    h = x * 1
    with copying_hooks():
        y = cube(h)
    h.add_(1)
    y.backward()
    close(x.grad, [12])


def test_release_data_drops_the_data_and_keeps_the_rest():
    x = leaf(1, 2)
    y = x * 2
    y.grad = grad = const(5, 6)
    node, storage = y.grad_fn, weakref.ref(y.storage())
    y.release_data()
    y.release_data()
    assert storage() is None and not y.has_data
    assert (y.shape, y.dtype) == ((2,), pt.float64) and y.grad_fn is node and y.grad is grad
    assert "released" in repr(y) and "(2,)" in repr(y)
    readers = [y.numpy, y.tolist, y.clone, y.sum, y.zero_, y.storage, lambda: y[0], lambda: x + y]
    for read in (*readers, lambda: np.asarray(y), lambda: np.from_dlpack(y), lambda: Cube.apply(y)):
        with pytest.raises(RuntimeError, match="released"):
            read()


def test_release_data_leaves_aliases_alone():
    y = leaf(1, 2) * 2
    view, alias = y[1:], y.detach()
    y.release_data()
    close(view, [4])
    close(alias, [2, 4])


@pytest.mark.parametrize("hooks", ["no hooks", "itself"])
@pytest.mark.parametrize("kind", [0, 1], ids=["layer", "op"])
def test_a_tensor_released_after_being_saved_gives_the_right_gradient(kind, hooks):
    x = leaf(0.5)
    h = x * 1
    with PACKERS[hooks]():
        cubed, squashed = CUBES[kind](h), TANHS[kind](x)
    loss = cubed + squashed
    storages = [weakref.ref(t.storage()) for t in (h, squashed)]
    for tensor in (h, cubed, squashed):
        tensor.release_data()
    loss.backward()
    close(x.grad, 0.75 + 1 - np.tanh([0.5]) ** 2)
    assert not cubed.has_data
    if kind == 0:
        assert h.storage() is storages[0]() and squashed.storage() is storages[1]()
    else:
        assert not h.has_data and not squashed.has_data


def test_each_tensor_gets_its_own_storage_back():
    ctx, (a, b, c, empty) = bare(), (const(v) for v in (1, 2, 3, 4))
    empty.release_data()
    ctx.save_for_backward(None, empty, [a, None, b], c, a)
    ctx.release_saved(b)
    for tensor in (a, b, c):
        tensor.release_data()
    _, still_empty, (a2, _, b2), c2, a3 = ctx.saved_tensor()
    assert a2 is a3 is a and b2 is b and c2 is c and still_empty is empty
    assert (a.item(), c.item(), b.has_data, empty.has_data) == (1, 3, False, False)


def test_packing_does_not_undo_a_release_in_forward():
    def forward(ctx, h):
        y = Cube.forward(ctx, h)
        h.release_data()
        return y

    x = leaf(2)
    h = x * 1
    with copying_hooks():
        y = layer(forward, Cube.backward).apply(h)
    assert not h.has_data
    y.backward()
    close(x.grad, [12])


@pytest.mark.parametrize("tanh", TANHS)
@pytest.mark.parametrize("given", [None, [2.0, 3.0]])
def test_backward_from_a_released_output(tanh, given):
    x = leaf(0.5, 1)
    y = tanh(x)
    y.release_data()
    expected = (1 - np.tanh([0.5, 1]) ** 2) * (given or 1)
    seed = given and const(*given)
    close(pt.grad(y, x, seed, retain_graph=True)[0], expected)
    y.release_data()
    y.backward(seed)
    close(x.grad, expected)


@pytest.mark.parametrize("saved", ["input", "output"])
def test_release_saved_drops_the_contexts_hold(saved):
    h = leaf(2) * 1
    y = Cube.apply(h) if saved == "input" else Tanh.apply(h)
    tensor, ctx = h if saved == "input" else y, y.grad_fn
    storage = weakref.ref(tensor.storage())
    tensor.release_data()
    ctx.release_saved(const(1))
    ctx.release_saved(None)
    assert storage() is not None
    ctx.release_saved(tensor)
    assert storage() is None
    ctx.release_saved(tensor)
    assert ctx.saved_tensor()[0] is tensor and not tensor.has_data


def test_hold_keeps_and_restores_nested_tensors():
    ctx, tensors = bare(), [const(v) for v in range(4)]
    nest = [tensors[0], (1, "text", None, [tensors[1]]), {"key": {"deep": tensors[2]}}]
    nest.append(nest)
    ctx.hold(nest)
    ctx.hold({tensors[3]: "only a key"})
    for tensor in tensors:
        tensor.release_data()
    ctx.restore_held()
    ctx.restore_held()
    assert [t.item() for t in tensors[:3]] == [0, 1, 2] and not tensors[3].has_data
    nest.clear()


def test_hold_keeps_nothing_under_hooks():
    ctx, tensor = bare(), const(1)
    storage = weakref.ref(tensor.storage())
    with copying_hooks():
        ctx.hold([tensor])
    tensor.release_data()
    ctx.restore_held()
    assert storage() is None and not tensor.has_data


def holding(ctx, x):
    ctx.hold(x)
    return Cube.forward(ctx, x)


@pytest.mark.parametrize("hooks", ["no hooks", "itself", "detach"])
@pytest.mark.parametrize(
    "cube", [*CUBES, layer(holding, Cube.backward).apply, lambda h: pt.recompute(Cube.apply, h)]
)
def test_backward_frees_what_was_saved(cube, hooks):
    x = leaf(2)
    h = x * 1
    storage = weakref.ref(h.storage())
    with PACKERS[hooks]():
        y = cube(h)
    del h
    y.backward(retain_graph=True)
    assert storage() is not None
    y.backward()
    assert storage() is None
    assert (y.item(), x.grad.item()) == (8, 24)


def logging_hooks(log, tag):
    def pack(tensor):
        log.append((tag, tensor.item()))
        return tag, tensor.numpy()

    def unpack(packed):
        assert packed[0] == tag
        return pt.to_tensor(packed[1])

    return pt.saved_tensors_hooks(pack, unpack)


@pytest.mark.parametrize("cube", CUBES)
def test_hooks_nest_and_stay_on_their_thread(cube):
    log, xs = [], [leaf(v) for v in range(1, 6)]
    with logging_hooks(log, "outer"):
        ys = [cube(xs[0])]
        with logging_hooks(log, "inner"):
            ys += [cube(xs[1]), on_thread(lambda: cube(xs[2]))]
        ys.append(cube(xs[3]))
    ys.append(cube(xs[4]))
    on_thread(lambda: pt.backward(ys))
    assert log == [("outer", 1), ("inner", 2), ("outer", 4)]
    assert [x.grad.item() for x in xs] == [3, 12, 27, 48, 75]


def test_only_tensors_are_packed():
    def forward(ctx, a, b):
        ctx.save_for_backward(None, [a, (None, b)])
        return a * b

    def backward(ctx, g):
        nothing, nest = ctx.saved_tensor()
        assert nothing is None and (type(nest), type(nest[1])) == (list, tuple)
        return g * nest[1][1], g * nest[0]

    log, a, b = [], leaf(2), leaf(3)
    with logging_hooks(log, "only"):
        y = layer(forward, backward).apply(a, b)
    assert log == [("only", 2), ("only", 3)]
    da, db = pt.grad(y, [a, b], create_graph=True)
    assert (da.item(), db.item(), pt.grad(da, b)[0].item()) == (3, 2, 1)


def test_bad_hooks_are_refused():
    with pytest.raises(TypeError, match="two functions"):
        pt.saved_tensors_hooks(None, unchanged)
    for value, kind in ((None, TypeError), (const(1, 2), ValueError)):
        with pt.saved_tensors_hooks(unchanged, lambda _, value=value: value):
            y = pt.exp(leaf(1))
        with pytest.raises(kind, match="unpack"):
            y.backward()


class Model:
    def __call__(self, x):
        return pt.sin(x * self.weight) * self.weight


def capturing(route, w):
    if route == "closure":
        return lambda x: pt.sin(x * w) * w
    if route == "global":
        namespace = {"pt": pt, "w": w}
        undo.append(namespace.clear)
        return eval("lambda x: pt.sin(x * w) * w", namespace)
    model = Model()
    model.weight = w
    return model


@pytest.mark.parametrize("route", ["closure", "attribute", "global"])
@pytest.mark.parametrize("hooks", [contextlib.nullcontext, copying_hooks])
@pytest.mark.parametrize("use_grad", [False, True])
def test_recompute_reaches_captured_and_released_tensors(route, hooks, use_grad):
    def gradients(call, tracked, release):
        p, x = leaf(0.3, 0.7), (leaf if tracked else const)(1, 2)
        w, h = p * 2, x * 1
        fn = capturing(route, w)
        with hooks():
            middle = call(fn, h)
            y = call(fn, middle)
        for tensor in (w, h, middle, y) if release else ():
            tensor.release_data()
        leaves = [p, x] if tracked else [p]
        if use_grad:
            return [g.tolist() for g in pt.grad(y, leaves)]
        y.backward()
        return [t.grad.tolist() for t in leaves]

    for tracked in (True, False):
        expected = gradients(lambda fn, x: fn(x), tracked, False)
        assert gradients(pt.recompute, tracked, False) == expected
        assert gradients(pt.recompute, tracked, True) == expected


def test_recompute_replays_random_draws():
    def work(call, seed):
        pt.seed(seed)
        x = leaf(*range(1, 33))
        y = call(lambda x: pt.dropout(x * x) * pt.randn([32], "float64"), x)
        between = pt.rand([2]).tolist()
        y.backward()
        close(x.grad, 2 * y.numpy() / x.numpy())
        return x.grad.tolist(), between, pt.rand([2]).tolist()

    expected = [work(lambda fn, x: fn(x), seed) for seed in (1, 2)]
    assert race(lambda: work(pt.recompute, 1), lambda: work(pt.recompute, 2), rounds=5) == expected


def test_a_narrow_unpacked_tensor_does_not_narrow_the_gradient():
    x = leaf(0)
    with pt.saved_tensors_hooks(lambda t: t.astype("float16"), lambda t: t):
        y = pt.tanh(x + 0.5)
    assert pt.grad(y * 1e-9, x)[0].item() * 1e9 == pytest.approx(0.7864, rel=1e-3)
