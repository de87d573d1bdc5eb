"""G14: declared calls, closes and frees on several threads."""

import contextlib
import functools
import os
import signal
import sys
import threading
import time

import pytest
from other_threads import blocked, elsewhere, meanwhile, would_deadlock

import pyobjpreserve as po
from pyobjpreserve import bind
from pyobjpreserve.testing import race


def test_g14_calls_and_frees_in_one_tree_never_overlap(one):
    root = one.Node(None)

    def work():
        mine = one.Node(root)
        for _ in range(1500):
            mine.use()
            one.Node(mine)

    race(work, work, work)


def test_g14_a_keeper_and_its_item_have_one_lock(one):
    holder, item = one.Node(None), one.Node(None)
    holder.hold(item)
    with meanwhile(item.borrow(lock=True)) as leave, blocked(holder.use):
        leave.set()


def test_g14_calls_on_two_trees_in_opposite_orders_do_not_deadlock(one):
    a, b = one.Node(None), one.Node(None)
    race(*[lambda x=x, y=y: [x.use_with(y) for _ in range(3000)] for x, y in ((a, b), (b, a))])


def test_other_trees_shared_handles_and_unlocked_calls_do_not_wait(one):
    class Shared(one.Node, threads="shared"):
        pass

    node, shared = one.Node(None), Shared(None)
    with meanwhile(node.borrow(lock=True)), meanwhile(shared.borrow(lock=True)):
        assert one.Node(None).use() == shared.use() == 7
        assert bind.function(one.lib.node_get, lock=False)(node) == 0
        with meanwhile(one.Node(shared).borrow(lock=True)):
            assert one.Node(shared).use() == 7


def test_g14_a_drop_leaves_its_free_to_the_holder_of_the_lock(one):
    freed_on = []

    class Noted(one.Node, free=lambda p: (one.lib.node_free(p), freed_on.append(me()))):
        pass

    me, root = threading.get_ident, one.Node(None)
    children = [Noted(root)]
    with meanwhile(root.borrow(lock=True)):
        children.clear()
        assert freed_on == []
    assert len(freed_on) == 1 and freed_on != [me()]


def test_close_takes_the_lock_and_is_done_when_it_returns(one):
    serial = (child := one.Node(one.Node(None))).serial
    with meanwhile(child.owner.borrow(lock=True)) as leave, blocked(child.close):
        assert not child.closed
        leave.set()
    assert one.lib.freed_at(serial)


def test_close_is_done_when_it_returns_while_other_threads_drop_what_it_owns(one):
    roots = [one.Node(None) for _ in range(400)]
    children, barrier = [[one.Node(root) for _ in range(3)] for root in roots], threading.Barrier(2)

    def close():
        for root in roots:
            serial = root.serial
            barrier.wait()
            root.close()
            unfreed.extend([] if one.lib.freed_at(serial) else [serial])

    unfreed = []
    race(close, lambda: [(barrier.wait(), each.clear()) for each in children])
    assert unfreed == []


def test_close_can_wait_for_other_threads_but_not_for_its_own(one):
    child = one.Node(root := one.Node(None))
    serial = root.serial
    with meanwhile(child.borrow()) as leave, blocked(root.close, True):
        leave.set()
    assert one.lib.freed_at(serial)
    node = one.Node(None)
    with node.borrow(), bind.view(node, node.data(), 1):
        node.close(wait=True)


def test_a_ring_of_waits_is_an_error_for_the_thread_that_would_close_it(one):
    a, b, barrier = one.Node(None), one.Node(None), threading.Barrier(2)

    def cross(held, wanted):
        try:
            with held.borrow(lock=True):
                barrier.wait()
                return wanted.use()
        except RuntimeError as error:
            return str(error)[:25]

    outcomes = race(lambda: cross(a, b), lambda: cross(b, a))
    assert set(outcomes) == {7, "Node.use() would deadlock"}


def test_a_waiter_gets_its_turn_beside_a_thread_that_never_pauses(one):
    node, done = one.Node(None), threading.Event()
    slow = bind.function(lambda _: time.sleep(0.002))

    def busy():
        while not done.is_set():
            slow(node)

    race(busy, lambda: ([node.use() for _ in range(20) if not time.sleep(0.001)], done.set()))


def test_a_generator_can_take_its_lock_to_another_thread(one):
    def rows():
        with node.borrow(lock=True):
            yield

    node = one.Node(None)
    next(suspended := rows())
    elsewhere(suspended.close)
    assert elsewhere(node.use) == 7


def test_a_handle_of_one_thread_refuses_the_others(one):
    child = one.Node(local := one.Local(None))
    for call in local.use, child.use, local.close, local.borrow(lock=True).__enter__:
        with pytest.raises(RuntimeError, match="belongs to the thread that created it"):
            elsewhere(call)
    assert child.use() == 7


def test_its_free_runs_on_that_thread_at_the_next_call_or_at_its_end(one):
    freed_on, box, barrier = [], [], threading.Barrier(2)

    class Local(one.Local, free=lambda p: (one.lib.node_free(p), freed_on.append(me()))):
        pass

    def create():
        box.extend(Local(None) for _ in range(3))
        for expected in 1, 2:
            barrier.wait()
            barrier.wait()
            # Without prompt freeing, CPython itself sends the drop here.
            assert len(freed_on) == expected - 1 or not po._runtime.prompt_free
            if expected == 1:
                one.Node(None).use()
        return me()

    def drop():
        for _ in range(2):
            barrier.wait()
            box.pop()
            barrier.wait()

    me = threading.get_ident
    assert freed_on == [race(create, drop)[0]] * 3 and box[0].closed
    with pytest.raises(RuntimeError, match="which has ended"):
        box[0].use()


def test_frees_in_a_tree_that_was_never_locked_do_not_wait_and_the_first_call_waits_for_them():
    inside, leave = threading.Event(), threading.Event()

    class Plain(po.Handle, free=lambda pointer: pointer == 2 and (inside.set(), leave.wait())):
        use = bind.function(id)

    root = Plain(1)
    (thread := threading.Thread(target=Plain(2, root).close, daemon=True)).start()
    inside.wait()
    Plain(3, root).close()
    assert Plain.find(3) is None
    with blocked(root.use):
        leave.set()
    thread.join()


def test_such_a_free_may_itself_make_the_first_call_and_then_keeps_the_lock():
    def free(pointer):
        if pointer == 2:
            root.use()
            stack.enter_context(blocked(root.use))

    class Plain(po.Handle, free=free):
        use = bind.function(int)

    with contextlib.ExitStack() as stack:
        Plain(2, root := Plain(1)).close()
    root = None  # 3.13t never frees the class, whose free refers to it


@pytest.mark.parametrize("other_call", ["use", "hold"])
def test_g14_no_call_that_was_waiting_gets_in_before_such_a_free_has_ended(other_call):
    def free(pointer):
        if pointer == 2:
            other.start()
            other.join(0.01)  # long enough for it to want the next turn
            root.use()
            events.append("freed")

    class Plain(po.Handle, free=free):
        use = bind.function(int)

    events = []
    roles = (..., bind.kept) if other_call == "hold" else ()
    call = bind.function(lambda *_: events.append("called"), *roles)
    with Plain(3) as keeper, Plain(1) as root:
        other = threading.Thread(target=call, args=[keeper, root])
        Plain(2, root).close()
        other.join()
    assert events == ["freed", "called"]
    root = None  # 3.13t never frees the class, whose free refers to it


def test_g14_the_call_that_such_a_free_makes_waits_for_the_other_frees():
    def free(pointer):
        if pointer == 2:
            inside.set()
            leave.wait()
        elif pointer == 3:
            root.use()

    class Plain(po.Handle, free=free):
        use = bind.function(int)

    inside, leave, root = threading.Event(), threading.Event(), Plain(1)
    (thread := threading.Thread(target=Plain(2, root).close, daemon=True)).start()
    inside.wait()
    with blocked(Plain(3, root).close):
        leave.set()
    thread.join()
    root = None  # 3.13t never frees the class, whose free refers to it


def test_two_such_frees_cannot_both_make_the_first_call():
    def free(pointer):
        if pointer > 1:
            barrier.wait()
            errors.append(would_deadlock(root.use))

    class Plain(po.Handle, free=free):
        use = bind.function(int)

    barrier, errors = threading.Barrier(2), []
    with Plain(1) as root:
        race(Plain(2, root).close, Plain(3, root).close)
        assert sorted(errors) == [False, True] and root.use() == 1
    root = None  # 3.13t never frees the class, whose free refers to it


def test_close_waits_for_a_free_that_a_drop_has_begun():
    inside, leave = threading.Event(), threading.Event()

    class Made(po.Handle, free=lambda _: (inside.set(), leave.wait())):
        __init__ = bind.constructor(lambda: 1)

    threading.Thread(target=Made, daemon=True).start()
    inside.wait()
    with blocked(Made.find(1).close):
        leave.set()


def test_g14_a_part_of_a_shared_handle_has_one_lock_with_what_it_keeps(one):
    class Shared(po.Handle, free=id, threads="shared"):
        pass

    class Part(po.Handle):
        hold = bind.function(lambda *_: None, ..., bind.kept)
        use = bind.function(id)

    with Shared(1) as shared:
        part, item = Part.of(2, owner=shared), one.Node(None)
        part.hold(item)
        with meanwhile(item.borrow(lock=True)) as leave, blocked(part.use):
            leave.set()


@pytest.mark.parametrize("how_it_ends", ["drop", "close"])
def test_g14_the_next_handle_of_a_part_has_the_same_lock(one, how_it_ends):
    class Part(po.Handle):
        hold = bind.function(lambda *_: None, ..., bind.kept)
        use = bind.function(id)

    class Shared(po.Handle, free=id, threads="shared"):
        part = bind.function(lambda _: 2, returns=bind.part(Part))

    with Shared(1) as shared:
        part, item = shared.part(), one.Node(None)
        part.hold(item)
        if how_it_ends == "close":
            part.close()
        del part
        with meanwhile(item.borrow(lock=True)) as leave, blocked(shared.part().use):
            leave.set()


@pytest.mark.parametrize("returns", [bind.retained, bind.new, bind.part])
@pytest.mark.parametrize("handles_between", [0, 2])
def test_g14_a_handle_has_the_lock_of_a_closed_one_whose_call_goes_on(returns, handles_between):
    class Counted(po.Handle, free=id, retain=id):
        use = bind.function(id)

    @contextlib.contextmanager
    def closed_while_locked():
        with (first := get()).borrow(lock=True):
            first.close()
            yield

    get = bind.function(lambda: 1, returns=returns(Counted))
    with meanwhile(closed_while_locked()) as leave:
        for _ in range(handles_between):
            get()
        with blocked(get().use):
            leave.set()


def test_g14_the_next_handle_of_a_closed_item_has_its_keepers_lock(one):
    class Counted(po.Handle, free=id, retain=id):
        use = bind.function(id)

    keeper, get = one.Node(None), bind.function(lambda: 1, returns=bind.retained(Counted))
    with get() as item:
        bind.function(lambda *_: None, ..., bind.kept)(keeper, item)
    with meanwhile(keeper.borrow(lock=True)) as leave, blocked(get().use):
        leave.set()


def test_g14_a_part_has_the_same_lock_under_the_next_handle_of_its_owner(one):
    class Part(po.Handle):
        use = bind.function(id)

    class Shared(po.Handle, free=id, retain=id, threads="shared"):
        part = bind.function(lambda _: 2, returns=bind.part(Part))

    keeper, get = one.Node(None), bind.function(lambda: 1, returns=bind.retained(Shared))
    with get() as shared:
        bind.function(lambda *_: None, ..., bind.kept)(keeper, shared.part())
    with meanwhile(keeper.borrow(lock=True)) as leave, blocked(get().part().use):
        leave.set()


def test_g14_calls_that_overlap_on_one_slot_keep_both_values():
    def store(_, item):
        if item == 10:  # the library may have done its store, or be about to
            elsewhere(put, keeper, items[20])

    def close_all():
        for item in items.values():
            item.close()

    freed = []
    Item = type("Item", (po.Handle,), {}, free=freed.append, threads="shared")
    put = bind.function(store, ..., bind.kept(slot="item"))
    items = {number: Item(number) for number in (5, 10, 20)}
    with Item(1) as keeper:
        put(keeper, items[5])
        put(keeper, items[10])
        close_all()
        assert freed == [5]
        put(keeper, Item(30))
        assert sorted(freed) == [5, 10, 20]


PROGRAM = """
import os, signal, threading
from stress.strict import WAYS, binding
c = binding.make(WAYS[0])
def hold(manager):
    inside = threading.Event()
    def stay():
        with manager:
            inside.set()
            threading.Event().wait()
    threading.Thread(target=stay, daemon=True).start()
    inside.wait()
locked, borrowed, free = c.Node(None), c.Node(None), c.Node(None)
hold(locked.borrow(lock=True))
hold(borrowed.borrow())
waits = [locked.use, lambda: free.use_with(locked), locked.close, lambda: borrowed.finish(0)]
"""


@pytest.mark.thread_unsafe(reason="starts a process")
@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="there is no interval timer here")
def test_ctrl_c_ends_any_wait_and_leaves_no_lock_held(run):
    program = """
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for wait in *waits, lambda: borrowed.close(wait=True):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.02)
                wait()
            except KeyboardInterrupt:
                print("ended", end=" ")
        (thread := threading.Thread(target=lambda: print(free.use()))).start()
        thread.join()
    """
    assert run(PROGRAM, program) == "ended " * 5 + "7"


@pytest.mark.thread_unsafe(reason="starts a process")
@pytest.mark.skipif(not hasattr(os, "fork") or sys.platform == "win32", reason="needs fork()")
def test_a_child_of_fork_never_waits_for_a_thread_that_it_does_not_have(run):
    program = """
        with free.borrow(lock=True):
            pid = os.fork()
        if not pid:
            for wait in waits:
                try: wait()
                except RuntimeError as error: print("survive" in str(error), end=" ")
            borrowed.close(wait=True)
            print(free.use(), flush=True)
            os._exit(0)
        assert os.wait()[1] == 0
    """
    assert run(PROGRAM, program) == "True " * 4 + "7"


@pytest.mark.parametrize("end", [lambda node: node.close(wait=True), lambda node: node.finish(0)])
def test_a_wait_for_a_borrow_that_has_ended_is_in_no_ring(one, end):
    def borrow_and_then_call(borrowed, locked, barrier):
        with borrowed.borrow():
            barrier.wait()
            time.sleep(0.003)
        return locked.use()

    def lock_and_wait(borrowed, locked, barrier):
        with locked.borrow(lock=True):
            barrier.wait()
            end(borrowed)

    for _ in range(10):
        both = one.Node(None), one.Node(None), threading.Barrier(2)
        race(
            functools.partial(borrow_and_then_call, *both), functools.partial(lock_and_wait, *both)
        )


@pytest.mark.parametrize("other_waits_for", ["a lock", "a borrow"])
def test_a_ring_through_a_wait_for_a_borrow_is_an_error(one, other_waits_for):
    a, b, barrier = one.Node(None), one.Node(None), threading.Barrier(2)
    locks = other_waits_for == "a lock"

    def cross(manager, wait):
        with manager:
            barrier.wait()
            return would_deadlock(wait)

    assert any(
        race(
            lambda: cross(a.borrow(lock=locks), lambda: b.close(wait=True)),
            lambda: cross(b.borrow(), a.use if locks else lambda: a.close(wait=True)),
        )
    )


def test_a_ring_through_a_free_in_a_tree_that_was_never_locked_is_an_error(one):
    node, barrier, errors = one.Node(None), threading.Barrier(2), []

    class Plain(po.Handle):
        use = bind.function(lambda pointer: pointer)

    class Child(
        po.Handle, free=lambda _: (barrier.wait(), errors.append(would_deadlock(node.use)))
    ):
        pass

    def call():
        with node.borrow(lock=True):
            barrier.wait()
            errors.append(would_deadlock(root.use))

    root = Plain(1)
    race(Child(2, owner=root).close, call)
    assert sorted(errors) == [False, True]
    node = None  # on 3.13t, the class and so its closure are immortal


@pytest.mark.parametrize("consumes", [False, True])
def test_a_ring_through_a_wait_for_a_call_is_an_error(one, consumes):
    node, root, barrier = one.Node(None), one.Node(None), threading.Barrier(2)
    child = one.Node(root)
    call = bind.function(lambda _: (barrier.wait(), would_deadlock(node.use))[1], lock=False)

    def end():
        with node.borrow(lock=True):
            barrier.wait()
            return would_deadlock(lambda: root.finish(0) if consumes else root.close(wait=True))

    assert any(race(lambda: call(child), end))
