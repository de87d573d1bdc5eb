import copy
import pickle
import weakref
from collections import deque

import numpy as np
import pytest

import pyobjpreserve.tensor as pt


class Parameter(pt.Tensor):
    __slots__ = ("rate",)

    def __init__(self, data, rate):
        super().__init__(data, stop_gradient=False)
        self.rate = rate


def test_ufuncs_that_are_ops_are_recorded():
    x = pt.to_tensor([1.0, 2.0], "float64", stop_gradient=False)
    y = np.array([3.0, 4.0]) * np.exp(x) + np.eye(2) @ x - np.float32(1) / x
    y.backward()
    expected = [3, 4] * np.exp([1, 2]) + 1 + [1, 0.25]
    np.testing.assert_allclose(x.grad.numpy(), expected)
    assert (np.array([1, 3]) > x).tolist() == [False, True]


def test_other_ufuncs_see_the_values_but_never_drop_a_gradient():
    x = pt.to_tensor([1.5, np.nan], stop_gradient=False)
    assert np.isnan(x).tolist() == [False, True]
    assert np.floor(x.detach())[0] == 1
    with pytest.raises(TypeError, match="lose a tensor's gradient"):
        np.arctan(x)
    with pytest.raises(TypeError, match="cannot write"):
        np.add(1, 1, out=x)
    total = np.ones(2)
    total += pt.ones([2])
    assert total.tolist() == [2, 2]


def test_numpy_functions_that_call_methods_work():
    x = pt.to_tensor([[1.0, 2.0], [3.0, 6.0]])
    assert [float(f(x)) for f in (np.sum, np.mean, np.max, np.min, np.argmax)] == [12, 3, 6, 1, 3]
    assert np.sum(x, axis=0, keepdims=True).tolist() == [[4, 8]]
    assert np.allclose(np.concatenate([x, x]), np.tile(x.numpy(), (2, 1)))
    with pytest.raises(TypeError, match="lose a tensor's gradient"):
        np.sum(pt.to_tensor(x, stop_gradient=False))


def test_an_exported_array_cannot_reach_the_storage():
    x = pt.arange(4)
    view = np.asarray(x)
    assert view.base.obj.base is x.storage()
    with pytest.raises(ValueError, match="WRITEABLE"):
        view.flags.writeable = True
    assert np.asarray(x, "float64").tolist() == [0, 1, 2, 3]
    assert np.array(x).flags.writeable and x.numpy().flags.writeable
    assert pt.from_numpy(view[1:]).storage() is x.storage()


def test_dlpack_shares_memory_both_ways():
    array = np.arange(6.0).reshape(2, 3)
    x = pt.from_dlpack(array.T)
    back = np.from_dlpack(x)
    x.add_(1)
    assert array[0, 0] == 1 and np.shares_memory(back, array) and not back.flags.writeable
    assert back.tolist() == array.T.tolist()
    assert pt.from_dlpack(x).storage() is x.storage()
    assert "dltensor" in repr(x.__dlpack__())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda v: pickle.loads(pickle.dumps(v))])
def test_copies_are_whole_and_independent(duplicate):
    x = Parameter([1.0, 2.0], rate=0.5)
    x.name, x.tags = "weights", ["a"]
    x.register_hook(lambda grad: grad * 10)
    x.sum().backward()
    y, same = duplicate([x, x])
    assert y is same and type(y) is Parameter
    assert (y.tolist(), y.grad.tolist(), y.stop_gradient) == ([1, 2], [10, 10], False)
    assert (y.rate, y.name, y.tags) == (0.5, "weights", ["a"]) and y.tags is not x.tags
    y.sum().backward()
    with pt.no_grad():
        y.zero_()
    assert (y.grad.tolist(), x.grad.tolist(), x.tolist()) == ([11, 11], [10, 10], [1, 2])
    with pytest.raises(RuntimeError, match="lose its history"):
        duplicate(x * 2)
    x.release_data()
    with pytest.raises(RuntimeError, match="released"):
        duplicate(x)


# What release 0.1 wrote for to_tensor([1.5, 2.0], stop_gradient=False) with a name and a .grad.
PICKLE_0_1 = (
    "8004956f010000000000008c086275696c74696e73948c07676574617474729493948c1470796f626a7072657365"
    "7276652e74656e736f72948c0654656e736f729493948c085f726573746f726594869452948c166e756d70792e5f"
    "636f72652e6d756c74696172726179948c0c5f7265636f6e7374727563749493948c056e756d7079948c076e6461"
    "727261799493944b0085944301629487945294284b014b028594680c8c0564747970659493948c02663494898887"
    "945294284b038c013c944e4e4e4affffffff4affffffff4b007494628943080000c03f00000040947494624e8694"
    "52947d94288c0d73746f705f6772616469656e7494898c04677261649468026805680686945294680b680e4b0085"
    "94681087945294284b014b02859468188943080000803f0000803f947494624e869452947d942868208868214e8c"
    "0a61747472696275746573947d948c05736c6f7473947d947562682d7d948c0b5f676976656e5f6e616d65948c01"
    "779473682f7d9475622e"
)


def test_pickles_of_earlier_releases_load():
    x = pickle.loads(bytes.fromhex(PICKLE_0_1))
    assert (x.tolist(), x.dtype, x.stop_gradient) == ([1.5, 2], pt.float32, False)
    assert (x.name, x.grad.tolist()) == ("w", [1, 1])


@pytest.mark.parametrize("data", [[1.0, 2.0], float("nan"), []])
def test_tensors_work_in_sets_dicts_and_weak_containers(data):
    x, y = pt.to_tensor(data), pt.to_tensor(data)
    keys, members = weakref.WeakKeyDictionary({x: 1, y: 2}), weakref.WeakSet([x])
    assert (x == x).tolist() == np.equal(data, data).tolist()
    y.release_data()
    assert {x: 1, y: 2}[y] == keys[y] == 2 and len({x, y, x}) == 2
    assert x in members and y not in members
    del keys[y], x
    assert len(keys) == len(members) == 0


def test_repr_and_numbers():
    x = pt.to_tensor([1.5, 2.0], stop_gradient=False)
    y = x * 2
    assert repr(x) == "Tensor([1.5, 2. ], shape=(2,), dtype=float32, stop_gradient=False)"
    assert (f"{y.sum():.2f}", float(x[0]), int(x[1]), len(x), 2 in x) == ("7.00", 1.5, 2, 2, True)
    assert [10, 20][pt.to_tensor(1)] == 20
    y.release_data()
    assert "<data released>" in repr(y) and "grad_fn=multiply" in repr(y)
    assert repr(pt.Tensor.__new__(pt.Tensor)) == "<uninitialised Tensor>"


@pytest.mark.parametrize(
    "function",
    [np.fft.fft, np.linalg.svd, lambda x: np.split(x, 2), lambda x: np.stack(deque([x, x]))],
)
def test_numpy_functions_lose_no_gradient_in_any_container_or_dtype(function):
    x = pt.to_tensor([[1.0, 2.0], [3.0, 6.0]], stop_gradient=False)
    with pytest.raises(TypeError, match="lose a tensor's gradient"):
        function(x)
    np.testing.assert_equal(function(x.detach()), function(x.numpy()))
    assert np.shape(x) == (2, 2) and len(np.nonzero(x)) == 2


def test_a_shape_works_as_paddles_list_and_as_a_tuple():
    shape = pt.ones([2, 3]).shape
    assert shape == [2, 3] and shape == (2, 3) and shape != [3, 2] and isinstance(shape, tuple)
    assert (shape[:-1] + [4], [4] + shape, shape + (1,)) == ((2, 4), [4, 2, 3], (2, 3, 1))  # noqa: RUF005
    assert {(2, 3): True}[shape] and repr(shape) == "(2, 3)"
    assert type(pickle.loads(pickle.dumps(shape))) is tuple


def test_a_list_is_extended_by_a_shape_in_place():
    shape = pt.ones([2, 3]).shape
    for _ in range(200):  # until the interpreter has specialised the loop
        sizes = same = [4]
        assert sizes + shape == [4, 2, 3] and same == [4]
        sizes += shape
        assert sizes is same and same == [4, 2, 3]
