"""What may happen between C's giving a new pointer and the end of the declared call."""

import contextlib
import ctypes
import weakref

import pytest

import pyobjpreserve as po
from pyobjpreserve import bind


@pytest.mark.parametrize("has_a_handle", [False, True])
def test_a_new_pointer_is_not_freed_while_check_reads_it(has_a_handle):
    def check(pointer):
        Counted.find(pointer).close(wait=True)  # as another thread could
        assert len(freed) == has_a_handle

    freed = []
    Counted = type("Counted", (po.Handle,), {}, free=freed.append, retain=id)
    old = has_a_handle and Counted(1)
    new = bind.function(lambda: 1, returns=bind.new(Counted), check=check)()
    assert new.closed and freed == [1] * (1 + has_a_handle) and old in (False, new)


@pytest.mark.parametrize("has_a_handle", [False, True])
def test_a_new_pointer_is_not_freed_while_another_output_is_read(has_a_handle):
    def read(_):
        Counted.find(1).close(wait=True)  # as another thread could
        assert len(freed) == has_a_handle

    @ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_void_p), ctypes.POINTER(ctypes.c_int))
    def make(pointer, size):
        pointer[0] = 1

    freed = []
    Counted = type("Counted", (po.Handle,), {}, free=freed.append, retain=id)
    old = has_a_handle and Counted(1)
    new, _ = bind.function(make, bind.out(returns=bind.new(Counted)), bind.out(returns=read))()
    assert new.closed and freed == [1] * (1 + has_a_handle) and old in (False, new)


@pytest.mark.parametrize("retain", [None, id])
@pytest.mark.parametrize("other", ["failing too", "open", "closed but borrowed"])
@pytest.mark.parametrize("is_constructor", [False, True])
def test_check_names_a_failure_that_the_library_shows_with_one_shared_pointer(
    retain, other, is_constructor
):
    """As cairo does with its static objects in error, and mmap with -1."""

    def check(pointer, is_outer):
        if is_outer:  # as another thread could
            with pytest.raises(KeyError, match="False"):
                make(False)
        raise KeyError(is_outer)

    class Thing(po.Handle, free=id, retain=retain):
        __init__ = bind.constructor(lambda _: 1, check=check)

    new = bind.function(lambda _: 1, returns=bind.new(Thing), check=check)
    make = Thing if is_constructor else new
    with contextlib.ExitStack() as stack:
        if other != "failing too":
            thing = stack.enter_context(Thing.of(1))
        if other == "closed but borrowed":
            stack.enter_context(thing.borrow())
            thing.close()
        with pytest.raises(KeyError, match="True"):
            make(True)
        assert Thing.find(1) is (thing if other == "open" else None)
    assert Thing.find(1) is None


def test_check_can_look_up_the_new_pointer():
    freed, seen = [], []
    Thing = type("Thing", (po.Handle,), {}, free=freed.append)
    make = bind.function(
        lambda: 1, returns=bind.new(Thing), check=lambda p: seen.append(Thing.of(p))
    )
    with make() as thing:
        assert seen == [thing] and freed == []
    assert freed == [1]


def test_a_failed_call_does_not_close_a_counted_handle_that_another_call_has_got():
    def check(_):
        got.append(get())  # as another thread could
        raise KeyError

    freed, got = [], []
    Counted = type("Counted", (po.Handle,), {}, free=freed.append, retain=id)
    get = bind.function(lambda: 1, returns=bind.new(Counted))
    with pytest.raises(KeyError):
        bind.function(lambda: 1, returns=bind.new(Counted), check=check)()
    assert not got[0].closed and freed == [1]
    got.clear()
    assert freed == [1, 1]


def test_a_count_that_got_no_handle_is_given_up_after_check():
    def check(pointer):
        first.close()  # as another thread could
        assert freed == [1]

    freed = []

    class Counted(po.Handle, free=freed.append, retain=id):
        __init__ = bind.constructor(lambda: 1, check=check)

    first = Counted.of(1)
    with pytest.raises(ValueError, match="a live Counted has the pointer"):
        Counted()
    assert freed == [1, 1]
    first = None  # on 3.13t, the class and so its closure are immortal


@pytest.mark.parametrize("retain", [None, id])
@pytest.mark.parametrize("is_constructor", [False, True])
@pytest.mark.parametrize("closed_in", ["the library", "check"])
def test_a_result_whose_owner_closes_is_freed_after_check_and_before_what_it_keeps(
    closed_in, is_constructor, retain
):
    class Buffer:
        pass

    def library(*_):
        if closed_in == "the library":
            owner.close()
        return 2

    def check(*_):
        owner.close()
        events.append("check")

    events = []

    class Thing(po.Handle, free=events.append, retain=retain):
        __init__ = bind.constructor(library, ..., bind.kept, check=check)

    new = bind.function(library, ..., bind.kept, returns=bind.new(Thing), check=check)
    make, owner, buffer = Thing if is_constructor else new, Thing.of(1), Buffer()
    weakref.finalize(buffer, events.append, "buffer")
    with owner.borrow(lock=True):  # so that the free is left for later
        if closed_in == "check":
            assert make(owner, buffer).closed
        else:
            with pytest.raises(ValueError, match="the Thing that was to own the result is closed"):
                make(owner, buffer)
        del buffer
    assert events[:2] == ["check", 2] and 1 in events  # a collection can delay the buffer
    owner = None  # on 3.13t, the class and so its closure are immortal


@pytest.mark.parametrize(
    ("returns", "frees"), [(bind.part, []), (bind.retained, [2]), (bind.new, [2])]
)
def test_a_result_can_have_an_address_that_the_call_consumed(returns, frees):
    freed = []
    Node = type("Node", (po.Handle,), {}, free=freed.append, retain=id)
    adopt = bind.function(lambda _, child: child, ..., bind.consumed, returns=returns(Node))
    parent, child = Node(1), Node(2)
    with adopt(parent, child) as adopted:
        assert child.closed and not adopted.closed and Node.find(2) is adopted
    assert freed == frees
