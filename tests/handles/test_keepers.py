"""G14: which handle keeps what a library goes on using, for how long, and under which lock."""

import ctypes
import functools
import random
import threading
import time
import weakref

import pytest
from other_threads import blocked, meanwhile

import pyobjpreserve as po
from pyobjpreserve import bind
from pyobjpreserve.testing import race


class Buffer:
    pass


def nothing(*_):
    pass


def family(**options):
    """Parallel threads use the same addresses, so each test needs a family of its own."""
    freed = []

    class Thing(po.Handle, **{"free": freed.append, **options}):
        add = bind.function(nothing, ..., bind.kept)
        discard = bind.function(nothing, ..., bind.released)
        set = bind.function(nothing, ..., bind.kept(slot="only"))

    return Thing, freed


def given_to(call):
    call(buffer := Buffer())
    return weakref.ref(buffer)


def test_calls_that_join_locks_beside_calls_on_two_trees_find_no_ring():
    def work(chance):
        for things in rounds:
            barrier.wait()
            for _ in range(4):
                first, second = sorted(chance.sample(range(8), 2))
                chance.choice(calls)(things[first], things[second])

    def guarded(seed):
        try:
            work(random.Random(seed))
        except threading.BrokenBarrierError:
            pass
        except RuntimeError:
            barrier.abort()
            raise

    (Thing, _), barrier = family(), threading.Barrier(4)
    calls = (
        bind.function(lambda *_: time.sleep(1e-5)),
        bind.function(nothing, ..., bind.kept, lock=False),
    )
    rounds = [[Thing(8 * number + i) for i in range(8)] for number in range(1, 500)]
    race(*[functools.partial(guarded, seed) for seed in range(4)])
    assert not barrier.broken


def test_each_new_handle_of_a_call_keeps_for_itself():
    def make_pair(_, first, second):
        first[0], second[0] = 1, 2

    End, _ = family()
    cell, out = ctypes.POINTER(ctypes.c_void_p), bind.out(returns=bind.new(End))
    function = ctypes.CFUNCTYPE(None, ctypes.py_object, cell, cell)(make_pair)
    pair, ends = bind.function(function, bind.kept(slot="only"), out, out), []
    shared = given_to(lambda buffer: ends.extend(pair(buffer)))
    own = given_to(ends[0].set)
    assert shared()
    given_to(ends[1].set)
    assert own() and not shared()


def test_the_owner_keeps_for_a_new_handle_that_has_no_free():
    Pool, _ = family()
    Item, _ = family(free=None)
    make = bind.function(lambda *_: 2, ..., bind.kept(slot="only"), returns=bind.new(Item))
    with Pool(1) as pool:
        buffer = given_to(lambda buffer: make(pool, buffer))
        assert buffer()
        given_to(Item.of(2, pool).set)
        assert not buffer()


@pytest.mark.parametrize("returns", [bind.part, bind.retained])
def test_a_result_of_any_kind_inherits_if_no_argument_survives(returns):
    Thing, _ = family()
    Layer, _ = family(retain=id)
    with Thing(1) as pool:
        buffer = given_to((builder := Thing(2, pool)).add)
        layer = bind.function(lambda _: 3, bind.consumed, returns=returns(Layer))(builder)
        assert buffer()
        layer.close()
    assert not buffer()


def test_a_handle_that_is_kept_or_released_is_not_the_keeper():
    Thing, freed = family()
    with Thing(1) as space:
        bind.function(nothing, bind.kept, ...)(body := Thing(2), space)
        body.close()
        assert freed == []
        bind.function(nothing, bind.released, ...)(body, space)
        assert freed == [2]
        with pytest.raises(TypeError, match="no handle that could keep"):
            bind.function(nothing, bind.kept)(space)


def test_parts_keep_apart_even_at_one_address():
    (Thing, _), (Struct, _), (Member, _) = family(), family(free=None), family(free=None)
    with Thing(1) as owner:
        in_slot, added = given_to(Struct.of(2, owner).set), given_to(Struct.of(2, owner).add)
        given_to(Member.of(2, owner).set)
        Struct.of(3, owner).discard(added())
        assert in_slot() and added()
        Struct.of(2, owner).discard(added())
        assert not added()


@pytest.mark.parametrize("call", ["hold", "resize"])
def test_a_call_without_the_lock_still_gives_a_keeper_and_its_item_one_lock(one, call):
    keeper, item = one.Node(None), one.Node(None)
    if call == "hold":
        bind.function(one.lib.node_hold, ..., bind.kept, lock=False)(keeper, item)
    else:
        keeper.hold(item)
        returns = bind.new(one.Node)
        keeper = bind.function(one.lib.node_resize, bind.consumed, returns=returns, lock=False)(
            keeper
        )
    with meanwhile(item.borrow(lock=True)) as leave, blocked(keeper.use):
        leave.set()


def test_a_handle_that_is_kept_while_its_children_are_closed_is_not_consumed(one):
    class Child(one.Node):
        def close(self):
            keepers[0].hold(self.owner)
            super().close()

    keepers, child = [one.Node(None)], Child(one.Node(None))
    with pytest.raises(ValueError, match="another handle holds it"):
        child.owner.finish(0)
    assert keepers.pop().use() == child.owner.use() == 7
