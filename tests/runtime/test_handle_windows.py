"""Handles in the narrow windows, on small stacks, at exit and across fork."""

import gc
import sys
import threading

from isolation import LACKING, in_fork, isolated, raises
from pauses import Paused, hooks
from specimens import unbiased

import pyobjpreserve as po
from pyobjpreserve import bind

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
def test_a_child_of_fork_frees_only_what_it_closes_and_no_lost_thread_had_borrowed():
    plain, borrowed, others = Thing(1), Thing(2), [Thing(3)]
    inside, leave = threading.Event(), threading.Event()

    def hold():
        with borrowed.borrow():
            inside.set()
            leave.wait()

    def child():
        assert Thing.find(1) is plain
        others.clear()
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


class Locked(Thing):
    __init__ = bind.constructor(lambda address, *_: address)
    finish = bind.function(lambda address: freed.append(-address), bind.consumed)
    item = po.Field()


@isolated(hooks=True)
def test_g13_a_free_is_not_left_to_a_holder_that_has_just_let_go():
    root = Locked(1)
    box = [unbiased(Locked, 2, root)]
    with root.borrow(lock=True):
        dropping = Paused("tree: about to leave a free", box.clear)
    dropping.finish()
    assert freed == [2]


@isolated(hooks=True)
def test_g13_close_waits_for_a_child_that_another_thread_is_dropping():
    root = Locked(1)
    dropping = Paused("handle: dropped", [unbiased(Locked, 2, root)].clear)
    with raises(ValueError, "free is still to come"):
        Locked.of(2)
    (resume := threading.Timer(0.02, dropping.finish)).start()
    root.close()
    assert freed == [2, 1]
    resume.join()


@isolated("close", "finish", hooks=True)
def test_g13_an_item_waits_for_a_holder_that_is_being_dropped(end):
    holders, item = [unbiased(Locked, 1)], Locked(2)
    holders[0].item = item
    dropping = Paused("handle: dropped", holders.clear)
    (resume := threading.Timer(0.02, dropping.finish)).start()
    getattr(item, end)()
    resume.join()
    assert freed == [1, 2 if end == "close" else -2]


@isolated(hooks=True)
def test_g13_a_ring_waits_for_a_holder_that_is_being_dropped():
    holders, a, b = [unbiased(Locked, 1)], Locked(2), Locked(3)
    holders[0].item, a.item, b.item = a, b, a
    dropping = Paused("handle: dropped", holders.clear)
    a.close()
    b.close()
    assert freed == []
    dropping.finish()
    assert freed[0] == 1 and sorted(freed) == [1, 2, 3]
    a.item = None


@isolated("freed", "lets go", hooks=True)
def test_g13_an_item_is_freed_if_its_holder_goes_just_after_it_was_seen(how):
    holder, item = Locked(1), Locked(2)
    holder.item = item
    # close() would look a second time, so the end of a borrow makes it idle.
    (borrow := item.borrow()).__enter__()
    item.close()
    closing = Paused("holders: looked", lambda: borrow.__exit__(None, None, None))
    if how == "freed":
        holder.close()
    else:
        holder.item = None
    closing.finish()
    assert freed[-1] == 2


@isolated(hooks=True)
def test_g14_a_borrow_that_begins_as_a_handle_is_consumed_holds_that_off():
    handle = Locked(1)
    consuming = Paused("consume: prepared", handle.finish)
    with handle.borrow():
        hooks().resume()
        consuming.thread.join(0.05)
        assert freed == []
    consuming.finish()
    assert freed == [-1]


@isolated(hooks=True)
def test_g14_a_handle_that_is_kept_just_then_is_not_consumed():
    class Shared(Locked, threads="shared"):
        pass

    def consume():
        with raises(ValueError, "is closed"):
            item.finish()

    keeper, item = Shared(1), Shared(2)
    consuming = Paused("consume: prepared", consume)
    bind.function(lambda *_: None, ..., bind.kept)(keeper, item)
    consuming.finish()
    assert freed == []
    bind.function(lambda *_: None, ..., bind.released)(keeper, item)
    assert freed == [2]


@isolated("find", "of", hooks=True, needs_no_gil=True)
def test_a_lookup_never_gives_a_handle_that_a_drop_has_closed(lookup):
    class Part(po.Handle):
        pass

    gc.disable()  # the threads wait at a spin lock, where a collection could not stop them
    parts = [unbiased(Part, 1)]
    finding = Paused("table: seen open", getattr(Part, lookup), 1)
    (dropping := threading.Thread(target=parts.clear)).start()
    dropping.join(0.05)
    found = finding.finish()
    dropping.join()
    assert found is None or not found.closed


@isolated(hooks=True)
def test_a_result_that_another_thread_finds_and_closes_is_no_error():
    making = Paused("result: has its handle", bind.function(lambda: 1, returns=bind.new(Thing)))
    (found := Thing.find(1)).close()
    assert making.finish() is found and freed == [1]


@isolated(hooks=True)
def test_g6_garbage_that_another_thread_takes_after_the_frees_is_not_cleared():
    class Marked(list):
        pass

    thing = Thing(1)
    thing.notes = Marked([thing])
    del thing
    collecting = Paused("garbage: about to judge", gc.collect)
    (taken,) = [each for each in gc.get_objects() if type(each) is Marked]
    collecting.finish()
    assert freed == [1] and taken[0].notes is taken
