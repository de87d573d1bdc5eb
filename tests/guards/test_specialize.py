"""The cache of specialised functions."""

import dataclasses
import threading
import time
import weakref
from collections import UserDict

import numpy as np
import pytest

import pyobjpreserve.guards as g
import pyobjpreserve.tensor as pt
from pyobjpreserve.testing import race


def echo(**options):
    """A function that returns the repr of the argument it was built for."""

    @g.specialize(**options)
    def function(x, extra=0):
        text = repr(x)
        return lambda x, extra: text

    return function


def test_it_counts_hits_and_misses_and_tells_equal_values_apart():
    function = echo()
    assert [function(x) for x in (1, True, 1.0, 1)] == ["1", "True", "1.0", "1"]
    assert function(extra=0, x=1) == "1"
    assert function.cache_info() == function.cache_info() == (2, 3, 32, 3)
    function.cache_clear()
    assert function.cache_info() == (0, 0, 32, 0)


def test_it_drops_the_least_recently_used():
    function = echo(maxsize=2)
    for x in 1, 2, 1, 3:
        function(x)
    assert [function.explain(x) is None for x in (1, 2, 3)] == [True, False, True]
    assert function.cache_info().currsize == 2


def test_named_sizes_span_the_arguments():
    rows = g.ShapeMatchGuard(["n"])
    function = echo(guards={"x": rows, "extra": rows})
    assert function(np.ones(2), np.ones(2)) == function(np.ones(3), np.ones(3))
    assert [miss.where for miss in function.explain(np.ones(2), np.ones(3))] == ["extra"]
    with pytest.raises(ValueError, match="'n' is already 2"):
        function(np.ones(2), np.ones(3))


def test_threads_that_arrive_together_build_once():
    builds, arrived = [], threading.Barrier(4, timeout=30)

    def rule(x):
        arrived.wait()  # every thread has searched and found nothing
        return g.ValueMatchGuard(x)

    @g.specialize(guards={"x": rule})
    def function(x):
        builds.append(x)
        time.sleep(0.01)
        return lambda x: x + 1

    assert race(*[lambda: function(1)] * 4) == [2] * 4
    assert builds == [1] and function.cache_info()[:2] == (3, 1)


def test_a_failure_is_not_cached_and_a_waiting_thread_builds_instead():
    builds = []

    @g.specialize
    def function(x):
        builds.append(x)
        time.sleep(0.01)
        if len(builds) == 1:
            raise OSError("first")
        return lambda x: "built"

    def call():
        try:
            return function(1)
        except OSError:
            return "failed"

    assert sorted(race(call, call, call)) == ["built", "built", "failed"]
    assert function.cache_info() == (1, 2, 32, 1)


def test_it_keeps_no_argument_alive():
    class Model:
        def method(self):
            pass

    function = echo()
    values = [pt.to_tensor([1.0]), np.ones(2), Model()]
    for value in [*values, values, {"key": values[0]}, values[2].method]:
        function(value)
    gone = [weakref.ref(value) for value in values]
    del values, value
    assert [ref() for ref in gone] == [None] * 3


def test_a_build_is_not_kept_if_its_argument_changed_meanwhile():
    @g.specialize
    def function(x):
        x.stop_gradient = False
        return lambda x: 1

    assert function(pt.to_tensor([1.0])) == 1 and function.cache_info().currsize == 0


def test_a_builder_that_needs_its_own_result_raises():
    @g.specialize
    def function(x):
        return function(x)

    with pytest.raises(RecursionError, match="building for"):
        function(1)


def test_misuse_is_named():
    with pytest.raises(TypeError, match="must return the function"):
        g.specialize(lambda x: x)(1)
    with pytest.raises(TypeError, match="no parameter 'y'"):
        echo(guards={"y": None})
    with pytest.raises(ValueError, match="maxsize"):
        echo(maxsize=0)


def test_a_rule_may_raise_an_exception_that_takes_no_note():
    @dataclasses.dataclass(frozen=True)
    class Frozen(Exception):
        pass

    def rule(x):
        raise Frozen

    with pytest.raises(Frozen):
        echo(guards={"x": rule})(1)


def test_tensors_in_a_user_dict_count_by_their_form():
    function = echo()
    for values in [1.0], [2.0], [3.0, 4.0]:
        function(UserDict(ids=pt.to_tensor(values)))
    assert function.cache_info()[:2] == (1, 2)


def test_a_set_of_tensors_is_paired_off_without_a_search():
    reads = []

    class Counted(pt.Tensor):
        @property
        def dtype(self):
            reads.append(None)
            return super().dtype

    function = echo()
    first, second = ({Counted(np.ones(n)) for n in range(100)} for _ in range(2))
    function(first)
    reads.clear()
    function(second)
    assert function.cache_info()[:2] == (1, 1)
    assert len(reads) <= 300
