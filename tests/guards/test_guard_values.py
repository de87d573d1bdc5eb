"""ValueMatchGuard tells apart whatever specialised code could."""

import array as arrays
import copy
import dataclasses
import datetime
import enum
import pathlib
import re
import threading
import types
import weakref
from collections import (
    ChainMap,
    Counter,
    OrderedDict,
    UserDict,
    UserList,
    defaultdict,
    deque,
    namedtuple,
)
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest

import pyobjpreserve.tensor as pt
from pyobjpreserve.guards import AttributeMatchGuard, ValueMatchGuard

Point = namedtuple("Point", "x y")
Colour = enum.IntEnum("Colour", "RED GREEN")


@dataclasses.dataclass
class Config:
    rate: object


class Tagged(list):
    def __init__(self, items, tag=None):
        super().__init__(items)
        self.tag = tag


class Text(str):
    pass


class Word:
    def __init__(self, text):
        self.text = text

    def __eq__(self, other):
        return self.text.lower() == other.text.lower()


class Thing:
    def method(self):
        pass


def specimens():
    """Fresh values, of which no two may match."""
    nan = float("nan")
    leaves = [1, True, 1.0, 0, False, 0.0, -0.0, nan, 1 + 0j, complex(1, -0.0), complex(nan, 0)]
    wrappers = [
        lambda v: v,
        lambda v: [[v]],
        lambda v: (v,),
        lambda v: {v},
        lambda v: frozenset({(v, 2)}),
        lambda v: {v: 2},
        lambda v: {2: v},
        lambda v: Point(v, 2),
        lambda v: Config(v),
        lambda v: Tagged([], v),
        lambda v: UserList([v]),
        lambda v: UserDict(a=v),
        lambda v: ChainMap({"a": v}),
        lambda v: slice(v),
        lambda v: types.SimpleNamespace(a=v),
        lambda v: np.array(v)[()],
        lambda v: np.array([v]),
        lambda v: np.array([v], object),
        lambda v: pt.to_tensor([v]),
    ]
    return [
        *(wrap(leaf) for wrap in wrappers for leaf in leaves),
        *(None, ..., int, len, np.add, "a", Text("a"), b"a", bytearray(b"a"), memoryview(b"a")),
        *((1, 2), [1, 2], Tagged([1, 2]), deque([1, 2]), deque([1, 2], 2), Colour.RED),
        *({"a": 1, "b": 1}, {"b": 1, "a": 1}, OrderedDict(a=1, b=1), Counter("ab")),
        *(defaultdict(int), defaultdict(list), {}, types.MappingProxyType({}), range(0)),
        *(range(1, 1), Decimal(0), Decimal("-0"), Decimal("0.0"), Decimal("NaN"), Fraction(1)),
        *(pathlib.Path("a"), datetime.date(2000, 1, 1), re.compile("a"), np.dtype("f4"), list[int]),
        *(arrays.array("i", [0]), arrays.array("d", [0]), arrays.array("d", [-0.0])),
        *(UserDict(a=np.ones(1)), UserDict(a=np.ones((1, 1), int)), UserDict(a=np.ones(2))),
        *(np.ones(2), np.ones((1, 2)), np.ones((2, 1)), np.ones(2, ">f8"), np.ones(2, "f4")),
        *(np.ma.array([1.0, 1.0]), np.ma.array([1.0, 1.0], mask=[0, 1]), np.ones(0), np.ones(())),
        *(np.timedelta64(1, "m"), np.timedelta64(60, "s"), np.array(["NaT"], "M8[s]")),
        *(np.array(["a"]), np.array(["b"]), np.array(["a" * 40], "T"), np.array(["b" * 40], "T")),
        *(
            {float("nan"), float("nan")},
            {float("nan"), 2},
            np.zeros(1, "f4,i1"),
            np.ones(1, "f4,i1"),
        ),
    ]


def test_each_value_matches_its_twin_and_nothing_else():
    others = specimens()
    for index, value in enumerate(specimens()):
        guard = ValueMatchGuard(value)
        assert [i for i, other in enumerate(others) if guard.check(other)] == [index], value
        assert guard.explain(others[index]) is None
        assert guard.explain(others[index - 1]).guard is guard


@pytest.mark.parametrize("size", [3, 3000])
@pytest.mark.parametrize("dtype", ["f2", "f8", "g", "c8", [("a", "f4", 2), ("b", "f8")]])
def test_arrays_by_element(size, dtype):
    def array(last):
        result = np.ones(size, dtype)
        result[-1] = last
        return result

    assert ValueMatchGuard(array(np.nan)).check(array(-np.nan))
    assert ValueMatchGuard(array(2)).check(np.repeat(array(2), 2)[::2])
    guard = ValueMatchGuard(array(0.0))
    assert not guard.check(array(-0.0)) and not guard.check(array(np.nan))
    assert guard.explain(array(5)).where == f"[{size - 1}]"


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda: ([1],), lambda v: v[0].append(2)),
        (lambda: {"a": {1}}, lambda v: v["a"].add(2)),
        (lambda: OrderedDict(a=1, b=2), lambda v: v.move_to_end("a")),
        (lambda: bytearray(b"a"), lambda v: v.append(0)),
        (lambda: [np.zeros(3)], lambda v: v[0].fill(1)),
        (lambda: np.zeros(1, "i4,i4"), lambda v: setattr(v.dtype, "names", ("x", "y"))),
        (lambda: np.zeros(1, "i4,i4")[0], lambda v: v.__setitem__(0, 1)),
        (lambda: pt.ones([2]), lambda v: v.zero_()),
        (lambda: pt.ones([2]), lambda v: v.release_data()),
        (lambda: Config([1]), lambda v: v.rate.clear()),
        (lambda: Word("a"), lambda v: setattr(v, "text", "b")),
    ],
)
def test_a_later_change_to_the_expected_value_is_a_miss(make, change):
    value = make()
    guard = ValueMatchGuard(value)
    change(value)
    assert guard.check(make()) and not guard.check(value)


def test_a_class_with_its_own_equality_is_asked():
    assert ValueMatchGuard(Word("a")).check(Word("A"))

    class Vague:
        def __eq__(self, other):
            return [False]

    assert not ValueMatchGuard(Vague()).check(Vague())


def test_values_that_no_copy_equals_are_compared_by_state():
    class Holder:
        def __init__(self, held):
            self.held = held

        def __eq__(self, other):
            return self.held == other.held

    class Uncopied(Holder):
        def __deepcopy__(self, memo):
            return self

    for held in Thing(), threading.Lock():
        guard = ValueMatchGuard(Holder(held))
        assert guard.check(Holder(held)) and not guard.check(Holder(Thing()))
    value = Uncopied(1)
    guard = ValueMatchGuard(value)
    value.held = 2
    assert guard.check(Uncopied(1)) and not guard.check(value)
    with pytest.raises(TypeError, match="cannot be copied"):
        ValueMatchGuard({}.keys())


def test_nothing_in_the_value_is_kept_alive():
    thing, array, tensor, members = Thing(), np.ones(2), pt.ones([2]), {1}
    value = Config([thing, thing.method, array, array.sum, tensor, members])
    guards = [ValueMatchGuard(value), AttributeMatchGuard(value, "rate")]
    assert all(guard.check(copy.copy(value)) for guard in guards)
    assert ValueMatchGuard(thing.method).check(thing.method)
    assert ValueMatchGuard(array.sum).check(array.sum)
    assert not ValueMatchGuard(array.sum).check(array.copy().sum)
    miss = guards[0].explain(Config([tensor]))
    watchers = list(map(weakref.ref, [value, thing, array, tensor, tensor.storage(), members]))
    del value, thing, array, tensor, members
    assert [watcher() for watcher in watchers] == [None] * 6
    assert (miss.where, miss.expected, miss.found) == (".rate", "length 6", "length 1")


def test_the_path_to_a_miss():
    miss = ValueMatchGuard({"a": [0, Config(1)]}).explain({"a": [0, Config(True)]})
    assert str(miss) == (
        "ValueMatchGuard at ['a'][1].rate: expected 1, found True of <class 'bool'>"
    )


@pytest.mark.parametrize("pair", [lambda v: [v, v], lambda v: frozenset({(0, v), (1, v)})])
def test_shared_parts_are_compared_once(pair):
    def tower(leaf):
        for _ in range(40):
            leaf = pair(leaf)
        return leaf

    guard = ValueMatchGuard([tower(1), 1])
    hits = [guard.check([tower(1), 1]), guard.check([tower(True), 1])]
    assert hits == [True, False]
    where = guard.explain([tower(1), 2]).where
    assert where == "[1]"
    row = [1]
    assert not ValueMatchGuard([row, row]).check([[1], [True]])


def test_a_value_that_contains_itself_is_refused():
    endless = []
    endless += [endless, endless]
    with pytest.raises(ValueError, match="contains itself"):
        ValueMatchGuard(endless)


@pytest.mark.parametrize("collect", [set, frozenset, dict.fromkeys])
def test_describing_a_value_does_not_sort_it(collect):
    """Comparing distributed tensors would wait for the other ranks."""
    compared = []

    class Watched(pt.Tensor):
        def __lt__(self, other):
            compared.append(None)
            return True

    value = collect([Watched(1), Watched(2)])
    assert ValueMatchGuard(value).check(value)
    assert "Watched of int64" in ValueMatchGuard(None).explain(value).found
    assert not compared


@pytest.mark.parametrize(
    "pair",
    [
        lambda v: Point(v, v),
        lambda v: Config((v, v)),
        lambda v: Tagged([v, v]),
        lambda v: OrderedDict(a=v, b=v),
        lambda v: UserDict(a=v, b=v),
        lambda v: types.SimpleNamespace(a=v, b=v),
    ],
)
def test_describing_a_value_does_not_follow_every_path_to_a_shared_part(pair):
    shown = []

    class Leaf:
        def __repr__(self):
            shown.append(None)
            return "leaf"

    value = leaf = Leaf()
    for _ in range(12):
        value = pair(value)
    assert ValueMatchGuard(value).check(value)
    assert ValueMatchGuard(leaf).explain(value) and ValueMatchGuard(None).explain(value)
    assert len(shown) < 12
