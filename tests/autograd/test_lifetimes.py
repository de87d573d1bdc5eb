"""What a graph keeps alive, and when it is freed."""

import contextlib
import gc
import threading
import tracemalloc
import weakref

import numpy as np
import pytest
from layer_kit import Cube, Tanh, close, const, layer, leaf, on_thread, unchanged

import pyobjpreserve as po
import pyobjpreserve.tensor as pt

alone = pytest.mark.thread_unsafe(reason="drives the collector or counts the whole process")


class Weight(pt.Tensor):
    pass


@alone
def test_identity_survives_in_the_graph():
    x = Weight([1.0, 2.0], stop_gradient=False)
    (x * 2).backward()
    h = Cube.apply(x)
    y = pt.sin(h)
    loss = y.sum()
    getters = [lambda: x, lambda: x.grad, x.storage, lambda: h.grad_fn, lambda: y.grad_fn]
    references = []
    for number, get in enumerate(getters):
        assert get() is get()
        get().note = number
        references.append(weakref.ref(get()))
    x = h = y = getters = get = None
    gc.collect()
    assert [reference().note for reference in references] == [0, 1, 2, 3, 4]
    x = references[0]()
    assert type(x) is Weight and type(references[3]()) is Cube._backward_function
    loss.backward()
    assert x.grad is references[1]() and x.storage() is references[2]()
    close(x.grad, 2 + np.float32(np.cos([1, 8]) * [3, 12]))


def own_result(x):
    x.r = x * x


def ctx_to_output(x):
    y = Tanh.apply(x)
    y.grad_fn.output = y


def ctx_to_owner(x):
    y = Cube.apply(x)
    y.grad_fn.owner = {"loss": pt.exp(y * y).sum()}


def hook_on_leaf(x):
    x.register_hook(lambda g: g * x)


def hook_on_result(x):
    y = pt.exp(x * 2)
    y.register_hook(lambda g: g * y)


def identity_pack_hook(x):
    with pt.saved_tensors_hooks(unchanged, unchanged):
        Tanh.apply(pt.exp(x))


def grad_to_owner(x):
    (x * x).backward()
    x.grad.owner = x


def grad_with_history(x):
    (x.grad,) = pt.grad(Cube.apply(x), x, create_graph=True)


def own_grad(x):
    x.grad = x


def storage_to_owner(x):
    x.storage().owner = pt.sin(x)


def written_into_its_operand(x):
    y = x * 1
    y.add_(pt.sin(y))


def recomputed_owner(x):
    owner = []
    owner.append(pt.recompute(lambda: pt.sin(x) * (len(owner) + 1)))


@alone
@pytest.mark.parametrize(
    "tie",
    [
        *(own_result, ctx_to_output, ctx_to_owner, hook_on_leaf, hook_on_result),
        *(identity_pack_hook, grad_to_owner, grad_with_history, own_grad, storage_to_owner),
        *(written_into_its_operand, recomputed_owner),
    ],
)
def test_one_collection_frees_a_cycle(tie):
    before = po.live_count()
    x = leaf(1, 2)
    tie(x)
    reference = weakref.ref(x)
    del x
    assert reference() is not None, "this case makes no cycle"
    gc.collect()
    assert reference() is None and po.live_count() <= before


def on_small_stack(function):
    usual = threading.stack_size(256 * 1024)
    try:
        return on_thread(function)
    finally:
        threading.stack_size(usual)


def run_chain(step, length, hooks=contextlib.nullcontext, backward=True):
    before = po.live_count()
    y = x = leaf(1)
    with hooks():
        for _ in range(length):
            y = step(y)
    if backward:
        y.backward()
        close(x.grad, [1])
    del x, y
    assert po.live_count() == before


@alone
@pytest.mark.iterations(1)
def test_a_million_ops_run_backward_and_are_freed():
    on_small_stack(lambda: run_chain(lambda y: -y, 1_000_000))


@alone
@pytest.mark.iterations(1)
@pytest.mark.parametrize("backward", [True, False])
def test_long_chains_through_saved_tensors_are_freed(backward):
    def forward(ctx, x):
        ctx.input = x
        return x * 1

    def hooks():
        return pt.saved_tensors_hooks(pt.Tensor.detach, unchanged)

    attribute = layer(forward, lambda ctx, g: g)
    on_small_stack(lambda: run_chain(pt.abs, 10_000, backward=backward))
    on_small_stack(lambda: run_chain(pt.abs, 5000, hooks, backward))
    on_small_stack(lambda: run_chain(attribute.apply, 5000, backward=backward))
    on_small_stack(lambda: run_chain(lambda y: pt.recompute(pt.abs, y), 2000, backward=backward))


@pytest.mark.parametrize("export", [np.asarray, np.from_dlpack])
def test_exports_share_and_keep_the_memory(export):
    tensor = const(1, 2, 3) * 2
    array, storage = export(tensor[1:]), weakref.ref(tensor.storage())
    tensor.add_(1)
    assert array.tolist() == [5, 7]
    with pytest.raises(ValueError, match="read-only"):
        array[0] = 0
    with pytest.raises(ValueError, match="WRITEABLE"):
        array.flags.writeable = True
    tensor.release_data()
    del tensor
    assert storage() is not None and array.tolist() == [5, 7]
    del array
    assert storage() is None


MIB = 1 << 20
BUFFERS = {
    "op": lambda x: x * 2,
    "view": lambda x: (x * 2)[1:].T,
    "copying reshape": lambda x: x.T.reshape([-1]),
    "fancy index": lambda x: x[:, np.arange(512)],
    "layer": Tanh.apply,
    "saved": lambda x: pt.exp(x).sum(),
    "gradient": lambda x: pt.grad(x * x, x)[0],
}


@alone
@pytest.mark.parametrize("kind", BUFFERS)
def test_g8_a_buffer_is_freed_while_its_creator_is_blocked(kind):
    x = pt.to_tensor(np.ones((256, 512)), stop_gradient=False)  # 1 MiB

    def drop():
        held = tracemalloc.get_traced_memory()[0]
        box.clear()
        return held - tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        box = [BUFFERS[kind](x)]
        freed = on_thread(drop)  # this thread made the buffer, and waits in join()
    finally:
        tracemalloc.stop()
    assert freed > 0.95 * MIB
