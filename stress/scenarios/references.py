"""G1 to G6. Workers call through the capsule, attached and detached, and on 3.14 through cffi."""

import collections
import gc
import itertools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import pyobjpreserve as po

from ..native import BACK, LEFT, RIGHT, CNode, attached, borrow, downgrade, looping, take, unwrap
from ..native.doors import door
from ..scenario import Run, scenario


class Tagged(CNode):
    __slots__ = ("tag",)
    tag: int
    note: Any
    extra: po.Field[Any] = po.Field()


def tagged(tag: int) -> Tagged:
    node = Tagged()
    node.tag, node.note, node.left = tag, [tag], CNode()
    return node


def check_whole(node: Tagged | None) -> None:
    assert node is None or (node.note[0] == node.tag and node.left is not None)


def with_collector(run: Run, work: Callable[[int], Any]) -> None:
    """Run the workers while one more thread collects."""
    finished: list[int] = []
    pause = threading.Event()

    def worker(index: int) -> None:
        try:
            work(index)
        finally:
            finished.append(index)

    def collect() -> None:
        while len(finished) < run.threads:
            gc.collect()
            pause.wait(0.002)

    run.on_threads(worker, collect)


@scenario
def g1_first_wrap(run: Run) -> None:
    """Threads race to wrap the same objects first, while foreign threads retain and release."""
    for _ in range(60):
        pointers = [attached.node_new() for _ in range(run.iterations)]

        def work(index: int, pointers: list[int] = pointers) -> list[Any]:
            return list(map(door(index).wrap, pointers))

        with looping("retain_and_release", pointers[len(pointers) // 2]):
            seen = run.on_threads(work)
        wrappers = list(map(take, pointers))
        assert all(each == wrappers for each in seen), "an object had two wrappers"
        assert {po.counts(wrapper) for wrapper in wrappers} == {(1, 0, True)}


@scenario
def g1_preserved_state(run: Run) -> None:
    """Objects cross 1<->2 on every thread, and keep their identity, slots and attributes."""
    holder = CNode()
    holder.left = tagged(-1)
    owner, identities = unwrap(holder), {-1: id(holder.left)}

    def work(index: int) -> None:
        api = door(index)
        for tag in range(index, run.iterations * 10 * run.threads, run.threads):
            node = tagged(tag)
            identities[tag] = id(node)
            api.retain(pointer := borrow(node))
            del node
            found = take(api.exchange(owner, LEFT, pointer))
            api.release(pointer)
            assert type(found) is Tagged and identities.pop(found.tag) == id(found)
            check_whole(found)

    with looping("load_and_walk", owner, LEFT, 1) as tally:
        run.on_threads(work)
    attached.release(owner)
    assert tally.total == 0


@scenario
def g2_weakrefs(run: Run) -> None:
    """Weakrefs answer while only native code holds an object, and each callback runs once."""
    queue = po.RefList()
    pointer, calls = unwrap(queue), collections.deque[Any]()

    def work(index: int) -> list[weakref.ref[Tagged]]:
        api, refs = door(index), []
        for tag in range(run.iterations * 15):
            node = tagged(tag)
            refs.append(weakref.ref(node, calls.append))
            owned = unwrap(node)
            queue.append(node)
            del node
            assert refs[-1]() is api.wrap(owned)
            api.release(owned)
            check_whole(refs[tag // 2]())
        return refs

    with looping("consume", pointer, threads=2):
        refs = list(itertools.chain(*run.on_threads(work)))
    take(pointer).clear()
    assert po.drain(60)
    assert not any(ref() for ref in refs)
    assert sorted(map(id, calls)) == sorted(map(id, refs))


@scenario
def g3_upgrade(run: Run) -> None:
    """Upgrades race the last decref and the collector, and give a whole object or nothing."""
    holder = CNode()
    owner = unwrap(holder)

    def work(index: int) -> None:
        api, chance = door(index), run.random(index)
        for tag in range(run.iterations * 12):
            node = tagged(tag)
            kind = chance.randrange(3)  # no cycle, a Python one, or a native one
            node.note.append(node if kind == 1 else None)
            node.extra = node if kind == 2 else None
            holder.back, weak = node, downgrade(node)
            del node
            check_whole(take(api.load(owner, BACK)))
            check_whole(take(api.upgrade(weak)))
            check_whole(holder.back)
            attached.weak_release(weak)

    with looping("load_and_walk", owner, BACK, 1, threads=2) as tally:
        with_collector(run, work)
    attached.release(owner)
    assert tally.total == 0, "a foreign thread upgraded to an emptied object"


class Reentrant(CNode):
    """Its finalizer takes the lock of the object that held it."""

    holder: CNode

    def __del__(self) -> None:
        assert self.holder.back is None


@scenario
def g4_fields(run: Run) -> None:
    """One object's fields and one list are read and replaced by all threads, with finalizers."""
    shared, items = Tagged(), po.RefList([CNode()])
    owner = unwrap(shared)

    def work(index: int) -> None:
        api, chance = door(index), run.random(index)
        for _ in range(run.iterations * 12):
            node, side = Reentrant(), chance.choice((LEFT, RIGHT))
            node.holder = shared
            shared.extra = items[0] = node
            api.store(owner, side, borrow(node))
            items.append(node)
            found = [items.pop(), shared.extra, items[0], take(api.load(owner, side)) or node]
            assert all(isinstance(each, CNode) for each in found)
            assert all(each.holder is shared for each in found if type(each) is Reentrant)

    with looping("shuffle", owner, threads=2) as tally:
        run.on_threads(work)
    attached.release(owner)
    assert (tally.total, len(items)) == (0, 1)


@scenario
def g5_release_under_a_lock(run: Run) -> None:
    """Foreign threads release under a mutex that attached threads take, while another collects."""
    queue = po.RefList()
    pointer, refs = unwrap(queue), collections.deque[weakref.ref[Tagged]]()

    def work(index: int) -> None:
        api = door(index)
        for tag in range(run.iterations * 12):
            queue.append(node := tagged(tag))
            refs.append(weakref.ref(node))
            owned = unwrap(node)
            del node
            attached.lock_and_unlock()
            check_whole(api.wrap(owned))
            api.release(owned)

    with looping("consume", pointer, threads=2) as tally:
        with_collector(run, work)
    assert tally.total + len(queue) == len(refs)
    take(pointer).clear()
    assert po.drain(60)
    assert not any(ref() for ref in refs)


@scenario
def g6_moved_children(run: Run) -> None:
    """Children outlive their holders during collections, and keep their attributes and fields."""

    def work(index: int) -> None:
        keepers: list[Any] = [CNode() for _ in range(64)]
        for tag in range(run.iterations * 12):
            child, holder, keeper = tagged(tag), CNode(), keepers[tag % len(keepers)]
            holder.left = child
            del child
            check_whole(keeper.left)
            keeper.left = holder.left
            del holder
            junk: Any = CNode()  # most likely where that holder was
            junk.me = junk
            del junk

    with_collector(run, work)


def ring(tag: int, size: int) -> Tagged:
    """A cycle of a wrapper and ``size`` wrapperless nodes, each held twice."""
    first = tagged(tag)
    first.note.append(first)
    head = unwrap(first)
    for _ in range(size):
        link = attached.node_new()
        attached.store(link, LEFT, head)
        attached.store(link, RIGHT, head)
        attached.release(head)
        head = link
    attached.store(borrow(first), LEFT, head)
    attached.release(head)
    return first


@scenario
def g6_cycles(run: Run) -> None:
    """Threads make, move, walk and drop native cycles during collections; none is cleared early."""
    holder = CNode()
    owner, refs = unwrap(holder), collections.deque[weakref.ref[Tagged]]()

    def work(index: int) -> None:
        api, chance = door(index), run.random(index)
        for tag in range(run.iterations * 4):
            holder.left = holder.back = first = ring(tag, chance.randrange(4))
            refs.append(weakref.ref(first))
            del first
            at = api.exchange(owner, LEFT, 0) if tag % 2 else api.load(owner, LEFT)
            for _ in range(4 if at else 0):
                following = api.load(at, LEFT)
                assert following, "a reachable object was cleared"
                api.release(at)
                at = following
            found = take(at)
            check_whole(found if isinstance(found, Tagged) else None)

    with (
        looping("borrow_and_walk", owner, 6) as moved,
        looping("borrow_and_walk", owner, 6, 20_000, threads=4) as rested,
        looping("load_and_walk", owner, BACK, 6) as upgraded,
    ):
        with_collector(run, work)
    take(owner).left = None
    assert moved.total + rested.total + upgraded.total == 0, "a foreign thread met a cleared object"
    assert po.drain(60)
    gc.collect()
    assert not any(ref() for ref in refs), "one collection left garbage"
