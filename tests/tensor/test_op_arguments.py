"""The dtypes that ops give, and the arguments that they take or refuse."""

import collections

import numpy as np
import pytest
from test_op_values import assigned

import pyobjpreserve.tensor as pt


def test_results_that_are_not_floats_have_no_history():
    x = pt.to_tensor([[1.5, -2.0], [0.0, 3.0]], stop_gradient=False)
    results = {
        "argmax": (x.argmax(), 3),
        "argmax along": (pt.argmax(x, 0, keepdim=True), [[0, 1]]),
        "cast": (x.astype("int32"), [[1, -2], [0, 3]]),
        "compare": ((x > 0) & ~(x >= 3) | (x == 0), [[True, False], [True, False]]),
        "reflected": ((0 < x) != (x <= 0), [[True, True], [True, True]]),  # noqa: SIM300
        "any": (x.any(1), [True, True]),
        "all": (pt.all(x, 0, keepdim=True), [[False, True]]),
        "numel": (x.numel(), 4),
        "equal_all": (pt.equal_all(x, x.T), False),
        "allclose": (x.allclose(x + 1e-9), True),
    }
    for name, (result, expected) in results.items():
        assert (result.tolist(), result.stop_gradient) == (expected, True), name


def test_promotion_is_numpys_and_python_scalars_do_not_widen():
    x = pt.ones([2])
    for result in (x * 2.5, 2 / x, x**2, pt.add(1e-3, x), pt.where(x > 0, x, 0.5), x * [0.5, 1]):
        assert result.dtype == pt.float32
    assert (x * np.float64(2)).dtype == (x + np.ones(2)).dtype == pt.float64
    assert (pt.ones([1], "float64") * [0.1]).tolist() == [0.1]
    assert (pt.ones([2], "int8") + 1).dtype == pt.int8
    assert pt.add(1.0, 2).tolist() == 3


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: x + pt.ones([4]), ValueError, "broadcast"),
        (lambda x: x + "1", TypeError, "unsupported operand"),
        (lambda x: pt.add(x, None), TypeError, "not Python objects"),
        (lambda x: x @ pt.ones([2, 2]), ValueError, "mismatch"),
        (lambda x: x @ 2, ValueError, "at least one axis"),
        (lambda x: x.sum(2), ValueError, "axis 2 is out of bounds"),
        (lambda x: x.sum([0, 0]), ValueError, "repeated axis"),
        (lambda x: x.sum(0.5), TypeError, "axis must be an integer"),
        (lambda x: x.reshape([4]), ValueError, "cannot reshape"),
        (lambda x: x.transpose([0]), ValueError, "each of the 2 axes"),
        (lambda x: x.flatten(1, 0), ValueError, "comes after"),
        (lambda x: x.split(2, 1), ValueError, "does not split"),
        (lambda x: x.split([4, -1], 1), ValueError, "does not split"),
        (lambda x: x[2], IndexError, "out of bounds"),
        (lambda x: x[0.5], IndexError, "an index must be"),
        (lambda x: pt.concat([]), ValueError, "at least one"),
        (lambda x: pt.stack([x, x.T]), ValueError, "equal shapes"),
        (lambda x: pt.cross_entropy(x, [0, 3]), ValueError, "label 3 is not one of the 3"),
        (lambda x: pt.cross_entropy(x, [0]), ValueError, r"labels of shape \(2,\)"),
        (lambda x: pt.cross_entropy(x, [0.0, 1.0]), ValueError, "integer dtype"),
        (lambda x: x * 1j, TypeError, "complex"),
        (lambda x: x.cast("str"), TypeError, "dtype must be"),
        (lambda x: x.dropout(1.5), ValueError, "probability"),
        (lambda x: x.unsqueeze(3), ValueError, "axis 3 is out of bounds"),
        (lambda x: x.expand([3]), ValueError, "cannot be broadcast"),
        (lambda x: x.expand([-1, 2, 3]), ValueError, "cannot be broadcast"),
        (lambda x: x.expand([2, 1]), ValueError, "cannot be broadcast"),
        (lambda x: x[0].tril(), ValueError, "at least two axes"),
        (lambda x: x.var(0, "float64"), TypeError, "unbiased"),
        (lambda x: x.take_along_axis([0], 0), ValueError, "as many axes"),
        (lambda x: x.take_along_axis([[0, 0]], 0), ValueError, "do not fit"),
        (lambda x: x.take_along_axis([[0.0]], 0), TypeError, "integer dtype"),
        (lambda x: x.take_along_axis([[2]], 0), IndexError, "out of bounds"),
        (lambda x: x[np.array([2])], IndexError, "out of bounds"),
        (lambda x: x[None] @ pt.ones([2, 2]), ValueError, "mismatch"),
        (lambda x: pt.einsum(x, "ij"), TypeError, "equation first"),
        (lambda x: pt.einsum("i1", x), ValueError, "must be letters"),
        (lambda x: pt.einsum("ij,jk", x), ValueError, "2 operand"),
        (lambda x: pt.einsum("i", x), ValueError, "does not fit"),
        (lambda x: pt.einsum("ij->k", x), ValueError, "'k' must occur"),
        (lambda x: pt.einsum("ii", x), ValueError, "equal sizes"),
        (lambda x: pt.einsum("ij,jk", x, x), ValueError, "'j' in .* has size 3"),
        (lambda x: x.set_value([1, 2, 3]), ValueError, r"needs the shape \(2, 3\)"),
        (bool, ValueError, "neither true nor false"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(pt.to_tensor(np.ones((2, 3)), stop_gradient=False))


def test_an_index_or_array_operand_changed_later_does_not_change_the_gradient():
    x = pt.to_tensor([1.0, 2.0], stop_gradient=False)
    index, weights = np.array([0, 0]), np.array([2.0, 3.0])
    y = x[index] * weights
    index[:], weights[:] = 1, 0
    y.backward()
    assert x.grad.tolist() == [5, 0]


@pytest.mark.parametrize(
    "use",
    [
        lambda x, parts: x * parts,
        lambda x, parts: pt.sum([parts, parts]),
        lambda x, parts: pt.exp(collections.deque(parts)),
        lambda x, parts: x.clone().add_(tuple(parts)),
        lambda x, parts: assigned(x, ..., parts),
        lambda x, parts: pt.grad(x, x, [parts], create_graph=True),
    ],
)
def test_a_list_of_tensors_never_loses_their_gradients(use):
    x, part = (pt.to_tensor(v, "float64", stop_gradient=False) for v in ([1, 2], 3))
    with pytest.raises(TypeError, match=r"would lose.*stack\(\)"):
        use(x, [1.0, part])
    use(x, [1.0, part.detach()])
    assert pt.allclose(pt.to_tensor([1.0, part.item()]), [1.0, part])
    with pt.no_grad():
        assert (x * [1.0, part]).tolist() == [1, 6]


def test_float16_sums_and_counts_are_taken_in_float32():
    def halves(*shape):
        return pt.to_tensor(np.zeros(shape), "float16", stop_gradient=False)

    many, bias, rows = halves(1 << 17, 2), halves(2), pt.ones([4096, 2], "float16")
    assert pt.grad(rows + bias, bias)[0].tolist() == [4096, 4096]
    assert pt.grad(bias[[0] * 4096], bias)[0].tolist() == [4096, 0]
    for reduce in (pt.mean, pt.max):
        assert pt.grad(reduce(many) * 1024, many)[0][0, 0].item() == 1 / 256
    loss = pt.cross_entropy(many, np.zeros(len(many), int))
    results = rows.sum(0)[0], pt.softmax(rows, 0)[0, 0], pt.log_softmax(many, 0)[0, 0], loss
    assert all(result.dtype == pt.float16 for result in results)
    expected = [4096, 1 / 4096, -17 * np.log(2), np.log(2)]
    np.testing.assert_allclose([result.item() for result in results], expected, rtol=1e-3)


def test_a_list_keeps_its_precision_beside_float64():
    x = pt.ones([1], "float64")
    assert (x @ [0.1]).item() == ([0.1] @ x).item() == (x * [0.1]).item() == 0.1


def test_a_tensor_with_no_axes_is_a_number_of_parts():
    for two in (pt.to_tensor(2), np.array(2)):
        assert [part.tolist() for part in pt.split(pt.arange(2), two)] == [[0], [1]]
        assert pt.zeros(two).shape == (2,)


def test_a_tensor_contains_nothing_but_numbers():
    assert 1 in pt.arange(2) and None not in pt.arange(2) and "1" not in pt.arange(2)


def test_sigmoid_of_complex_numbers():
    z = np.array([1j, -2 + 1j, 3 - 2j])
    np.testing.assert_allclose(pt.sigmoid(z).numpy(), 1 / (1 + np.exp(-z)))


@pytest.mark.parametrize("reduce", [pt.sum, pt.mean, pt.max, pt.min, pt.argmax])
def test_a_dtype_is_not_taken_for_keepdim(reduce):
    assert reduce(pt.ones([2, 3]), 1, True).shape == (2, 1)
    for dtype in ("float64", pt.float64):
        with pytest.raises(TypeError, match="keepdim"):
            reduce(pt.ones([2, 3]), 1, dtype)


def test_the_derivatives_of_a_power_have_the_precision_of_its_result():
    narrow, wide = pt.to_tensor(0.1, "float16"), pt.to_tensor(50.0, "float64", stop_gradient=False)
    a = narrow.item()
    found = [pt.grad(y, wide)[0].item() for y in (wide**narrow, narrow**wide)]
    np.testing.assert_allclose(found, [a * 50 ** (a - 1), a**50 * np.log(a)], rtol=1e-12)


def test_halves_round_to_even_and_integers_stay():
    assert pt.round([-0.5, 0.5, 1.5, 2.5]).tolist() == [0, 0, 2, 2]
    integers = pt.to_tensor([14, 16])
    assert integers.round().storage() is not integers.storage()
    assert integers.round(-1).tolist() == [10, 20]
    assert pt.to_tensor(1000.5, "float16").round(2).item() == 1000.5


def test_cumsum_and_einsum_keep_the_dtype_that_is_asked_for():
    small = pt.ones([4096], "int8")
    assert (small.cumsum().dtype, small.cumsum(dtype="int16").dtype) == (pt.int64, pt.int16)
    assert small.cumsum(0, "float16")[-1].item() == 4096
    assert pt.einsum("i,j->", small, pt.ones([1])).item() == 4096
    assert pt.einsum("i->", small[:3]).dtype == pt.int8


def test_logsumexp_of_infinities_and_of_nothing():
    rows = pt.to_tensor([[-np.inf, -np.inf], [np.inf, 1000]])
    assert rows.logsumexp(1).tolist() == [-np.inf, np.inf]
    assert rows[:0].logsumexp().item() == -np.inf


def test_set_value_and_clear_gradient():
    w = pt.to_tensor([1.0, 2.0], stop_gradient=False)
    (w * w).sum().backward()
    w.set_value(np.array([3, 4]))
    assert (w.tolist(), w.is_leaf, w.inplace_version) == ([3, 4], True, 1)
    earlier = w.grad
    w.clear_gradient(set_to_zero=True)
    assert (w.grad.tolist(), earlier.tolist()) == ([0, 0], [2, 4])
    w.clear_gradient()
    assert w.grad is None and pt.is_tensor(w) and not pt.is_tensor(w.numpy())
