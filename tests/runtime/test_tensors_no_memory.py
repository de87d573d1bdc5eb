"""G10 for the tensor layer: each allocation of a forward or backward pass fails in turn."""

import gc
import itertools

from isolation import isolated, tensors
from pauses import hooks

import pyobjpreserve as po


def model(pt):
    class Product(pt.PyLayer):
        @staticmethod
        def forward(ctx, *factors):
            ctx.save_for_backward(*factors)
            return factors[0] * factors[1]

        @staticmethod
        def backward(ctx, grad):
            a, b, *_ = ctx.saved_tensor()
            return grad * b, grad * a, *[None] * 8

    def forward(x):
        """2 * x**2, with enough inputs and nodes to outgrow every first array."""
        parts = [x * x, Product.apply(*[x] * 10), *(x * 0 for _ in range(20))]
        return pt.concat(parts)[:2]

    return forward


def failing_in_turn(function, prepare):
    """Yield (arguments, whether it failed) for each of the runtime's allocations, then for none.

    The errors are not kept: past 16, CPython raises one static instance, whose traceback stays.
    """
    for nth in itertools.count(1):
        arguments = prepare()
        fired, outcome = hooks().failing(nth, function, arguments, False)
        assert isinstance(outcome, MemoryError) == fired, (nth, outcome)
        del outcome
        yield arguments, fired
        if not fired:
            assert nth > 20
            return


@isolated(hooks=True)
def test_g10_a_forward_pass_without_memory_leaks_nothing():
    pt = tensors()
    x, forward = pt.to_tensor([3.0], stop_gradient=False), model(pt)
    for _ in failing_in_turn(forward, lambda: (x,)):
        gc.collect()
        assert (po.live_count(), po.counts(x).strong) == (2, 1)
        assert forward(x).tolist() == [9, 9]


@isolated(hooks=True)
def test_g10_a_backward_pass_without_memory_can_be_repeated():
    pt = tensors()
    forward = model(pt)

    def prepare():
        x = pt.to_tensor([3.0], stop_gradient=False)
        return x, forward(x)

    for (x, y), failed in failing_in_turn(lambda x, y: y.backward(None, True), prepare):
        if failed:
            assert x.grad is None
            y.backward()
        assert x.grad.tolist() == [12]
