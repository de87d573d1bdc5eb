"""Writes by layers, hooks and early views: each gives the right value or an error."""

import threading
import time

import pytest
from layer_kit import Cube, close, const, layer, leaf

import pyobjpreserve.tensor as pt


def add_into(dirty):
    def forward(ctx, total, term):
        ctx.mark_dirty(*[total] * dirty)
        return total.add_(term)

    return layer(forward, lambda ctx, g: (None, g), "AddInto")


def test_a_stopped_buffer_that_a_layer_fills_cannot_pass_for_a_constant():
    total, w, AddInto = const(0), leaf(1), add_into(dirty=False)
    result = AddInto.apply(total, w)
    with pytest.raises(RuntimeError, match="by the layer AddInto.*mark_dirty"):
        3 * total
    assert total.stop_gradient and total.item() == 1
    close(pt.grad(3 * result + w, w)[0], [4])
    AddInto.apply(total, w).backward()  # it can still serve as a buffer,
    close(total.zero_() * w, [0])  # and is a constant again once it is overwritten


def test_a_stopped_buffer_that_is_marked_dirty_takes_the_history():
    total, w = const(0), leaf(1)
    assert add_into(dirty=True).apply(total, w) is total
    close(pt.grad(3 * total + w, w)[0], [4])


@pytest.mark.parametrize(
    "forward",
    [
        lambda ctx, x: ctx.mark_dirty(x) or x * 1,
        lambda ctx, x: ctx.mark_dirty(y := x * 1) or y,
        lambda ctx, x: ctx.mark_dirty(x) or ctx.mark_not_inplace(x) or x,
    ],
)
def test_only_a_returned_input_can_be_dirty(forward):
    with pytest.raises(ValueError, match="marks dirty"):
        layer(forward).apply(leaf(1) * 1)


@pytest.mark.parametrize("captured", [False, True])
def test_a_version_error_names_the_layer_that_wrote(captured):
    h = leaf(2) * 1
    y = Cube.apply(h)
    layer(lambda ctx, x: h.add_(1), name="Bumps").apply(leaf(0) if captured else h)
    with pytest.raises(RuntimeError, match="changed in place by the layer Bumps"):
        y.backward()


def test_a_hook_cannot_write_to_what_is_saved():
    w, x = leaf(1), leaf(3)
    hooks = pt.saved_tensors_hooks(lambda t: t.multiply_(4), lambda t: t / 4)
    with pytest.raises(RuntimeError, match="pack or unpack hook"), hooks:
        w * x
    with pt.saved_tensors_hooks(pt.Tensor.detach, lambda t: t.multiply_(4)):
        y = w * x
    with pytest.raises(RuntimeError, match="pack or unpack hook"):
        y.backward()
    with pt.saved_tensors_hooks(lambda t: t.clone().multiply_(4), lambda t: t.multiply_(0.25)):
        (w * x).backward()
    assert (w.item(), x.item(), w.grad.item()) == (1, 3, 3)


def test_a_view_from_before_its_base_became_a_parameter():
    w = const(1, 1)
    head = w[:1]
    w.stop_gradient = False
    for write in (lambda: head.add_(5), lambda: head.add_(leaf(5)), head.zero_):
        with pytest.raises(ValueError, match="overwrite a leaf that needs a gradient"):
            write()
    with pt.no_grad():
        head.add_(1)
    w.stop_gradient = True
    head.add_(1)
    assert w.tolist() == [3, 1]


def test_parameters_that_are_views_of_one_buffer_can_be_updated_through_it():
    flat = const(1, 2)
    first = flat[:1]
    first.stop_gradient = False
    assert flat.subtract_(1).tolist() == [0, 1] and first.item() == 0


@pytest.mark.thread_unsafe(reason="keeps both processors busy")
@pytest.mark.iterations(1)
def test_a_large_write_is_not_starved_by_small_ones():
    x, done = pt.zeros([8_000_001]), threading.Event()
    large, small, ticks = x[1:], x[:1], []

    def tick():
        deadline = time.monotonic() + 30
        while not done.wait(0.0005) and time.monotonic() < deadline:
            ticks.append(small.add_(1))
        ticks.append(done.is_set())

    (ticker := threading.Thread(target=tick)).start()
    for _ in range(10):
        large.add_(1)
    done.set()
    ticker.join()
    assert ticks.pop() is True
    assert (large.min().item(), small.item()) == (10, len(ticks))
