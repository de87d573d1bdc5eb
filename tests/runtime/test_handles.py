"""Handles, on made-up addresses. Real libraries are in the tests of the examples."""

import copy
import ctypes
import dataclasses
import gc
import pickle
import sys
import threading
import weakref

import pytest

import pyobjpreserve as po
from pyobjpreserve import debug
from pyobjpreserve.testing import assert_no_leaks, race


def family(**options):
    """A new family, and the list of the pointers that it has freed."""
    freed = []
    return type("Thing", (po.Handle,), {}, **{"free": freed.append} | options), freed


def cffi_pointer(address):
    cffi = pytest.importorskip("cffi", reason="cffi does not support free-threaded 3.13")
    return cffi.FFI().cast("int *", address)


FORMS = {
    "int": int,
    "c_void_p": ctypes.c_void_p,
    "c_char_p": ctypes.c_char_p,
    "POINTER": lambda address: ctypes.cast(address, ctypes.POINTER(ctypes.c_double)),
    "cffi": cffi_pointer,
}


@pytest.mark.parametrize("form", FORMS)
def test_a_pointer_of_any_form_keeps_its_form_and_is_found_and_freed_once(form):
    Thing, freed = family()
    thing = Thing(pointer := FORMS[form](4096))
    thing.note = "kept"
    assert isinstance(thing.pointer, type(pointer)) and Thing.find(thing.pointer) is thing
    assert not thing.closed and thing.owner is None
    assert Thing.find(4096) is Thing.find(FORMS[form](4096)) is Thing.of(pointer) is thing
    assert repr(thing) == "<Thing 0x1000>"
    del thing
    assert Thing.find(pointer) is None
    assert [type(each) for each in freed] == [type(pointer)] and repr(
        Thing(freed[0])
    ) == "<Thing 0x1000>"
    assert Thing.of(FORMS[form](0)) is Thing.find(FORMS[form](0)) is None
    with pytest.raises(ValueError, match="NULL"):
        Thing(FORMS[form](0))


@pytest.mark.parametrize("value", ["1", 1.0, True, b"12345678", ctypes.c_int64(8), object()])
def test_what_is_no_pointer_is_refused(value):
    Thing, _ = family()
    for call in (Thing, Thing.find, Thing.of):
        with pytest.raises(TypeError, match="a pointer is a cffi cdata, a ctypes pointer or"):
            call(value)


def test_misuse_is_a_clear_error_and_frees_nothing():
    Thing, freed = family()
    thing, blank, closed = Thing(1), Thing.__new__(Thing), Thing(2)
    closed.close()
    for call, error, message in [
        (lambda: Thing(1), ValueError, "has the pointer 0x1 already"),
        (lambda: Thing(None), ValueError, "NULL"),
        (lambda: Thing(-1), ValueError, "negative"),
        (lambda: Thing(1 << 64), ValueError, "wider than a pointer"),
        (lambda: thing.__init__(3), ValueError, "given a pointer already"),
        (lambda: Thing(3, owner=closed), ValueError, "the owning Thing is closed"),
        (lambda: Thing.of(3, closed), ValueError, "the owning Thing is closed"),
        (lambda: Thing(3, owner=blank), ValueError, "the owning Thing has no pointer"),
        (lambda: blank.__init__(3, owner=blank), ValueError, "has no pointer"),
        (lambda: Thing(3, owner=po.Object()), TypeError, "must be a Handle or None"),
        (lambda: blank.pointer, ValueError, "must call super"),
        (lambda: closed.pointer, ValueError, "this Thing is closed"),
        (lambda: closed.borrow().__enter__(), ValueError, "this Thing is closed"),
        (lambda: closed.__enter__(), ValueError, "this Thing is closed"),
        (lambda: thing.borrow().__exit__(None, None, None), RuntimeError, "has not begun"),
        (lambda: setattr(thing, "owner", None), AttributeError, "not writable"),
        (lambda: Thing.of(3, steal=True), TypeError, "for a class with retain="),
        (lambda: po.Handle(3), TypeError, "use a subclass of Handle"),
        (lambda: copy.copy(thing), TypeError, "cannot copy or pickle"),
        (lambda: copy.deepcopy(thing), TypeError, "cannot copy or pickle"),
        (lambda: pickle.dumps(thing), TypeError, "cannot copy or pickle"),
        (lambda: family(free=3), TypeError, "free= must be callable"),
        (lambda: family(free=None, retain=id), TypeError, "no free="),
        (lambda: type("Both", (Thing, family()[0]), {}), TypeError, "two families"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert freed == [2] and thing.pointer == 1 and Thing.find(3) is None


def test_a_family_shares_addresses_and_inherits_free():
    Thing, freed = family()
    Other, other_freed = family()

    @dataclasses.dataclass(slots=True, init=False, eq=False)
    class Part(Thing):
        size: int

    class View(Thing, free=None):
        pass

    part, other, view = Part(1), Other(1), View(2)
    assert (Thing.find(1), Other.find(1), Part.find(2)) == (part, other, view)
    with pytest.raises(ValueError, match="a live Part has the pointer"):
        Thing(1)
    del part, other, view
    assert (freed, other_freed) == ([1], [1])


def test_of_does_not_call_init():
    class Thing(po.Handle):
        def __init__(self):
            raise AssertionError

    owner = Thing.of(1)
    assert Thing.of(2, owner=owner).owner is Thing.of(pointer=2, owner=owner).owner is owner


def test_close_closes_all_that_is_owned_and_a_borrow_holds_off_the_frees():
    Thing, freed = family()
    with Thing(1) as root:
        left, right = Thing(2, root), Thing(3, root)
        leaf = Thing(4, left)
        with leaf.borrow() as pointer, leaf.borrow():
            root.close()
            root.close()
            assert all(each.closed for each in (root, left, right, leaf))
            assert (pointer, freed, Thing.find(4)) == (4, [3], None)
            for take in (Thing, Thing.of):
                with pytest.raises(ValueError, match="belongs to a closed handle"):
                    take(4)
        assert freed == [3, 4, 2, 1]
    assert Thing(4).pointer == 4 and leaf.owner is left


def test_a_borrowed_owner_outlasts_the_last_that_it_owns():
    Thing, freed = family()
    root = Thing(1)
    child = Thing(2, root)
    with root.borrow():
        root.close()
        assert child.closed and freed == [2]
    assert freed == [2, 1]


def test_a_borrow_that_is_dropped_without_its_exit_ends():
    Thing, freed = family()
    thing = Thing(1)
    thing.borrow().__enter__()
    thing.close()
    assert freed == [1]


def test_with_calls_the_close_of_a_subclass():
    class Flushing(po.Handle):
        def close(self):
            self.flushed = self.pointer
            super().close()

    with Flushing(5) as handle:
        pass
    assert (handle.flushed, handle.closed) == (5, True)


def test_a_counted_pointer_has_one_reference_for_its_handle():
    counts = {1: 1, 2: 1}

    def change(step):
        return lambda pointer: counts.update({pointer: counts[pointer] + step})

    Counted, _ = family(free=change(-1), retain=change(+1))
    lent, given = Counted.of(1), Counted.of(2, steal=True)
    assert Counted.of(1) is lent and counts == {1: 2, 2: 1}
    counts[2] += 1
    assert Counted.of(2, steal=True) is given and counts == {1: 2, 2: 1}
    del lent, given
    assert counts == {1: 1, 2: 0}


@pytest.mark.thread_unsafe
def test_g12_free_runs_while_an_exception_unwinds_and_its_own_goes_to_the_hook(monkeypatch):
    reports = []
    monkeypatch.setattr(sys, "unraisablehook", lambda report: reports.append(report.exc_type))
    Owner, freed = family()
    Failing, _ = family(free=lambda pointer: 1 / 0)
    with pytest.raises(KeyError, match="mine"):
        [Failing(1, Owner(2)), {}["mine"]]
    assert (reports, freed) == ([ZeroDivisionError], [2])


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 0, 2), (1, 2, 0)])
def test_g11_garbage_is_freed_before_what_it_holds(order):
    Thing, freed = family()
    Thing.items = po.Field()
    made = {index: Thing(index + 1) for index in order}
    made[0].items, made[1].items = po.RefSet([made[1]]), made[2]
    made[2].everything = made  # garbage for the collector, with no native cycle
    del made
    gc.collect()
    assert freed == [1, 2, 3]


def test_g11_an_owner_is_freed_last_even_on_a_native_cycle():
    Thing, freed = family()
    Thing.items = po.Field()
    root = Thing(1)
    middle = Thing(2, root)
    root.items = po.RefSet([middle, Thing(3, middle)])
    del root, middle
    gc.collect()
    assert freed == [3, 2, 1]


def test_garbage_is_not_found_and_its_address_can_be_taken_again():
    Thing, _ = family(free=None)
    thing, seen = Thing(1), []
    thing.me = thing
    watcher = weakref.ref(thing, lambda _: seen.extend([Thing.find(1), Thing.of(1)]))
    del thing
    gc.collect()
    assert watcher() is None and seen[0] is None and Thing.find(1) is seen[1]


def test_threads_that_race_to_create_get_one_handle():
    Thing, freed = family()
    first, second = race(*[lambda: [Thing.of(address) for address in range(1, 3001)]] * 2)
    assert all(a is b for a, b in zip(first, second, strict=True)) and not freed
    # Dropped, the lists could wait for a new thread that has been given their creator's id.
    first.clear()
    second.clear()
    assert sorted(freed) == list(range(1, 3001))


def test_nothing_is_freed_under_a_borrow_whatever_closes_race_with_it():
    dead = set()
    Thing, _ = family(free=lambda pointer: (dead.add(pointer), order.append(pointer)))
    roots, order = [Thing(2 * index + 2) for index in range(2000)], []
    barrier = threading.Barrier(2)

    def use():
        for index, root in enumerate(roots):
            if index % 50 == 0:
                barrier.wait()
            try:
                with Thing(2 * index + 3, root).borrow() as pointer:
                    assert pointer not in dead and pointer - 1 not in dead
            except ValueError as error:
                assert "closed" in str(error)

    def close():
        for index, root in enumerate(roots):
            if index % 50 == 0:
                barrier.wait()
            root.close()

    race(use, close)
    place = {pointer: index for index, pointer in enumerate(order)}
    assert len(place) == len(order) >= 2000
    assert all(place[pointer] < place[pointer - 1] for pointer in place if pointer % 2)


def test_user_data_keeps_any_object_until_c_releases_it():
    release = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(po.userdata.RELEASE)
    for make in (po.Object, threading.Event):
        ref = weakref.ref(value := make())
        pointers = [po.userdata.new(value) for _ in range(2)]
        del value
        assert po.userdata.get(ctypes.c_void_p(pointers[0])) is ref() is not None
        po.userdata.release(pointers[0])
        release(pointers[1])
        assert po.drain(60) and ref() is None
    with pytest.raises(ValueError, match="NULL"):
        po.userdata.get(None)


@pytest.mark.thread_unsafe
def test_the_debugging_tools_understand_handles_and_sets():
    Thing, _ = family()
    Thing.items = po.Field()
    child = Thing(0x20, Thing(0x10))
    child.items = po.RefSet([Thing(0x30)])
    assert ".owner (native)" in debug.why_alive(child.owner)
    assert "{...} (native)" in debug.why_alive(Thing.find(0x30))
    assert all(text in debug.to_dot(child) for text in ("0x10", "0x30", '"owner"', "RefSet"))
    with pytest.raises(AssertionError, match="1 .*Thing"), assert_no_leaks():
        child.items.add(Thing(0x40))
