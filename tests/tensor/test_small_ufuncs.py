"""Ops on a few floats skip NumPy's dispatch. They must give its bits, dtypes and warnings."""

import itertools
import warnings

import numpy as np
import pytest

import pyobjpreserve.tensor as pt
from pyobjpreserve.tensor._ops._table import SHARDING

UFUNC_OPS = [op for op in SHARDING if isinstance(op.forward, np.ufunc) and not op.forward.signature]
VALUES = np.random.default_rng(0).uniform(0.1, 3, (2, 3, 7))
EXTREMES = np.array([0, -1, 1e38, 1e-38, np.inf, np.nan])
NUMBERS = [2, 0, -1, 0.1, 0.5, (1 << 24) + 1, 1 << 70, 1e300, 1e-300, np.nan, True]


def outcome(function, *args):
    with warnings.catch_warnings(record=True, action="always") as caught, np.errstate(all="warn"):
        try:
            result = np.asarray(function(*args))
        except TypeError:
            return TypeError
    bits = result.tobytes() if result.dtype.itemsize <= 8 else result.tolist()
    return result.dtype, result.shape, bits, [str(warning.message) for warning in caught]


def operands(dtype, count):
    x, y = VALUES.astype(dtype)
    arrays = [x, x[0, :1].reshape(()), x[:0], x[:, ::2], x.T, EXTREMES.astype(dtype)]
    arrays.append(x.astype(x.dtype.newbyteorder()))
    if count == 1:
        return [(array,) for array in arrays]
    pairs = [
        (x, y),
        (x, y[0]),
        (x, y.astype("f8")),
        (x.T, y.T),
        (arrays[5], arrays[5][::-1].copy()),
    ]
    pairs += itertools.product(arrays, NUMBERS)
    return pairs + [pair[::-1] for pair in pairs]


@pytest.mark.thread_unsafe(reason="catches warnings")
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("op", UFUNC_OPS, ids=lambda op: op.name)
def test_an_op_does_what_its_ufunc_does(op, dtype):
    for args in operands(dtype, op.forward.nin):
        tensors = [pt.from_numpy(arg) if isinstance(arg, np.ndarray) else arg for arg in args]
        assert outcome(op, *tensors) == outcome(op.forward, *args), args


def test_errstate_is_obeyed():
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        pt.ones([2]) / 0
