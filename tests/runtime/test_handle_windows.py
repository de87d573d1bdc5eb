"""Handles in the narrow windows, on small stacks, at exit and across fork."""

import gc
import sys
import threading

from isolation import LACKING, in_fork, isolated
from pauses import Paused
from specimens import unbiased

import pyobjpreserve as po

freed = []


class Thing(po.Handle, free=freed.append):
    pass


@isolated(hooks=True)
def test_a_handle_that_joins_its_owner_during_a_close_is_closed_and_freed_first():
    owner = Thing(1)
    joining = Paused("handle: about to join its owner", Thing, 2, owner)
    owner.close()
    assert freed == []
    assert joining.finish().closed and freed == [2, 1]


@isolated(hooks=True)
def test_of_waits_for_a_handle_that_another_thread_is_creating():
    creating, got = Paused("handle: entered", Thing.of, 1), []
    assert Thing.find(1) is None
    if not LACKING["fork"]:
        in_fork(lambda: Thing.of(1).pointer)  # where that thread is gone
    (rival := threading.Thread(target=lambda: got.append(Thing.of(1)))).start()
    rival.join(0.05)
    assert rival.is_alive()
    first = creating.finish()
    rival.join()
    assert got == [first]


@isolated(hooks=True)
def test_a_handle_that_is_being_freed_is_not_found_and_makes_way():
    box = [unbiased(Thing, 1)]
    dying = Paused("dealloc: about to disown", box.clear)
    assert Thing.find(1) is None
    successor = Thing.of(1)
    dying.finish()
    assert Thing.find(1) is successor and freed == [1]


@isolated("dropped", "closed", "garbage")
def test_g7_a_long_chain_of_owners_is_freed_in_order_on_a_small_stack(how):
    def run():
        last = root = Thing(1)
        for address in range(2, 200_001):
            last = Thing(address, last)
        if how == "closed":
            root.close()
        elif how == "garbage":
            root.last = last
        del root, last
        gc.collect()

    threading.stack_size(256 << 10)
    (thread := threading.Thread(target=run)).start()
    thread.join()
    assert freed == list(range(200_000, 0, -1))


@isolated(needs="fork")
def test_a_child_of_fork_frees_its_own_copy_unless_a_lost_thread_had_borrowed_it():
    plain, borrowed = Thing(1), Thing(2)
    inside, leave = threading.Event(), threading.Event()

    def hold():
        with borrowed.borrow():
            inside.set()
            leave.wait()

    def child():
        assert Thing.find(1) is plain
        plain.close()
        borrowed.close()
        assert freed == [1]

    (thread := threading.Thread(target=hold)).start()
    inside.wait()
    in_fork(child)
    leave.set()
    thread.join()
    assert freed == [] and not plain.closed


@isolated(prints="2\n1\n")
def test_exit_frees_the_handles_of_a_module_in_order_even_on_a_cycle():
    class Printed(po.Handle, free=print):
        child = po.Field()

    main = sys.modules["__main__"]
    main.owner = Printed(1)
    main.owner.child = Printed(2, main.owner)
    return "leaks"
