"""Pipelines against the same stages run in a row. Runs on threads and under mpiexec."""

import contextlib
import weakref

import numpy as np
import pytest
from ranks import ON_MPI, assert_same, each_size, four_ranks, on_ranks

import pyobjpreserve.distributed as dist
import pyobjpreserve.tensor as pt

RNG = np.random.default_rng(0)
INPUTS, TARGETS = (list(RNG.normal(size=(6, 2, 3))) for _ in range(2))
WEIGHTS = RNG.normal(size=(4, 3, 3))


class Dense(pt.PyLayer):
    @staticmethod
    def forward(ctx, x, w):
        y = pt.tanh(x @ w)
        ctx.save_for_backward(x, w, y)
        return y

    @staticmethod
    def backward(ctx, dy):
        x, w, y = ctx.saved_tensor()
        dz = dy * (1 - y * y)
        return dz @ w.T, x.T @ dz


def squared_error(output, target):
    return ((output - target) ** 2).mean()


def weights():
    return [pt.to_tensor(w, stop_gradient=False) for w in WEIGHTS]


def in_a_row(stages, loss_fn, count):
    total = 0
    for x, target in zip(INPUTS[:count], TARGETS, strict=False):
        x = pt.to_tensor(x)
        for stage in stages:
            x = stage(*x) if isinstance(x, tuple) else stage(x)
        total += loss_fn(x, target) / count
    total.backward()
    return total.item()


def compare(size, make_stages, count=6, around=contextlib.nullcontext):
    reference = weights()
    expected = in_a_row(make_stages(reference), squared_error, count)

    @on_ranks(size)
    def _():
        own, rank = weights(), dist.get_rank()
        pipeline = dist.Pipeline(make_stages(own), squared_error)
        for step in (1, 2):
            with around():
                assert_same(pipeline.forward_backward(INPUTS[:count], TARGETS[:count]), expected)
            assert all(w.has_data for w in own)
            if reference[rank].grad is None:
                assert own[rank].grad is None
            else:
                assert_same(own[rank].grad.numpy(), step * reference[rank].grad.numpy())


LAYERS = {
    "ops": lambda x, w: pt.tanh(x @ w),
    "layer": Dense.apply,
    "recompute": lambda x, w: pt.recompute(lambda h: Dense.apply(h, w) * h, x),
    "view": lambda x, w: (w @ x.T).T,
    "in place": lambda x, w: x.multiply_(2) @ w,
}


@each_size
@pytest.mark.iterations(1)
@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_loss_and_gradients(size, name, offload, tmp_path):
    def stages(ws):
        return [lambda x, w=w: LAYERS[name](x, w) for w in ws[:size]]

    around = (lambda: pt.offload_saved(tmp_path, 0)) if offload else contextlib.nullcontext
    compare(size, stages, 5, around)


@each_size
def test_fewer_micro_batches_than_stages(size):
    compare(size, lambda ws: [lambda x, w=w: x @ w for w in ws[:size]], 1)


@each_size
def test_tuples_with_parameters_masks_repeats_and_unused_tensors(size):
    def stages(ws):
        def first(x):
            h = x @ ws[0]
            return h, h, ws[0], x > 0, h * 2

        def last(h, again, w, mask, unused):
            return pt.where(mask, h @ w, again) @ ws[size - 1]

        return [first, *[lambda *tensors: tensors] * (size - 2), last]

    compare(size, stages)


@each_size
def test_a_stage_that_cuts_the_gradient(size):
    compare(size, lambda ws: [lambda x, w=w: x.detach() @ w for w in ws[:size]])


@each_size
def test_the_schedule_is_one_forward_one_backward_and_outputs_are_released(size):
    @on_ranks(size)
    def orders():
        w, order, outputs = weights()[0], [], []

        def stage(x):
            if dist.get_rank() < size - 1:
                assert not any(output.has_data for output in outputs)
            order.append("F")
            outputs.append(x @ w)
            outputs[-1].register_hook(lambda _: order.append("B"))
            return outputs[-1]

        dist.Pipeline([stage] * size, pt.sum).forward_backward(INPUTS)
        return "".join(order)

    for rank, order in enumerate(orders):
        ahead = size - 1 - rank
        assert order == "F" * ahead + "FB" * (6 - ahead) + "B" * ahead


@each_size
@pytest.mark.parametrize("trains", [True, False])
def test_a_stage_never_gets_far_ahead(size, trains):
    """With no gradient to wait for too."""
    done = []  # shared on threads only

    @on_ranks(size)
    def _():
        rank, made = dist.get_rank(), []
        w = pt.to_tensor(1.0, stop_gradient=not trains and rank < size - 1)

        def stage(x):
            made.append(None)
            if rank == 0 and not ON_MPI:
                assert len(made) - len(done) <= size
            return pt.tanh(x * w)

        def loss_fn(output):
            done.append(None)
            return output.sum()

        dist.Pipeline([stage] * size, loss_fn).forward_backward(INPUTS * 4)
        assert len(made) == 24


@pytest.mark.skipif(ON_MPI, reason="processes cannot share memory")
def test_threads_pass_the_storage_itself():
    sent, same = [], []

    def first(x):
        y = x * pt.to_tensor(2.0, stop_gradient=False)
        sent.append(weakref.ref(y.storage()))
        return y

    def second(x):
        same.append(x.storage() is sent[len(same)]())
        return x.sum()

    dist.launch(lambda: dist.Pipeline([first, second]).forward_backward(INPUTS), 2)
    assert same == [True] * 6


@each_size
def test_a_buffer_that_a_stage_reuses_is_copied(size):
    @on_ranks(size)
    def outputs():
        buffer = pt.zeros([2, 3], "float64")
        stages = [buffer.copy_, *[lambda x: x] * (size - 1)]
        found = dist.Pipeline(stages).forward(INPUTS if dist.get_rank() == 0 else None)
        return found and [output.numpy() for output in found]

    assert outputs[:-1] == [None] * (size - 1)
    assert_same(outputs[-1], INPUTS)


@four_ranks
def test_two_pipelines_with_stages_that_are_sharded():
    reference = weights()
    expected = in_a_row([lambda x, w=w: x @ w for w in reference[:2]], squared_error, 6)

    @on_ranks(4)
    def _():
        stage, lane = divmod(dist.get_rank(), 2)
        mesh = dist.ProcessMesh([2 * stage, 2 * stage + 1])
        w = dist.shard_tensor(WEIGHTS[stage], mesh, [dist.Shard(stage)], stop_gradient=False)
        stages = [(lambda x: x @ w) if i == stage else None for i in range(2)]
        pipeline = dist.Pipeline(stages, squared_error, ranks=[lane, lane + 2])
        assert_same(pipeline.forward_backward(INPUTS, TARGETS), expected)
        assert_same(w.grad.numpy(), reference[stage].grad.numpy())


@each_size
def test_an_error_names_its_stage_and_micro_batch(size):
    def run():
        calls = iter(range(3))
        stages = [lambda x: x * pt.to_tensor(1.0, stop_gradient=False)] * size
        stages[1] = lambda x: x * (1 / (2 - next(calls)))
        dist.Pipeline(stages, pt.sum).forward_backward(INPUTS)

    with pytest.raises(ZeroDivisionError) as caught:
        on_ranks(size)(run)
    assert "raised in pipeline stage 1, micro-batch 2" in caught.value.__notes__


@each_size
@pytest.mark.parametrize(
    ("stage", "loss_fn", "inputs", "targets", "kind", "message"),
    [
        (pt.tanh, squared_error, INPUTS, TARGETS[:2], ValueError, "6 micro-batches of inputs, 2"),
        (pt.tanh, pt.sum, [], None, ValueError, "no micro-batches"),
        (pt.tanh, pt.sum, INPUTS[0], None, TypeError, "sequence of micro-batches"),
        (pt.tanh, pt.sum, {"x": INPUTS}, None, TypeError, "sequence of micro-batches"),
        (pt.tanh, None, INPUTS, None, ValueError, "one number"),
        (pt.tanh, None, INPUTS, TARGETS, ValueError, "needs a loss_fn"),
        (pt.Tensor.numpy, pt.sum, INPUTS, None, TypeError, "must return a Tensor"),
        (None, pt.sum, INPUTS, None, TypeError, "is None on rank"),
    ],
)
def test_bad_input_is_named(size, stage, loss_fn, inputs, targets, kind, message):
    with pytest.raises(kind, match=message):
        on_ranks(size)(
            lambda: dist.Pipeline([stage] * size, loss_fn).forward_backward(inputs, targets)
        )


@each_size
def test_a_stage_may_run_backward_on_a_loss_of_its_own(size):
    def with_own_loss(x):
        (x * 10).sum().backward(retain_graph=True)
        return x

    @on_ranks(size)
    def _():
        w = pt.to_tensor(2.0, stop_gradient=False)
        stages = [lambda x: x * w, *[with_own_loss] * (size - 1)]
        dist.Pipeline(stages, pt.sum).forward_backward([pt.ones([1])])
        if dist.get_rank() == 0:
            assert w.grad.item() == 1 + 10 * (size - 1)
