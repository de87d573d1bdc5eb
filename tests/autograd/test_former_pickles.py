"""Pickles that name a public function by the private module that a release kept it in."""

import pickle

import pytest

from pyobjpreserve import tensor as pt
from pyobjpreserve.tensor import _former_modules

STORED = {
    "_anomaly": "detect_anomaly",
    "_creation": "zeros to_tensor",
    "_engine": "backward grad",
    "_gradcheck": "gradcheck",
    "_inplace": "add_ copy_",
    "_math": "tanh",
    "_modes": "no_grad",
    "_offload": "offload_saved",
    "_pylayer": "once_differentiable",
    "_random": "dropout",
    "_recompute": "recompute",
    "_reductions": "softmax",
    "_shapes": "concat",
    "_convert": "is_tensor",
    "_graph._anomaly": "detect_anomaly",
    "_graph._engine": "backward grad",
    "_graph._gradcheck": "gradcheck",
    "_graph._inplace": "add_ copy_",
    "_graph._modes": "no_grad is_recomputing",
    "_layers._pylayer": "once_differentiable",
    "_ops._creation": "zeros to_tensor",
    "_saved._offload": "offload_saved",
    "_saved._recompute": "recompute",
}


@pytest.mark.parametrize("module", STORED)
def test_a_function_loads_under_its_former_module(module):
    for name in STORED[module].split():
        data = f"cpyobjpreserve.tensor.{module}\n{name}\n.".encode()
        assert pickle.loads(data) is getattr(pt, name)


def test_each_former_name_is_tried():
    assert set(_former_modules.NAMES) <= STORED.keys()
