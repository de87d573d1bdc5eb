"""Pickles that name a public function by the private module it used to live in."""

import pickle

import pytest

from pyobjpreserve import tensor as pt


@pytest.mark.parametrize(
    ("module", "name"),
    [("_math", "tanh"), ("_reductions", "softmax"), ("_random", "dropout"), ("_modes", "no_grad")],
)
def test_a_function_loads_under_its_former_module(module, name):
    data = f"cpyobjpreserve.tensor.{module}\n{name}\n.".encode()
    assert pickle.loads(data) is getattr(pt, name)
