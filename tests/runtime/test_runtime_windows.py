"""The narrow windows of the protocol, held open by the pause points of the test build."""

import atexit
import ctypes
import gc
import os
import signal
import sys
import sysconfig
import threading
import weakref

from isolation import in_fork, isolated
from pauses import Paused, hooks
from specimens import Mortal, Node, eventually, is_whole, once_mirrored, ring, unbiased

import pyobjpreserve as po
from pyobjpreserve import _runtime
from stress.native import (
    LEFT,
    CNode,
    attached,
    borrow,
    downgrade,
    foreign,
    probe,
    take,
    unwrap,
    wrap,
)


@isolated(hooks=True)
def test_g1_the_loser_of_a_first_wrap_takes_the_winners_wrapper():
    finalized = []
    CNode.__del__ = lambda self: finalized.append(vars(self))
    pointer = attached.node_new()
    loser = Paused("wrap: allocated", wrap, pointer)
    winner = wrap(pointer)
    winner.note = "won"
    assert loser.finish() is winner
    assert (po.counts(winner), finalized) == ((2, 0, True), [])
    del winner
    attached.release(pointer)
    assert finalized == [{"note": "won"}]


@isolated(hooks=True)
def test_g1_a_late_pin_is_not_missed_by_other_owners_or_the_collector():
    node = CNode()
    node.note = "kept"
    late = Paused("retain: counted", foreign.retain, pointer := borrow(node))
    node.left = node
    gc.collect()
    node.left = None
    late.finish()
    del node
    gc.collect()
    assert take(pointer).note == "kept"


@isolated(hooks=True)
def test_g1_a_late_unpin_does_not_undo_the_next_pin():
    node = Node()
    node.note = "kept"
    late = Paused("release: crossed", attached.release, unwrap(node))
    ref = po.Ref(node)
    del node
    late.finish()
    assert ref.get().note == "kept"


@isolated(hooks=True)
def test_g3_a_weak_reference_made_just_before_2_to_1_can_be_upgraded():
    node = Node()
    crossing = Paused("release: about to cross", attached.release, unwrap(node))
    weak = po.WeakRef(node)
    crossing.finish()
    assert po.counts(node) == (1, 1, True)
    assert weak.lock() is node


@isolated(hooks=True)
def test_g3_an_upgrade_that_the_last_decref_overtakes_gives_nothing():
    node = Node()
    upgrade = Paused("upgrade: tried", foreign.upgrade, weak := downgrade(node))
    del node
    strangers = [Node() for _ in range(100)]  # one of them reuses the wrapper's memory
    assert upgrade.finish() == 0
    assert {po.counts(each).strong for each in strangers} == {1}
    attached.weak_release(weak)


@isolated(hooks=True)
def test_g3_nothing_revives_a_wrapper_that_is_being_freed():
    box = [unbiased(Node)]
    box[0].child = Node()
    weak = downgrade(box[0])
    dying = Paused("dealloc: about to disown", box.clear)
    assert attached.upgrade(weak) == foreign.upgrade(weak) == 0
    assert weak not in [row[0] for row in _runtime.census(True)]
    gc.collect()
    dying.finish()
    attached.weak_release(weak)


@isolated("before finalizers", "after the collection", hooks=True)
def test_g3_an_upgrade_that_the_collector_overtakes_gives_nothing(resumed):
    """The upgrade was told that all is well, and counts its reference after the verdict."""
    first, upgrade, results, refuge = ring(), [], [], []
    weak = downgrade(first)

    def resume(_=None):
        results.append(upgrade.pop().finish())

    watcher = weakref.ref(first, resume if resumed == "before finalizers" else lambda _: None)
    if resumed == "after the collection" and sys.version_info < (3, 15):
        first.tenant = Mortal(lambda self: refuge.append(self.left))  # so that it has a count
        first.tenant.left = first
    del first
    with once_mirrored(lambda: upgrade.append(Paused("upgrade: asked", foreign.upgrade, weak))):
        gc.collect()
    if resumed == "after the collection":
        resume()
    assert (results, watcher()) == ([0], None)
    attached.weak_release(weak)
    refuge.clear()


@isolated(hooks=True)
def test_g3_an_upgrade_that_has_counted_before_the_verdict_keeps_its_object():
    first, upgrade = ring(), []
    weak = downgrade(first)
    del first
    with once_mirrored(lambda: upgrade.append(Paused("upgrade: tried", foreign.upgrade, weak))):
        gc.collect()
    assert is_whole(take(upgrade.pop().finish()))
    attached.weak_release(weak)


@isolated()
def test_g3_garbage_without_a_wrapper_cannot_be_upgraded_either():
    first, middle, seen = CNode(), attached.node_new(), []
    attached.store(borrow(first), LEFT, middle)
    attached.store(middle, LEFT, borrow(first))
    attached.weak_retain(middle)
    attached.release(middle)
    watcher = weakref.ref(first, lambda _: seen.append(foreign.upgrade(middle)))
    del first
    gc.collect()
    assert (seen, watcher()) == ([0], None)
    attached.weak_release(middle)


@isolated(hooks=True)
def test_g3_a_census_does_not_open_a_condemned_object_to_upgrades():
    node, seen = Node(), []
    node.me, weak = node, po.WeakRef(node)

    def look(_):
        census = Paused("census: seized", _runtime.census, False)
        seen.append(weak.lock())
        census.finish()

    watcher = weakref.ref(node, look)
    del node
    gc.collect()
    assert (seen, watcher()) == ([None], None)


@isolated(hooks=True)
def test_g4_a_store_waits_for_a_load_that_has_read_the_field():
    owner, value = attached.node_new(), attached.node_new()
    attached.store(owner, LEFT, value)
    attached.release(value)
    load = Paused("load: read", foreign.load, owner, LEFT)
    store = threading.Thread(target=foreign.store, args=(owner, LEFT, 0))
    store.start()
    store.join(0.05)
    assert store.is_alive()
    assert load.finish() == value
    store.join()
    assert attached.strong(value) == 1
    attached.release(value)
    attached.release(owner)


@isolated("seize: about to decref", "mirror: letting go", hooks=True, needs="fork")
def test_g4_a_scan_drops_no_python_reference_under_a_spin_lock(point):
    """Even a decref that is not the last can detach, to wait for a mutex of the interpreter's."""
    holder, pointer = CNode(), attached.node_new()
    attached.store(borrow(holder), LEFT, pointer)
    attached.release(pointer)

    def collect():
        with once_mirrored(lambda: holder.left):  # wraps it while the mirror has a proxy for it
            gc.collect()

    scan = Paused(point, collect if "mirror" in point else lambda: _runtime.census(False))
    assert holder.left is wrap(pointer)  # takes the object's lock
    Node()  # takes the lock of its shard
    in_fork(lambda: po.counts(holder.left))
    scan.finish()


@isolated(
    hooks=True, env={"MALLOC_PERTURB_": "165", "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
)
def test_g5_objects_die_without_waiting_while_a_collection_walks_their_list():
    kept = ring()
    pointers = [attached.node_new() for _ in range(1000)]  # the walk begins at the newest
    collection = Paused("mirror: found an object", gc.collect)
    for pointer in pointers:
        foreign.release(pointer)
    assert po.live_count() == 2
    collection.finish()
    assert is_whole(kept)


# Each route to a strong reference. It is given the only name for a ring, and returns what Python
# holds when the mirror is built, and a function that then takes the route and no other.


def retain(first):
    pointer = borrow(first)
    return first, lambda: foreign.retain(pointer) or pointer


def lingering(holder):
    """Once dropped, it is garbage that still shows the collector its edges."""
    holder.itself = holder
    return holder


def holder_of(first):
    holder = lingering(CNode())
    holder.left = first
    return holder, borrow(holder)


def field_load(first):
    holder, owner = holder_of(first)
    return holder, lambda: foreign.load(owner, LEFT)


def field_exchange(first):
    holder, owner = holder_of(first)
    return holder, lambda: foreign.exchange(owner, LEFT, 0)


def list_get(first):
    pointer = borrow(items := lingering(po.RefList([first])))
    return items, lambda: foreign.list_get(pointer, 0)


def list_pop(first):
    pointer = borrow(items := lingering(po.RefList([first])))
    return items, lambda: foreign.list_pop(pointer, 0)


def upgrade(first):
    pointer = borrow(first)
    return (first, po.WeakRef(first)), lambda: foreign.upgrade(pointer)


def store(first):
    pointer, fresh = borrow(first), CNode()
    return first, lambda: foreign.store(borrow(fresh), LEFT, pointer) or fresh


def first_wrap(first):
    holder, middle = lingering(CNode()), attached.node_new()
    attached.store(middle, LEFT, borrow(first))
    attached.store(borrow(holder), LEFT, middle)
    attached.release(middle)
    return holder, lambda: wrap(middle)


def python_read(first):
    holder, _ = holder_of(first)
    ref = weakref.ref(holder)
    return holder, lambda: ref()


ROUTES = (retain, field_load, field_exchange, list_get, list_pop, upgrade, store, first_wrap)


@isolated(*ROUTES, python_read)
def test_g6_a_reference_taken_after_the_mirror_was_built_keeps_its_object(route):
    *held, act = route(ring())
    got = []
    with once_mirrored(lambda: (got.append(act()), held.clear())):
        gc.collect()
    first = take(got[0]) if isinstance(got[0], int) else got[0].left
    assert first is not None and is_whole(first)


@isolated()
def test_g6_a_first_weak_reference_keeps_an_object_whose_verdict_cannot_be_asked_for():
    held = [ring()]
    pointer = borrow(held[0])
    with once_mirrored(lambda: (foreign.weak_retain(pointer), held.clear())):
        gc.collect()
    assert is_whole(take(attached.upgrade(pointer)))
    attached.weak_release(pointer)


@isolated("store", "compare_exchange", "list_set", "list_clear", hooks=True)
def test_g6_a_counted_edge_that_is_removed_does_not_hide_an_unseen_owner(removal):
    """The count then matches the edges by coincidence, and only the touch tells."""
    unseen = unwrap(ring())
    if removal.startswith("list"):
        held = [lingering(po.RefList([wrap(unseen)]))]
        arguments = (0, attached.node_new())
    else:
        held = [holder_of(wrap(unseen))[0]]
        arguments = (LEFT, unseen if removal == "compare_exchange" else 0)
    owner = borrow(held[0])
    collection = Paused("mirror: walked", gc.collect)
    getattr(foreign, removal)(owner, *arguments)
    held.clear()
    collection.finish()
    if removal.startswith("list"):
        attached.release(arguments[1])
    assert is_whole(take(unseen))


@isolated()
def test_g6_an_edge_taken_while_the_world_is_stopped_keeps_its_object():
    holder, owner = holder_of(ring())
    wire = probe.Tripwire()
    wire.arm(probe.operations["exchange"], owner, LEFT, 0)
    gc.collect()
    assert holder.left is None and is_whole(take(wire.result()))


@isolated(hooks=True)
def test_g8_a_release_deferred_as_the_drain_thread_resigns_is_not_lost():
    resigning = Paused("drain: about to resign", foreign.release, unwrap(Node()))
    foreign.release(unwrap(Node()))  # sees a thread running, so starts none
    assert po.live_count() == 1
    resigning.finish()
    eventually(lambda: po.live_count() == 0)


@isolated(hooks=True)
def test_g9_exit_waits_for_a_thread_that_is_inside_the_gate():
    freed = []
    Paused("gate: entered", foreign.retain, borrow(node := Mortal(freed.append)))
    closing = threading.Thread(target=atexit._run_exitfuncs)
    closing.start()
    eventually(lambda: not po.drain(0))
    closing.join(0.05)
    assert closing.is_alive()
    hooks().resume()
    closing.join()
    pointer = borrow(node)
    del node
    assert freed == []
    attached.release(pointer)
    freed.pop()


@isolated(hooks=True, needs="fork")
def test_g9_a_child_takes_over_a_lock_whose_holder_did_not_survive_the_fork():
    holder, owner = holder_of(value := CNode())
    load = Paused("load: read", foreign.load, owner, LEFT)

    def child():
        assert holder.left is value
        holder.left = None
        assert po.counts(value).strong == 1

    in_fork(child)
    assert take(load.finish()) is value


@isolated(hooks=True, needs="fork")
def test_g9_a_fork_waits_while_the_drain_thread_is_being_started():
    """A fork inside glibc's pthread_create leaves the child a double free."""
    release = Paused("drain: starting", foreign.release, unwrap(Node()))
    resumed = threading.Event()
    threading.Timer(0.2, lambda: (resumed.set(), hooks().resume())).start()
    pid = ctypes.CDLL(None).fork()  # os.fork() would stop the timer's thread
    if not pid:
        os._exit(0)
    waited = resumed.is_set()
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
    assert waited
    release.finish()


@isolated()
def test_g6_a_thread_that_moves_along_a_cycle_while_counts_are_read_is_seen():
    """The collector reads where it is going before the move, and where it was after the move."""
    first = ring()
    second, pointer, given_up = first.left, unwrap(first), []
    held_by_the_mirror = 0 if sysconfig.get_config_var("Py_GIL_DISABLED") else 1

    def gives_up_its_pin(wrapper):
        return sum(each is wrapper for each in gc.get_referents(wrapper)) > held_by_the_mirror

    def read_around_a_move():
        given_up.append(gives_up_its_pin(second))
        assert foreign.step(pointer) == borrow(second)
        given_up.append(gives_up_its_pin(first))

    with once_mirrored(read_around_a_move):
        gc.collect()
    attached.release(borrow(second))
    assert given_up == [True, False]
