"""No op gets into the table without a case that checks its value, and each of its derivatives."""

import operator

import numpy as np
import pytest
from test_op_values import CASES

import pyobjpreserve.tensor as pt
from pyobjpreserve.tensor._ops import _rules, _table

X = np.array([[1.5, np.nan, 0.0], [-np.inf, 3.0, 0.0]])
Y = np.array([1.5, 2.0, -1.0])
BITS = np.array([5, 12]), np.array([6, 10])

# The ops that have no derivative, and so no place in CASES: ours, NumPy's, and the arguments.
VALUE_CASES = {
    _rules.EQUAL: (operator.eq, np.equal, X, Y),
    _rules.NOT_EQUAL: (operator.ne, np.not_equal, X, Y),
    _rules.LESS: (operator.lt, np.less, X, Y),
    _rules.LESS_EQUAL: (operator.le, np.less_equal, X, Y),
    _rules.GREATER: (operator.gt, np.greater, X, Y),
    _rules.GREATER_EQUAL: (operator.ge, np.greater_equal, X, Y),
    _rules.IS_NAN: (pt.isnan, np.isnan, X),
    _rules.IS_INFINITE: (pt.isinf, np.isinf, X),
    _rules.IS_FINITE: (pt.isfinite, np.isfinite, X),
    _rules.AND: (operator.and_, np.bitwise_and, *BITS),
    _rules.OR: (operator.or_, np.bitwise_or, *BITS),
    _rules.INVERT: (operator.invert, np.invert, BITS[0]),
    _rules.ANY: (lambda x: x.any(0), lambda x: x.any(0), X),
    _rules.ALL: (lambda x: x.all(0), lambda x: x.all(0), X),
    _rules.ARGMAX: (pt.argmax, np.argmax, Y),
    _rules.ARGSORT: (pt.argsort, np.argsort, Y),
}


@pytest.mark.parametrize("op", VALUE_CASES, ids=lambda op: op.name)
def test_the_value_of_an_op_with_no_derivative(op):
    ours, numpy, *arrays = VALUE_CASES[op]
    result = ours(*map(pt.to_tensor, arrays))
    np.testing.assert_array_equal(result.numpy(), numpy(*arrays), strict=True)


def rules_behind(tensors):
    """Each op in their history, with the argument whose rule a gradient would run."""
    pending, seen = [tensor.grad_fn for tensor in tensors], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
            if (op := node._node_op) is not None:
                yield from ((op, min(at, len(op.rules) - 1)) for at in node._edge_positions)


def unchecked(ops):
    """The cases check the derivatives of their results, and of their gradients."""
    checked = set()
    for ours, _, shapes in (case.values for case in CASES):
        rng = np.random.default_rng(7)
        inputs = [pt.to_tensor(rng.uniform(0.5, 1.5, shape), None, False) for shape in shapes]
        result = ours(*inputs)
        checked.update(rules_behind([result, *pt.grad(pt.sin(result), inputs, create_graph=True)]))
    return [
        f"{op.name} has no case" + (f" for the derivative by argument {at}" if op.rules[at] else "")
        for op in ops
        for at in [at for at, rule in enumerate(op.rules) if rule] or [0]
        if (op, at) not in checked and (op.rules[at] or op not in VALUE_CASES)
    ]


def test_each_op_has_a_case():
    assert unchecked(_table.SHARDING) == []


def test_an_op_without_one_is_noticed():
    wrong = pt._native.Op("cube", lambda x: x**3, ((lambda g: g, ()),), False)
    plain = pt._native.Op("signbit", np.signbit, (None,), False)
    assert unchecked([wrong, plain]) == [
        "cube has no case for the derivative by argument 0",
        "signbit has no case",
    ]
