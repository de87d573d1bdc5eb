"""G13 and G14: closed handles that wait for each other, such as an owner and what it keeps."""

import contextlib
import sys
import threading

import pytest
from other_threads import meanwhile
from test_keepers import family, nothing

import pyobjpreserve as po
from pyobjpreserve import bind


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
    """Another thread has a borrow. The three results end it up to a step of the search for a ring,
    resume that search, and wait for its end.
    """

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
        ended.set()

    stopped, resume, ended = threading.Event(), threading.Event(), threading.Event()
    with meanwhile(borrow()) as leave:
        try:
            yield (lambda: (leave.set(), stopped.wait())), resume.set, ended.wait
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
        end_borrow, resume, _ = stack.enter_context(
            ending_a_borrow_up_to(("call", "_loosen"), first)
        )
        space.close()
        end_borrow()
        space.close(wait=True)
    assert freed == [2, 3, 4, 5, 1]


@pytest.mark.thread_unsafe(reason="sets a profile function")
def test_close_can_wait_for_the_frees_that_another_threads_search_has_allowed():
    Thing, freed = family()
    space, first = space_with_a_chain(Thing)
    with ending_a_borrow_up_to(("return", "untangle"), first) as (end_borrow, resume, _):
        space.close()
        end_borrow()
        (timer := threading.Timer(0.01, resume)).start()
        space.close(wait=True)
        assert freed == [2, 3, 4, 5, 1]
        timer.join()


@pytest.mark.thread_unsafe(reason="sets a profile function")
def test_a_ring_is_freed_even_if_a_call_on_a_member_begins_as_it_is_found():
    Thing, freed = family()
    space, other = Thing(1), Thing(2)
    space.add(Thing(3, space))
    space.add(other)
    other.add(space)
    with ending_a_borrow_up_to(("call", "_loosen"), space) as (end_borrow, resume, await_end):
        other.close()
        space.close()
        end_borrow()
        bind.function(lambda *_: (resume(), await_end()), ..., bind.released)(Thing(4), other)
    assert sorted(freed) == [1, 2, 3, 4]


def test_close_frees_what_another_thread_has_let_go_but_not_got_round_to():
    inside, leave = threading.Event(), threading.Event()
    (Thing, freed), (Slow, _) = family(), family(free=lambda _: (inside.set(), leave.wait()))
    holder = type("Holder", (po.Handle,), {"items": po.Field()})(9)
    holder.items = po.RefList([Thing(2, owner := Thing(1)), Slow(3)])
    for item in holder.items:
        item.close()
    (thread := threading.Thread(target=holder.close)).start()
    inside.wait()
    owner.close(wait=True)
    seen = freed[:]
    leave.set()
    thread.join()
    assert seen == [2, 1]


def test_an_owner_that_keeps_its_own_child_is_not_consumed():
    Thing, freed = family()
    with Thing(1) as space:
        space.add(child := Thing(2, space))
        with pytest.raises(ValueError, match="what it owns is held or kept"):
            bind.function(nothing, bind.consumed)(space)
        assert not child.closed and freed == []
