"""Guards keep nothing alive and leak nothing."""

import gc
import sys
import weakref

import numpy as np
import pytest

import pyobjpreserve as pp
import pyobjpreserve.guards as g
import pyobjpreserve.tensor as pt


class Thing(pp.Object):
    pass


def test_identity_hits_while_only_native_code_holds_the_object():
    thing = Thing()
    guard, holder = g.IdMatchGuard(thing), pp.Ref(thing)
    del thing
    assert guard.check(holder.get())
    holder.reset()
    assert not guard.check(None) and "gone" in guard.explain(Thing()).expected


@pytest.mark.thread_unsafe(reason="needs the allocator to itself")
def test_identity_misses_a_new_object_at_the_same_address():
    things = [Thing() for _ in range(2000)]
    guards = {id(thing): g.IdMatchGuard(thing) for thing in things[::2]}
    del things[::2]
    reused = [new for new in [Thing() for _ in range(5000)] if id(new) in guards]
    assert reused and not any(guards[id(new)].check(new) for new in reused)


@pytest.mark.parametrize("make", [g.guard_for, g.IdMatchGuard, g.ValueMatchGuard])
def test_neither_a_guard_nor_a_miss_holds_a_tensor(make):
    first, second = pt.to_tensor([1.0]), pt.to_tensor([1.0, 2.0])
    guard = make(first)
    miss = guard.explain(second)
    gone = weakref.ref(first), weakref.ref(second)
    del first, second
    assert miss and [ref() for ref in gone] == [None, None]


@pytest.mark.thread_unsafe(reason="counts the whole process")
@pytest.mark.iterations(1)
def test_a_million_checks_leave_nothing_behind():
    x, other = pt.to_tensor(np.ones((2, 300))), pt.to_tensor(np.ones(3))
    guards = [
        g.TypeMatchGuard(pt.Tensor),
        g.InstanceCheckGuard(pt.Tensor),
        g.IdMatchGuard(x),
        g.ValueMatchGuard(1),
        g.LengthMatchGuard(2),
        g.AttributeMatchGuard(x, "ndim"),
        g.LambdaGuard(lambda value: value is x or value.missing),
        g.ShapeMatchGuard(["n", 300]),
        g.guard_for(x),
        g.guard_for(x, [0]),
    ]

    def after(rounds):
        for guard in guards:
            for _ in range(rounds):
                guard.check(x)
                guard.check(other)
        gc.collect()
        counts = [sys.getrefcount(each) for each in (x, other, x.dtype, *guards)]
        return (counts, pp.counts(x), pp.live_count()), sys.getallocatedblocks()

    after(100)
    counts, blocks = after(100)
    later_counts, later_blocks = after(50_000)
    assert later_counts == counts
    assert later_blocks - blocks < 50  # the readings themselves; a leak would be 50,000
