"""G6: cycles through native edges, and what the collector's settings do to that."""

import gc
import weakref

from isolation import isolated
from specimens import Mortal, Node, is_whole, on_thread, once_mirrored, ring

import pyobjpreserve as po
from pyobjpreserve.testing import race
from stress import native
from stress.native import BACK, LEFT, RIGHT, CNode, attached, borrow, take, unwrap


def self_edge():
    node = Node()
    node.child = node
    return node


def edge_and_attribute():
    node = Node()
    node.child = po.Object()
    node.child.owner = [node]
    return node


def shared_edges():
    top, bottom = Node(), Node()
    top.child, top.other = po.RefList([bottom, bottom]), Node()
    top.other.child = top.other.other = bottom
    bottom.child, bottom.parent = top, top
    return top


def through_a_ref():
    obj = po.Object()
    obj.me = po.Ref(obj)
    return obj


def wrapperless_and_shared():
    node = CNode()
    middle, items = attached.node_new(), attached.list_new()
    for side in (LEFT, RIGHT):
        attached.store(borrow(node), side, middle)
        attached.store(middle, side, items)
        attached.list_append(items, borrow(node))
        attached.list_append(items, middle)
    attached.release(middle)
    attached.release(items)
    return node


SHAPES = (ring, self_edge, edge_and_attribute, shared_edges, through_a_ref, wrapperless_and_shared)


@isolated(*SHAPES)
def test_g6_one_collection_frees_a_cycle_but_not_before_it_is_garbage(shape):
    obj = shape()
    obj.mark = "kept"
    size, counts, ref, weak = po.live_count(), po.counts(obj), weakref.ref(obj), po.WeakRef(obj)
    pointer = unwrap(obj)
    del obj
    gc.collect()
    obj = take(pointer)
    gc.collect()
    assert (po.live_count(), obj.mark, po.counts(obj).strong) == (size, "kept", counts.strong)
    assert weak.lock() is obj
    del obj
    on_thread(gc.collect)
    assert (po.live_count(), ref(), weak.lock()) == (0, None, None)


@isolated()
def test_g6_a_wrapperless_owner_keeps_a_cycle_and_garbage_spares_what_it_points_to():
    owner, kept = attached.node_new(), ring()
    attached.store(owner, LEFT, borrow(kept))
    ring().right = kept
    del kept
    gc.collect()
    assert po.live_count() == 3
    assert is_whole(take(owner).left)


@isolated()
def test_g3_an_upgrade_during_the_collection_of_its_target_gives_nothing():
    seen = []

    def look(_):
        seen.extend([weak.lock(), *(caller.upgrade(pointer) for caller in native.CALLERS)])

    for shape in (ring, lambda: CNode()):  # with and without native edges
        obj = shape()
        obj.me, weak, pointer = obj, po.WeakRef(obj), borrow(obj)
        watcher = weakref.ref(obj, look)  # runs before finalizers
        obj.tenant = Mortal(look)
        del obj
        gc.collect()
        assert (seen, watcher(), po.live_count()) == ([None, 0, 0, 0] * 2, None, 0)
        seen.clear()


@isolated()
def test_g6_nothing_is_cleared_under_foreign_threads_that_walk_and_move_cycles():
    holder = CNode()
    owner = unwrap(holder)

    def replace():
        for _ in range(200):
            for _ in range(10):
                holder.left = holder.back = ring()
            gc.collect()

    gc.freeze()  # the interpreter's own objects, so that each collection is quick
    with (
        native.looping("borrow_and_walk", owner, 5, 2000, threads=2) as moved,
        native.looping("load_and_walk", owner, BACK, 5) as upgraded,
    ):
        race(replace, replace)
    gc.unfreeze()
    attached.release(owner)
    assert (moved.total, upgraded.total) == (0, 0)


@isolated()
def test_counts_do_not_show_the_mirror():
    first, seen = ring(), []
    with once_mirrored(lambda: seen.append((po.counts(first), attached.strong(borrow(first))))):
        gc.collect()
    assert seen == [((2, 0, True), 2)]


@isolated()
def test_gc_disable_leaves_cycles_to_an_explicit_collection():
    for _ in range(20_000):
        ring()
    assert po.live_count() == 40_000
    gc.collect()
    assert po.live_count() == 0


@isolated()
def test_automatic_collections_free_native_cycles():
    gc.enable()
    gc.set_threshold(100, 1, 1)
    for _ in range(50_000):
        ring()
    assert po.live_count() < 50_000


@isolated()
def test_gc_freeze_keeps_frozen_cycles_and_what_they_hold():
    frozen = weakref.ref(ring())
    gc.freeze()
    frozen().right = ring()
    ring()
    gc.collect()
    assert po.live_count() == 4
    assert is_whole(frozen()) and is_whole(frozen().right)
    gc.unfreeze()


@isolated()
def test_with_gc_callbacks_cleared_native_cycles_stay_until_they_are_restored():
    saved = gc.callbacks[:]
    gc.callbacks.clear()
    first, plain = weakref.ref(ring()), po.Object()
    plain.me = plain
    del plain
    gc.collect()
    assert po.live_count() == 2 and is_whole(first())
    gc.callbacks[:] = saved


@isolated()
def test_gc_callbacks_cleared_during_a_collection_lose_nothing_live():
    saved, kept = gc.callbacks[:], ring()
    ring()
    gc.callbacks.append(lambda phase, info: gc.callbacks.clear())
    gc.collect()
    gc.collect()
    assert is_whole(kept) and po.counts(kept) == (2, 0, True)
    gc.callbacks[:] = saved
    gc.collect()
    assert po.live_count() == 2 and is_whole(kept)


@isolated("start", "stop")
def test_the_callback_survives_being_called_by_a_finalizer(phase):
    (callback,) = gc.callbacks
    kept = ring()
    ring().right = Mortal(lambda _: callback(phase, {"generation": 2}))
    gc.collect()
    assert is_whole(kept)


@isolated()
def test_proxies_that_escape_a_collection_hold_nothing():
    first, escaped = wrapperless_and_shared(), []
    with once_mirrored(lambda: escaped.extend(gc.get_referents(first))):
        gc.collect()
    proxy, _ = [each for each in escaped if type(each).__name__ == "Proxy"]
    assert gc.get_referents(proxy) == []


@isolated()
def test_g6_a_new_object_does_not_inherit_the_edges_of_a_holder_that_died_at_its_address():
    keeper, holders = Node(), [Node()]
    holders[0].child = Node()
    holders[0].child.note = "kept"

    def move_the_child_and_reuse_the_address():
        keeper.child = holders[0].child
        holders.clear()
        junk = Node()
        junk.me = junk

    with once_mirrored(move_the_child_and_reuse_the_address):
        gc.collect()
    assert vars(keeper.child) == {"note": "kept"}
