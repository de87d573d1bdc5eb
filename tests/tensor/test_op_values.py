"""Every op against NumPy for its value, and against finite differences for two derivatives."""

import functools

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
    "floor_divide": np.floor_divide,
    "remainder": np.remainder,
}
UNARY = {
    **{name: getattr(np, name) for name in ("exp", "log", "sqrt", "square", "sin", "cos", "tanh")},
    **{name: getattr(np, name) for name in ("log1p", "sign", "floor", "ceil", "round")},
    "rsqrt": lambda x: x**-0.5,
    "silu": lambda x: x / (1 + np.exp(-x)),
}
BROADCASTS = [((2, 3), (2, 3)), ((2, 3), (3,)), ((2, 1), (1, 3)), ((), (2,)), ((1, 2, 1), (3,))]
MATMULS = [
    ((2, 3), (3, 2)),
    ((3,), (3,)),
    ((3,), (2, 3, 2)),
    ((2, 2, 3), (3,)),
    ((2, 1, 2, 3), (2, 3, 1)),
    ((2, 2, 3), (3, 2)),
    ((2, 3), (2, 3, 2)),
    ((1, 2, 3), (2, 1, 3, 2)),
    ((2, 2, 3), (2, 3, 2)),
]
EINSUMS = [
    ("bij,bjk->bik", (2, 2, 3), (2, 3, 2)),
    ("bqhd,bkhd->bhqk", (2, 2, 2, 2), (2, 3, 2, 2)),
    ("ij,kj", (2, 3), (2, 3)),
    ("i,j->ji", (2,), (3,)),
    ("ij,ij->", (2, 3), (1, 3)),
    ("...i,i...->...", (2, 1, 3), (3, 2)),
    ("ij,jk,kl->li", (2, 3), (3, 2), (2, 2)),
    ("i,i,i->i", (2,), (2,), (2,)),
    ("ab,cd->a", (2, 2), (2, 3)),
    (",i", (), (2,)),
    ("iji->j", (2, 3, 2)),
    ("ii", (3, 3)),
    ("bA", (2, 3)),
]
IDS = np.array([[2, 0, 2, -1], [1, 1, 0, 0]])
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
    *(
        case(
            f"einsum-{equation}",
            functools.partial(pt.einsum, equation),
            *shapes,
            numpy=functools.partial(np.einsum, equation),
        )
        for equation, *shapes in EINSUMS
    ),
    *(
        case(
            f"{name}-{axis}-{unbiased}",
            functools.partial(getattr(pt, name), axis=axis, unbiased=unbiased, keepdim=unbiased),
            (2, 3, 2),
            numpy=functools.partial(getattr(np, name), axis=axis, ddof=unbiased, keepdims=unbiased),
        )
        for name in ("var", "std")
        for axis in AXES[:-1]
        for unbiased in (False, True)
    ),
    *(
        case(
            f"logsumexp-{axis}",
            functools.partial(pt.logsumexp, axis=axis),
            (2, 3, 2),
            numpy=lambda x, axis=axis: np.log(np.exp(x).sum(axis)),
        )
        for axis in AXES
    ),
    *(
        case(f"cumsum-{axis}", lambda x, axis=axis: x.cumsum(axis), (2, 3))
        for axis in (None, 0, -1)
    ),
    *(
        case(
            f"{name}-{k}",
            functools.partial(getattr(pt, name), diagonal=k),
            (2, 2, 3),
            numpy=functools.partial(getattr(np, name), k=k),
        )
        for name in ("tril", "triu")
        for k in (-1, 0, 1, 9)
    ),
    *(
        case(
            f"take_along_axis-{shape}-{ids.shape}",
            lambda x, ids=ids: x.take_along_axis(ids, -1),
            shape,
            numpy=lambda x, ids=ids: np.take_along_axis(x, ids, -1),
        )
        for shape, ids in [((2, 3), IDS), ((2, 3), IDS[:1]), ((1, 3), IDS)]
    ),
    case(
        "take_along_axis-unbroadcast",
        lambda x: pt.take_along_axis(x, [[1, 1]], 0, broadcast=False),
        (2, 3),
        numpy=lambda x: x[1:, :2],
    ),
    case("ids", lambda x: x[IDS], (3, 2)),
    case("ids-of-columns", lambda x: x.T[:, IDS.astype("int8")], (3, 2)),
    case("round-decimals", lambda x: x.round(1) * x, (2, 3)),
    case("unsqueeze", lambda x: x.unsqueeze([2, 0]), (2, 3), numpy=lambda x: x[None, :, :, None]),
    case("squeeze", lambda x: x.squeeze(), (1, 2, 1)),
    case("squeeze-axes", lambda x: x.squeeze([1, -1]), (1, 2, 1), numpy=lambda x: x[:, :, 0]),
    *(
        case(
            function.__name__,
            lambda x, function=function: function(x, [2, -1, 3]),
            (2, 1),
            numpy=lambda x: np.broadcast_to(x, (2, 2, 3)),
        )
        for function in (pt.expand, pt.broadcast_to)
    ),
    case("floored", lambda x, y: x // 0.3 * (x % -y) + 2 // y * (2 % y), (2, 3), (3,)),
    *(
        case(name, lambda x, y, name=name: getattr(x, name)(y) * x * y, (2, 3), (3,), numpy=numpy)
        for name, numpy in {
            "equal": lambda x, y: (x == y) * x * y,
            "not_equal": lambda x, y: (x != y) * x * y,
            "less_than": lambda x, y: (x < y) * x * y,
            "less_equal": lambda x, y: (x <= y) * x * y,
            "greater_than": lambda x, y: (x > y) * x * y,
            "greater_equal": lambda x, y: (x >= y) * x * y,
        }.items()
    ),
    *(
        case(
            name,
            lambda x, name=name: getattr(pt, name)(x + np.array([np.nan, -np.inf, 0])) * x,
            (3,),
            numpy=lambda x, name=name: getattr(np, name)(x + np.array([np.nan, -np.inf, 0])) * x,
        )
        for name in ("isnan", "isinf", "isfinite")
    ),
    case("scale", lambda x: pt.scale(x, 2, 1), (3,), numpy=lambda x: 2 * x + 1),
    case(
        "scale-by-a-tensor",
        lambda x, k: x.scale(k, -1, bias_after_scale=False, act="tanh"),
        (),
        (1,),
        numpy=lambda x, k: np.tanh((x - 1) * k[0]),
    ),
    case(
        "slice",
        lambda x: pt.slice(x, [-1, 0], [1, -2], [2**31, -1]),
        (3, 2, 4),
        numpy=lambda x: x[-2:-1, :, 1:],
    ),
    case("gather", lambda x: pt.gather(x, [[1], [1], [0]]), (2, 3), numpy=lambda x: x[[1, 1, 0]]),
    case("gather-one", lambda x: x.gather(pt.to_tensor(2), -1), (2, 3), numpy=lambda x: x[:, 2]),
    case("index_select", lambda x: x.index_select(LABELS, 1), (2, 3), numpy=lambda x: x[:, LABELS]),
    case(
        "index_sample",
        lambda x: x.index_sample(IDS),
        (2, 3),
        numpy=lambda x: np.take_along_axis(x, IDS, 1),
    ),
    case("masked_select", lambda x: x.masked_select(MASK), (3,), numpy=lambda x: x[[0, 2, 1, 2]]),
    case("sort", pt.sort, (2, 3), numpy=np.sort),
    case("sort-one", pt.sort, (), numpy=lambda x: x),
    case("sort-down", lambda x: x.sort(0, True), (3, 2), numpy=lambda x: -np.sort(-x, 0)),
    case("argsort", lambda x: x.argsort(0) * x, (3, 2)),
    case("topk", lambda x: x.topk(2)[0], (2, 4), numpy=lambda x: np.sort(x)[:, :1:-1]),
    case("topk-least", lambda x: x.topk(1, 0, False)[0], (3, 2), numpy=lambda x: x.min(0)[None]),
    *(
        case(
            f"norm-{p}-{axis}",
            lambda x, p=p, axis=axis: pt.norm(x - 1, p, axis, axis == 0),
            (2, 3, 2),
            numpy=lambda x, p=p, axis=axis: np.linalg.norm(
                (x.ravel() if axis is None else x) - 1, p, axis, axis == 0
            ),
        )
        for p, axis in [
            *((None, None), (3, None), (2, 0), (1, -1), (0, 1), (0.5, 1), (-1, 1), (np.inf, 1)),
            *((-np.inf, None), ("fro", (0, 2)), (1, (2, 1)), (-1, (0, 1)), (np.inf, (1, 2))),
        ]
    ),
    case("contiguous", lambda x: x.T.contiguous(), (2, 3), numpy=lambda x: x.T),
    case("chunk", lambda x: x.chunk(2, -1)[1], (2, 4), numpy=lambda x: x[:, 2:]),
    case("unbind", lambda x: pt.unbind(x, -1)[1], (1, 3), numpy=lambda x: x[:, 1]),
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
        (pt.norm, [0.0, 0.0], [0, 0]),
        (lambda x: pt.norm(x, 0.5), [0.0, 4.0], [0, 1]),
        (pt.std, [2.0, 2.0], [0, 0]),
        (lambda x: pt.floor(x) * np.inf, [1.5], [0]),
        (pt.logsumexp, [1000.0, -np.inf], [1, 0]),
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
