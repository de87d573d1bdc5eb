"""G14: which handle keeps what a library goes on using, for how long, and under which lock."""

import contextlib
import ctypes
import functools
import random
import sys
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


@pytest.mark.parametrize("reached_through", ["its keeper", "a child"])
def test_a_closed_owner_keeps_its_own_children_while_it_can_be_reached(reached_through):
    Thing, freed = family()
    space = Thing(1)
    space.add(Thing(2, space))
    with Thing(3) as world, contextlib.ExitStack() as stack:
        if reached_through == "its keeper":
            world.add(space)
        else:
            stack.enter_context(Thing(4, space).borrow())
        space.close()
        assert freed == []
    assert freed == ([3, 2, 1] if reached_through == "its keeper" else [4, 2, 1, 3])


@pytest.mark.parametrize("order", [(2, 3, 4), (4, 3, 2), (3, 2, 4), (3, 4, 2)])
def test_the_children_that_an_owner_keeps_still_go_before_what_they_keep(order):
    Thing, freed = family()
    with Thing(1) as space:
        children = {address: Thing(address, space) for address in order}
        for child in children.values():
            space.add(child)
        children[2].add(children[3])
        children[3].add(children[4])
    assert freed == [2, 3, 4, 1]


@pytest.mark.thread_unsafe(reason="large")
@pytest.mark.parametrize("shape", ["alone", "a chain", "borrowed", "kept from outside"])
def test_closing_an_owner_that_keeps_twenty_thousand_children_ends(shape):
    """A cost that grew with the square would take many minutes."""
    (Thing, freed), (Other, _) = family(), family()
    with contextlib.ExitStack() as later, Thing(1) as space:
        for address in range(2, 20_002):
            space.add(child := Thing(address, space))
            if shape == "a chain" and address > 2:
                Thing.find(address - 1).add(child)
            elif shape == "borrowed":
                later.enter_context(child.borrow())
            elif shape == "kept from outside":
                later.enter_context(Other(address)).add(child)
    assert len(freed) == 20_001 and freed[-1] == 1


@contextlib.contextmanager
def ending_a_borrow_up_to(step, handle):
    """Another thread has a borrow. The result ends that, and stops in the search for a ring."""

    def profile(frame, event, _):
        if (event, frame.f_code.co_name) == step:
            sys.setprofile(None)
            stopped.set()
            resume.wait()

    @contextlib.contextmanager
    def borrow():
        with handle.borrow():
            yield
            sys.setprofile(profile)

    stopped, resume = threading.Event(), threading.Event()
    with meanwhile(borrow()) as leave:
        try:
            yield (lambda: (leave.set(), stopped.wait())), resume.set
        finally:
            resume.set()


def space_with_a_chain(Thing):
    space = Thing(1)
    children = {address: Thing(address, space) for address in (3, 5, 2, 4)}
    for address, child in children.items():
        space.add(child)
        if address < 5:
            child.add(children[address + 1])
    return space, children[2]


@pytest.mark.thread_unsafe(reason="sets a profile function")
def test_a_search_that_another_has_overtaken_keeps_the_order_of_the_children():
    def free(address):
        freed.append(address)
        if address == 2:
            resume()
            stack.close()  # so the other search ends while the rest are still to be freed

    freed, (Thing, _) = [], family(free=free, threads="shared")
    space, first = space_with_a_chain(Thing)
    with contextlib.ExitStack() as stack:
        end_borrow, resume = stack.enter_context(ending_a_borrow_up_to(("call", "_loosen"), first))
        space.close()
        end_borrow()
        space.close(wait=True)
    assert freed == [2, 3, 4, 5, 1]


@pytest.mark.thread_unsafe(reason="sets a profile function")
def test_close_can_wait_for_the_frees_that_another_threads_search_has_allowed():
    Thing, freed = family()
    space, first = space_with_a_chain(Thing)
    with ending_a_borrow_up_to(("return", "untangle"), first) as (end_borrow, resume):
        space.close()
        end_borrow()
        (timer := threading.Timer(0.01, resume)).start()
        space.close(wait=True)
        assert freed == [2, 3, 4, 5, 1]
        timer.join()


def test_an_owner_that_keeps_its_own_child_is_not_consumed():
    Thing, freed = family()
    with Thing(1) as space:
        space.add(child := Thing(2, space))
        with pytest.raises(ValueError, match="what it owns is held or kept"):
            bind.function(nothing, bind.consumed)(space)
        assert not child.closed and freed == []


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
