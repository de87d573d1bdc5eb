"""Each guard alone: what it hits, what it misses, and how it explains that."""

import dataclasses
import types

import numpy as np
import pytest

import pyobjpreserve.distributed as dist
import pyobjpreserve.guards as g
import pyobjpreserve.tensor as pt
from pyobjpreserve.testing import race


def tensor(*shape, dtype="float32", stop_gradient=True):
    return pt.to_tensor(np.zeros(shape, dtype), stop_gradient=stop_gradient)


@dataclasses.dataclass
class Point:
    x: object


class Awkward:
    def __getattr__(self, name):
        raise RuntimeError(name)

    def __eq__(self, other):
        raise RuntimeError("==")

    def __len__(self):
        raise RuntimeError("len")

    def __repr__(self):
        raise RuntimeError("repr")


def same(value, hits, misses):
    return g.ValueMatchGuard(value), [value, *hits], misses


# Each gives a guard, values that hit it, and values that miss it.
CASES = {
    "type": lambda: (g.TypeMatchGuard(int), [1], [True, 1.0]),
    "instance": lambda: (g.InstanceCheckGuard([int, str]), [True, ""], [1.0]),
    "id": lambda: (g.IdMatchGuard(p := Point(1)), [p], [Point(1)]),
    "id of a list": lambda: (g.IdMatchGuard(items := []), [items], [[]]),
    "int": lambda: same(1, [], [True, 1.0, 2, np.int64(1)]),
    "zero": lambda: same(0.0, [], [-0.0, 0]),
    "nan": lambda: same(float("nan"), [float("nan")], [0.0]),
    "nested": lambda: same({"a": [1]}, [{"a": [1]}], [{"a": [True]}, {"a": (1,)}, {}]),
    "set": lambda: same({1, "a"}, [{"a", 1}], [{True, "a"}, {1}, frozenset({1, "a"})]),
    "dataclass": lambda: same(Point(1), [Point(1)], [Point(1.0)]),
    "array": lambda: same(np.ones(2), [np.ones(2)], [np.ones(1), np.ones(2, "f4"), np.zeros(2)]),
    "long array": lambda: same(np.ones(999), [np.ones(999)], [np.r_[np.ones(998), 2]]),
    "tensor value": lambda: same(tensor(2), [tensor(2)], [tensor(2) + 1, np.zeros(2, "f4")]),
    "length": lambda: (g.LengthMatchGuard(2), ["ab", tensor(2)], ["a", 2]),
    "attribute": lambda: (
        g.AttributeMatchGuard(Point(1), "x"),
        [types.SimpleNamespace(x=1)],
        [Point(2), Point(True)],
    ),
    "lambda": lambda: (g.LambdaGuard(lambda v: 1 / v > 0), [1], [0, -1, np.ones(2)]),
    "dtype": lambda: (
        g.DtypeMatchGuard("float32"),
        [tensor(1), np.ones(1, "f4")],
        [tensor(1, dtype="float64"), np.ones(1)],
    ),
    "shape": lambda: (g.ShapeMatchGuard([2]), [tensor(2), np.ones(2)], [tensor(3), tensor(2, 1)]),
    "dynamic": lambda: (
        g.ShapeMatchGuard([None, -1, 3], min_size=2),
        [tensor(2, 9, 3)],
        [tensor(1, 2, 3), tensor(2, 1, 3), tensor(2, 2, 4), tensor(2, 2)],
    ),
    "named": lambda: (g.ShapeMatchGuard(["n", "n"]), [tensor(2, 2), tensor(3, 3)], [tensor(2, 3)]),
    "flag": lambda: (
        g.StopGradientMatchGuard(True),
        [tensor(1)],
        [tensor(1, stop_gradient=False), types.SimpleNamespace(stop_gradient=True)],
    ),
    "plain": lambda: (g.TensorDistMetaMatchGuard(None), [tensor(1)], [np.ones(1)]),
    "group": lambda: (g.GuardGroup([g.TypeMatchGuard(str), g.LengthMatchGuard(1)]), ["a"], [""]),
    "call": lambda: (
        g.CallGuard([g.ShapeMatchGuard([None, "k"]), g.guard_for(tensor(2), {0: "k"})]),
        [(tensor(1, 3), tensor(3)), [tensor(4, 5), tensor(5)]],
        [(tensor(1, 3), tensor(4)), (tensor(1, 3),)],
    ),
    "whole tensor": lambda: (
        g.guard_for(tensor(2)),
        [tensor(2)],
        [tensor(3), tensor(2, dtype="f8"), tensor(2, stop_gradient=False), np.ones(2, "f4")],
    ),
    "dynamic tensor": lambda: (
        g.guard_for(tensor(2, 3), [-2]),
        [tensor(7, 3)],
        [tensor(0, 3), tensor(2, 4), tensor(2, 3, dtype="f8"), tensor(2, 3, stop_gradient=False)],
    ),
    "whole array": lambda: (g.guard_for(np.ones(2, "f4")), [np.zeros(2, "f4")], [tensor(2)]),
}


@pytest.mark.parametrize("name", CASES)
def test_hits_and_misses_alone_and_in_threads(name):
    guard, hits, misses = CASES[name]()

    def check():
        for form in guard, g.GuardGroup([guard]):
            for value in hits:
                assert form.check(value) is True and form.explain(value) is None
            for value in [*misses, None, Awkward()]:
                assert form.check(value) is False and "expected" in str(form.explain(value))

    check()
    race(check, check, check, rounds=2)


def test_the_expected_value_is_the_one_at_construction():
    point = Point([np.ones(2)])
    guards = g.ValueMatchGuard(point), g.AttributeMatchGuard(point, "x")
    point.x[0][1] = 5
    for guard in guards:
        assert guard.check(Point([np.ones(2)])) and guard.explain(point).where == ".x[0][1]"


def test_a_miss_names_the_guard_and_both_sides():
    miss = g.guard_for(tensor(2)).explain(tensor(2, dtype="float64"))
    assert str(miss) == "DtypeMatchGuard: expected float32, found float64"
    rows = g.ShapeMatchGuard(["n"])
    miss = g.CallGuard([rows, rows]).explain((tensor(2), tensor(3)))
    assert (miss.guard, miss.where) == (rows, "[1]")
    assert miss.found == "shape (3,) where 'n' is already 2"


@pytest.mark.parametrize(
    ("make", "argument", "message"),
    [
        (g.TypeMatchGuard, 1, "needs a class"),
        (g.InstanceCheckGuard, 1, "needs a class"),
        (g.LengthMatchGuard, -1, "at least 0"),
        (g.LambdaGuard, 1, "needs a function"),
        (g.DtypeMatchGuard, None, "needs a dtype"),
        (g.ShapeMatchGuard, [1.5], "must be an integer"),
        (g.StopGradientMatchGuard, 1, "True or False"),
        (g.TensorDistMetaMatchGuard, 1, "DistInfo or None"),
        (g.GuardGroup, [1], "needs guards"),
        (g.guard_for, [1], "tensor or an array"),
    ],
)
def test_bad_arguments_are_named(make, argument, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make(argument)


def test_distribution_is_checked_without_communicating():
    def spread(shape, *placements, ids=(0, 1), names=None):
        mesh = dist.ProcessMesh(ids, names)
        return dist.shard_tensor(np.ones(shape, "f4"), mesh, list(placements))

    def rank():
        cut, copy = dist.Shard(0), dist.Replicate()
        forms = [
            spread((4, 4), cut),
            spread((6, 4), cut),
            spread((4, 6), cut),
            spread((4, 4), dist.Shard(1)),
            spread((4, 4), copy),
            spread((4, 4), dist.Partial()),
            spread((4, 4), cut, ids=[1, 0]),
            spread((4, 4), cut, copy, ids=[[0], [1]]),
            spread((4, 4), cut, copy, ids=[[0, 1]]),
            tensor(4, 4),
        ]
        renamed, short = spread((4, 4), cut, names=["other"]), spread((1, 4), cut)
        if dist.get_rank() == 0:  # it has left, so rank 1 would fail if it needed an answer
            return
        for one in forms:
            for guard in (
                g.TensorDistMetaMatchGuard(dist.DistInfo.from_tensor(one)),
                g.guard_for(one),
            ):
                expected = [other is one for other in forms]
                assert [guard.check(other) for other in forms] == expected
                assert [guard.explain(other) is None for other in forms] == expected
        assert g.guard_for(forms[0]).check(renamed)
        dynamic = g.guard_for(forms[0], [0])
        assert [dynamic.check(other) for other in forms] == [True] * 2 + [False] * 8
        assert short.local_value().shape == (0, 4) and dynamic.check(short)
        miss = g.guard_for(forms[4]).explain(forms[5])
        assert "Replicate" in miss.expected and "Partial" in miss.found

    dist.launch(rank, 2)
