"""The GObject example."""

import gc
import threading
import weakref

import pytest

import pyobjpreserve as po
from pyobjpreserve import bind
from pyobjpreserve.testing import race


@pytest.fixture(scope="module")
def g(example):
    module = example("gobject")
    module.ffi.cdef("void g_object_add_weak_pointer(void *, void **);")
    return module


def count(g, obj):
    return g.ffi.cast("unsigned *", g.ffi.cast("void **", obj.pointer) + 1)[0]


def test_an_item_that_only_a_store_holds_keeps_its_class_and_attributes(g):
    class Special(g.Action):
        pass

    store = g.ListStore()
    store.append(Special("open"))
    store[0].note = "kept"
    store.append(item := store[0])
    assert (type(store[1]), store[1].note, count(g, item)) == (Special, "kept", 3)
    store.remove(item)
    ref = weakref.ref(item)
    del item
    assert list(store) == [ref()]
    store.remove(store[0])
    assert len(store) == 0 and ref() is None
    with pytest.raises(ValueError, match="not in the store"):
        store.remove(g.Action("stranger"))


@pytest.mark.thread_unsafe(reason="drives the collector")
def test_cycles_through_stores_and_handlers_are_freed_on_both_sides(g):
    first, second, action = objects = [g.ListStore(), g.ListStore(), g.Action("close")]
    first.append(second)
    second.append(first)
    second.append(action)
    action.handlers.append(lambda _, store=first: store)
    watched = g.ffi.new("void *[]", [each.pointer for each in objects])
    for index in range(3):
        g.lib.g_object_add_weak_pointer(watched[index], watched + index)
    del first, second, action, objects
    gc.collect()
    assert list(watched) == [g.ffi.NULL] * 3


def test_a_handler_is_called_on_a_c_thread_for_an_object_that_only_glib_holds(g):
    seen, action = [], g.Action("ping")
    action.note, ref = "kept", weakref.ref(action)
    action.handlers.append(lambda it: seen.append((it.note, threading.get_ident())))
    with g.MainLoop() as loop:
        loop.call_soon(action.activate)
        del action
    ((note, thread),) = seen
    assert note == "kept" and thread != threading.get_ident()
    assert po.drain(60) and ref() is None


def test_threads_share_a_store(g):
    store = g.ListStore()

    def work():
        store.append(action := g.Action("work"))
        assert store[0] is not None
        store.remove(action)
        assert count(g, action) == 1

    race(work, work, rounds=200)
    assert len(store) == 0


def test_what_a_handler_raises_comes_out_of_activate(g):
    action = g.Action("fail")
    action.handlers.append(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        action.activate()


def test_a_loop_can_be_closed_on_its_own_thread(g):
    loop, closed = g.MainLoop(), threading.Event()
    loop.call_soon(lambda: (loop.close(), closed.set()))
    assert closed.wait(60)
    with pytest.raises(ValueError, match="MainLoop is closed"):
        loop.call_soon(print)


def test_a_closed_action_that_a_store_holds_comes_back_as_a_plain_object(g):
    store, calls = g.ListStore(), []
    with g.Action("closed") as action:
        action.handlers.append(calls.append)
        store.append(action)
    item = store[0]
    assert type(item) is g.Object
    bind.function(g.lib.g_action_activate)(item, None)
    assert calls == []
