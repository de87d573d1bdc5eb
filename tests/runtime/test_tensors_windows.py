"""Narrow windows in the life of a tensor: a release during a read, racing sums, an early birth."""

import sys
import threading

from isolation import isolated, tensors
from pauses import Paused

from stress.native import attached, borrow, foreign, take


def tensor_over_a_c_buffer():
    tensors()
    storage = attached.storage_new(4)
    tensor = take(attached.tensor_new(storage, 4))
    attached.release(storage)
    return tensor


def release_during(read, tensor):
    """Return what the paused read gives, once both it and the release have finished."""
    release = threading.Thread(target=tensor.release_data)
    release.start()
    release.join(0.2)
    assert attached.buffers_freed() == 0
    outcome = read.finish()
    release.join()
    assert not tensor.has_data
    return outcome


@isolated(hooks=True, needs_no_gil=True)
def test_release_data_waits_for_a_read_from_c():
    tensor = tensor_over_a_c_buffer()
    storage = release_during(Paused("load: read", foreign.tensor_read, borrow(tensor)), tensor)
    assert (attached.strong(storage), attached.buffers_freed()) == (1, 0)
    attached.release(storage)
    assert attached.buffers_freed() == 1


@isolated(hooks=True, needs_no_gil=True)
def test_release_data_waits_for_an_op():
    tensor = tensor_over_a_c_buffer()
    result = release_during(Paused("snapshot: read", lambda: tensor + 1), tensor)
    assert (result.tolist(), attached.buffers_freed()) == ([1, 1, 1, 1], 1)


@isolated()
def test_a_tensor_from_before_the_tensor_layer_was_imported_trains():
    storage = attached.storage_new(4)
    early = attached.tensor_new(storage, 4)
    attached.release(storage)
    assert "pyobjpreserve.tensor" not in sys.modules
    pt = tensors()
    x = take(early).add_(3)
    weight = pt.to_tensor([2.0] * 4, stop_gradient=False)
    (x * weight).sum().backward()
    x.grad = weight.grad
    assert (x.stop_gradient, x.is_leaf, x.grad.tolist()) == (True, True, [3] * 4)


@isolated("first", "assigned", hooks=True)
def test_a_pass_that_loses_the_race_for_grad_adds_again(kind):
    pt = tensors()
    x = pt.to_tensor([1.0], stop_gradient=False)
    if kind == "assigned":
        x.grad = pt.zeros([1])
    slow = Paused("grad: about to swap", (x * 2).backward)
    (x * 3).backward()
    slow.finish()
    assert x.grad.tolist() == [5]
