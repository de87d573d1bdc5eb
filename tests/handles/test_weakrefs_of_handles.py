"""The weak references of a handle that is dropped, whose free revives it for a while."""

import gc
import threading
import weakref

import pytest
from other_threads import meanwhile

import pyobjpreserve as po

pytestmark = pytest.mark.thread_unsafe(reason="another thread's collection could delay the drop")


@pytest.mark.parametrize("refer", [weakref.ref, lambda target: po.WeakRef(target).lock])
@pytest.mark.parametrize("is_left", [False, True])
def test_g3_no_weak_reference_gives_a_handle_that_was_dropped(refer, is_left):
    seen = []
    Thing = type("Thing", (po.Handle,), {}, free=lambda _: seen.append(reference()))
    with Thing(1) as owner:
        reference = refer(thing := Thing(2, owner))
        with meanwhile(owner.borrow(lock=is_left)):
            del thing
            assert reference() is None
    assert seen == [None, None]


def test_g13_the_weakref_callbacks_of_a_dropped_handle_come_after_its_free():
    events = []
    thing = type("Thing", (po.Handle,), {}, free=events.append)(2)
    proxy = weakref.proxy(thing, lambda each: events.append(each is proxy))
    weakref.finalize(thing, events.append, "finalized")
    del thing
    assert events[0] == 2 and sorted(map(str, events[1:])) == ["True", "finalized"]


def test_a_free_that_is_left_to_the_holder_of_the_lock_does_not_take_the_callbacks_along():
    events = []
    Thing = type("Thing", (po.Handle,), {}, free=events.append)
    with Thing(1) as owner:
        weakref.finalize(thing := Thing(2, owner), lambda: events.append(threading.get_ident()))
        with meanwhile(owner.borrow(lock=True)):
            del thing
        gc.collect()  # without prompt freeing, CPython sends the last drop back here
    assert events == [threading.get_ident(), 2, 1]


def test_the_callbacks_run_even_if_the_free_keeps_the_closed_handle():
    events = []
    Thing = type("Thing", (po.Handle,), {}, free=lambda pointer: events.append(Thing.find(pointer)))
    weakref.finalize(thing := Thing(1), events.append, "finalized")
    del thing
    assert events.pop(0).closed and events == ["finalized"]
