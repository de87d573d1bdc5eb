"""The corners of the ops that pick, order and measure. test_op_values.py has their derivatives."""

import numpy as np
import pytest

import pyobjpreserve.tensor as pt


@pytest.mark.parametrize("dtype", ["bool", "uint8", "float32"])
def test_ties_keep_their_order_in_both_directions(dtype):
    x = pt.to_tensor([1, 0, 1, 0], dtype)
    assert (x.argsort().tolist(), x.argsort().dtype) == ([1, 3, 0, 2], pt.int64)
    assert x.argsort(descending=True).tolist() == [0, 2, 1, 3]
    assert x.topk(pt.to_tensor([3]))[1].tolist() == [0, 2, 1]


def test_a_nan_is_the_largest():
    assert pt.topk([1.0, np.nan, np.inf], 2)[1].tolist() == [1, 2]


def test_dtypes_stay():
    whole, half = pt.to_tensor([-7, 7]), pt.full([4], 300, "float16")
    assert ((whole // 2).tolist(), (whole % 2).tolist()) == ([-4, 3], [1, 1])
    assert pt.scale(whole, 2.0).dtype == pt.int64
    assert (half.norm().item(), half.norm().dtype) == (600, pt.float16)
    assert (pt.empty_like(half).shape, pt.empty_like(half).dtype) == ((4,), pt.float16)


def test_contiguous_copies_only_if_it_must():
    x = pt.ones([2, 3])
    assert x.contiguous() is x and x.dim() == 2
    assert not x.T.is_contiguous() and x.T.contiguous().is_contiguous()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: x.slice([0, 1], [0], [1]), ValueError, "as many starts and ends"),
        (lambda x: x.gather([[0, 1]]), ValueError, "one list or column"),
        (lambda x: x.gather([0.5]), TypeError, "integer dtype"),
        (lambda x: x.gather([2]), IndexError, "out of bounds"),
        (lambda x: x[0].index_sample([0]), ValueError, "needs a matrix"),
        (lambda x: x.masked_select(x), TypeError, "mask of bools"),
        (lambda x: x.topk(4), ValueError, "size 3, not 4"),
        (lambda x: x.norm("nuc"), ValueError, "a number or 'fro'"),
        (lambda x: x.norm(2, [0, 1]), ValueError, "over several axes"),
        (lambda x: x.scale(act="numpy"), ValueError, "act must be"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(pt.ones([2, 3]))
