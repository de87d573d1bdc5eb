"""G14: what a call that consumes a handle waits for, and what may change meanwhile."""

import contextlib
import gc
import threading

import pytest
from other_threads import blocked, would_deadlock

import pyobjpreserve as po
from pyobjpreserve import bind
from pyobjpreserve.testing import race

consume = bind.function(int, bind.consumed)


def holder_of(item, free):
    class Holder(po.Handle, free=free):
        item = po.Field()

    holder = Holder(1)
    holder.item = item
    return holder


def test_g14_a_consuming_call_waits_for_a_borrow_whose_thread_can_still_make_calls(one):
    node = one.Node(None)
    with contextlib.ExitStack() as stack:
        stack.enter_context(node.borrow())
        with blocked(node.finish, 0):
            assert node.use() == 7
            stack.close()
    assert node.closed


def test_g14_what_it_is_given_to_keep_during_that_wait_passes_on_too(one):
    node, late, resized = one.Node(None), one.Node(None), []
    node.hold(one.Node(None))
    with contextlib.ExitStack() as stack:
        stack.enter_context(node.borrow())
        with blocked(lambda: resized.append(node.resize())):
            node.hold(late)
            stack.close()
    serial = late.serial
    late.close()
    assert not one.lib.freed_at(serial)
    resized[0].close()
    assert one.lib.freed_at(serial)


def test_a_call_that_is_refused_passes_on_nothing(one):
    node, heir, item = one.Node(None), one.Node(None), one.Node(None)
    node.hold(item)
    with node.borrow(), pytest.raises(RuntimeError, match="is using it"):
        bind.function(lambda *_: None, ..., bind.consumed)(heir, node)
    serial = item.serial
    node.close()
    item.close()
    assert one.lib.freed_at(serial)


def test_it_waits_for_as_long_as_another_thread_is_freeing_a_holder():
    inside, leave = threading.Event(), threading.Event()
    item, consumed = type("Item", (po.Handle,), {})(2), []
    holder = holder_of(item, lambda _: (inside.set(), leave.wait()))
    (thread := threading.Thread(target=holder.close)).start()
    inside.wait()
    try:
        (waiter := threading.Thread(target=lambda: consumed.append(consume(item)))).start()
        waiter.join(1.5)  # longer than it waits for a holder that no thread is freeing
        assert waiter.is_alive()
    finally:
        leave.set()
        thread.join()
    waiter.join()
    assert consumed == [2]


def test_a_ring_through_that_wait_is_an_error(one):
    def free(_):
        barrier.wait()
        errors.append(would_deadlock(node.use))

    def end():
        with node.borrow(lock=True):
            barrier.wait()
            errors.append(would_deadlock(lambda: item.finish(0)))

    barrier, errors, node, item = threading.Barrier(2), [], one.Node(None), one.Node(None)
    race(holder_of(item, free).close, end)
    assert sorted(errors) == [False, True]
    node = None  # on 3.13t, the class and so its closure are immortal


def test_the_holders_own_free_cannot_consume_it(one):
    items = [one.Node(None)]
    holder = holder_of(items[0], lambda _: items.pop().finish(0))
    with pytest.raises(ValueError, match="another handle holds it"):
        holder.close()


@pytest.mark.thread_unsafe(reason="another thread's collection could delay the drop")
def test_it_runs_the_free_of_a_keeper_that_was_left_to_its_own_lock(one):
    item, keeper = one.Node(root := one.Node(None)), one.Node(root)
    keeper.hold(item)
    with root.borrow(lock=True):
        del keeper
        item.finish(0)
    assert item.closed


@pytest.mark.thread_unsafe(reason="drives the collector")
def test_a_consuming_call_waits_for_a_keeper_that_only_a_collection_holds(one):
    class Slow:
        def __del__(self):
            inside.set()
            leave.wait()

    def collect():
        while not inside.is_set():
            gc.collect()

    inside, leave = threading.Event(), threading.Event()
    keeper, item = one.Node(None), one.Node(None)
    child = one.Node(keeper)
    keeper.hold(item)
    slow = Slow()
    slow.itself = slow
    del slow
    (collector := threading.Thread(target=collect)).start()
    inside.wait()
    del child, keeper
    (timer := threading.Timer(0.02, leave.set)).start()
    item.finish(0)
    assert item.closed
    timer.join()
    collector.join()
