"""Every op against NumPy for its value, and against finite differences for two derivatives."""

import collections

import numpy as np
import pytest

import pyobjpreserve.tensor as pt


def np_softmax(x, axis=-1):
    weights = np.exp(x)
    return weights / weights.sum(axis, keepdims=True)


def assigned(x, index, values):
    x = x.copy() if isinstance(x, np.ndarray) else x.clone()
    x[index] = values
    return x


def case(name, ours, *shapes, numpy=None):
    return pytest.param(ours, numpy or ours, shapes, id=name)


BINARY = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "pow": np.power,
    "maximum": np.maximum,
    "minimum": np.minimum,
}
UNARY = {name: getattr(np, name) for name in ("exp", "log", "sqrt", "square", "sin", "cos", "tanh")}
BROADCASTS = [((2, 3), (2, 3)), ((2, 3), (3,)), ((2, 1), (1, 3)), ((), (2,)), ((1, 2, 1), (3,))]
MATMULS = [
    ((2, 3), (3, 2)),
    ((3,), (3,)),
    ((3,), (2, 3, 2)),
    ((2, 2, 3), (3,)),
    ((2, 1, 2, 3), (2, 3, 1)),
]
AXES = [None, 0, -1, (0, 2), ()]
MASK = np.array([[True, False, True], [False, True, True]])
INDEXES = [
    1,
    (1, 2),
    (slice(None), slice(None, None, -2)),
    (None, ..., 0),
    [1, 1, 0],
    ([0, 0], [2, 2]),
    MASK,
    (slice(None), np.array([True, False, True])),
    [],
]
LABELS = np.array([2, 0])

CASES = [
    *(
        case(f"{name}-{a}-{b}", getattr(pt, name), a, b, numpy=function)
        for name, function in BINARY.items()
        for a, b in BROADCASTS
    ),
    *(
        case(f"{name}-{shape}", getattr(pt, name), shape, numpy=function)
        for name, function in UNARY.items()
        for shape in [(2, 3), ()]
    ),
    *(case(f"matmul-{a}-{b}", lambda x, y: x @ y, a, b) for a, b in MATMULS),
    *(
        case(
            f"{name}-{axis}-{keep}",
            lambda x, name=name, axis=axis, keep=keep: getattr(x, name)(axis=axis, keepdim=keep),
            (2, 3, 2),
            numpy=lambda x, name=name, axis=axis, keep=keep: getattr(x, name)(axis, keepdims=keep),
        )
        for name in ("sum", "mean", "max", "min")
        for axis in AXES
        for keep in (False, True)
    ),
    *(
        case(f"index-{i}", lambda x, index=index: x[index], (2, 3))
        for i, index in enumerate(INDEXES)
    ),
    *(
        case(f"assign-{i}", lambda x, v, index=index: assigned(x, index, v), (2, 3), ())
        for i, index in enumerate(INDEXES)
    ),
    case("assign-repeated", lambda x, v: assigned(x, [0, 1, 0], v), (2, 3), (3, 3)),
    case("assign-leading-ones", lambda x, v: assigned(x, 0, v), (2, 3), (1, 3)),
    case("scalars", lambda x: (2 - x) * 3 + 1 / x - x / 2 + 2**x + x**3 + x**0 + (-x), (3,)),
    case("arrays", lambda x: MASK * x + x / np.full(3, 2.0) - np.float64(2) * x, (3,)),
    case("abs", lambda x: abs(x - 1), (2, 3)),
    case("relu", lambda x: pt.relu(x - 1), (2, 3), numpy=lambda x: np.maximum(x - 1, 0)),
    case("sigmoid", lambda x: pt.sigmoid(x - 1), (2, 3), numpy=lambda x: 1 / (1 + np.exp(1 - x))),
    case("clip", lambda x: x.clip(0.8, 1.2), (2, 3)),
    case("clip-by-tensors", lambda x, a, b: x.clip(a - 0.2, b + 0.2), (2, 3), (3,), (2, 1)),
    case(
        "where",
        lambda x, y: pt.where(MASK, x, y),
        (3,),
        (2, 1),
        numpy=lambda *v: np.where(MASK, *v),
    ),
    case("softmax", lambda x: x.softmax(0), (2, 3), numpy=lambda x: np_softmax(x, 0)),
    case("log_softmax", pt.log_softmax, (2, 3), numpy=lambda x: np.log(np_softmax(x))),
    case(
        "cross_entropy",
        lambda x: pt.cross_entropy(x, LABELS),
        (2, 3),
        numpy=lambda x: -np.log(np_softmax(x))[[0, 1], LABELS].mean(),
    ),
    case(
        "cross_entropy-ignored",
        lambda x: pt.cross_entropy(x, [[-100], [1]]),
        (2, 3),
        numpy=lambda x: -np.log(np_softmax(x))[1, 1],
    ),
    case(
        "cross_entropy-soft",
        lambda x, p: pt.cross_entropy(x, p, reduction="none", axis=0),
        (2, 3),
        (2, 3),
        numpy=lambda x, p: -(p * np.log(np_softmax(x, 0))).sum(0),
    ),
    case("reshape", lambda x: x.T.reshape([-1, 2]), (2, 3)),
    case("flatten", lambda x: x.flatten(1), (2, 3, 2), numpy=lambda x: x.reshape(2, 6)),
    case("transpose", lambda x: x.transpose([1, -1, 0]), (2, 3, 1)),
    case(
        "matmul-transposed",
        lambda x, y: pt.matmul(x, y, transpose_x=True, transpose_y=True),
        (3, 2),
        (2, 3),
        numpy=lambda x, y: x.T @ y.T,
    ),
    case(
        "concat",
        lambda x, y: pt.concat([x, y] * 5, -1),
        (2, 1),
        (2, 2),
        numpy=lambda x, y: np.concatenate([x, y] * 5, -1),
    ),
    case("stack", lambda *v: pt.stack(v, -1), (2,), (2,), numpy=lambda *v: np.stack(v, -1)),
    case("split", lambda x: x.split([1, -1, 1], 1)[1], (2, 4), numpy=lambda x: x[:, 1:3]),
    case("iteration", lambda x: sum(row * i for i, row in enumerate(x)), (3, 2)),
    case("empty", lambda x, y: (x * y).sum(0) + y, (0, 2), (2,)),
]


@pytest.mark.parametrize(("ours", "numpy", "shapes"), CASES)
def test_value_and_two_derivatives(ours, numpy, shapes):
    rng = np.random.default_rng(7)
    arrays = [np.asarray(rng.uniform(0.5, 1.5, shape)) for shape in shapes]
    inputs = [pt.to_tensor(array, stop_gradient=False) for array in arrays]
    np.testing.assert_allclose(ours(*inputs).numpy(), numpy(*arrays), rtol=1e-12, strict=True)
    assert pt.gradcheck(ours, inputs)

    def gradients(*values):
        return pt.grad(pt.sin(ours(*values)), values, create_graph=True)

    assert pt.gradcheck(gradients, inputs)


@pytest.mark.parametrize(("ours", "numpy", "shapes"), CASES)
def test_float32_gradients_stay_float32_and_agree_on_both_paths(ours, numpy, shapes):
    rng = np.random.default_rng(7)
    inputs = [pt.to_tensor(rng.uniform(0.5, 1.5, shape), "float32", False) for shape in shapes]
    on_tensors = pt.grad(ours(*inputs), inputs, create_graph=True)
    ours(*inputs).backward()
    for x, expected in zip(inputs, on_tensors, strict=True):
        assert x.grad.dtype == pt.float32
        np.testing.assert_allclose(x.grad.numpy(), expected.numpy(), rtol=1e-6, strict=True)


@pytest.mark.parametrize(
    ("function", "at", "expected"),
    [
        (lambda x: x**0, [0.0, 2.0], [0, 0]),
        (lambda x: x ** pt.to_tensor([0, 2], "uint8"), [0.0, 3.0], [0, 6]),
        (lambda y: 0**y, [1.0, 2.0], [0, 0]),
        (pt.abs, [0.0, -1.0], [0, -1]),
        (pt.relu, [0.0, 1.0], [0, 1]),
        (pt.max, [2.0, 2.0, 1.0], [0.5, 0.5, 0]),
        (pt.min, [np.nan, 1.0], [1, 0]),
        (lambda x: pt.maximum(x, 1), [1.0, 2.0, 0.0], [0.5, 1, 0]),
        (lambda x: pt.clip(x, 0, 1), [0.0, 1.0, 2.0], [1, 1, 0]),
        (pt.sigmoid, [-1000.0, 1000.0], [0, 0]),
        (lambda x: pt.cross_entropy(x, 0), [1000.0, -np.inf], [0, 0]),
        (lambda x: x.cast("float16").cast("float64") * 2, [1.0], [2]),
    ],
)
def test_gradient_at_awkward_points(function, at, expected):
    x = pt.to_tensor(at, stop_gradient=False)
    function(x).backward()
    assert x.grad.tolist() == expected


def test_results_that_are_not_floats_have_no_history():
    x = pt.to_tensor([[1.5, -2.0], [0.0, 3.0]], stop_gradient=False)
    results = {
        "argmax": (x.argmax(), 3),
        "argmax along": (pt.argmax(x, 0, keepdim=True), [[0, 1]]),
        "cast": (x.astype("int32"), [[1, -2], [0, 3]]),
        "compare": ((x > 0) & ~(x >= 3) | (x == 0), [[True, False], [True, False]]),
        "reflected": ((0 < x) != (x <= 0), [[True, True], [True, True]]),  # noqa: SIM300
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
    assert pt.allclose(pt.to_tensor([1.0, part]), [1.0, part])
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
