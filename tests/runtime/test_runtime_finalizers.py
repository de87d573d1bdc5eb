"""A __del__ that raises, blocks, resurrects or uses the runtime."""

import gc
import sys
import threading
import weakref

from isolation import isolated
from specimens import Mortal, Node, eventually, is_whole, on_thread, owned_mortal, ring

import pyobjpreserve as po
from stress.native import CNode, foreign, unwrap

# Each takes the only reference to an object out of a list, and makes the object die.


def last_name(box):
    box.clear()


def last_edge(box):
    po.RefList([box.pop()]).clear()


def foreign_thread(box):
    foreign.release(unwrap(box.pop()))
    assert po.drain(60)


def collector(box):
    box[0].right = box[0]
    box.clear()
    gc.collect()


DEATHS = (last_name, last_edge, foreign_thread, collector)


@isolated(*DEATHS)
def test_a_finalizer_runs_once_and_sees_the_whole_object(die):
    seen = []
    box = [Mortal(lambda self: seen.append((self.note, is_whole(self.left))))]
    box[0].note, box[0].left = "kept", ring()
    die(box)
    gc.collect()
    assert seen == [("kept", True)]


@isolated(*DEATHS)
def test_a_finalizer_that_raises_is_reported_and_the_object_is_freed(die):
    reported = []
    sys.unraisablehook = lambda event: reported.append(event.exc_type)
    die([Mortal(lambda _: 1 / 0)])
    assert (reported, po.live_count()) == ([ZeroDivisionError], 0)


@isolated(*DEATHS)
def test_g1_a_finalizer_may_resurrect_through_python_or_through_an_edge(die):
    for refuge in ([], po.RefList()):
        box = [Mortal(refuge.append)]
        box[0].note, box[0].left = "kept", CNode()
        ref, weak = weakref.ref(box[0]), po.WeakRef(box[0])
        die(box)
        gc.collect()
        (revived,) = refuge
        assert (revived.note, type(revived.left)) == ("kept", CNode)
        # From 3.15, the collector spares the weakrefs of garbage that a finalizer revives.
        expected = None if die is collector and sys.version_info < (3, 15) else revived
        assert on_thread(ref) is on_thread(weak.lock) is expected
        del revived, expected
        refuge.clear()
        on_thread(gc.collect)
        assert (len(refuge), po.live_count()) == (0, 1)  # the RefList


@isolated(*DEATHS)
def test_a_finalizer_may_use_the_whole_runtime(die):
    done = []

    def busy(self):
        self.left = ring()
        items = po.RefList([self, Node()])
        foreign.release(unwrap(Node()))
        gc.collect()
        done.append((items[0] is self, po.counts(self.left).strong, po.drain(60)))
        po.WeakRef(self).lock()

    die([Mortal(busy)])
    gc.collect()
    assert done == [(True, 3, True)]


@isolated("keyed", "declared", "item", "clear", "ref")
def test_g4_no_finalizer_runs_under_the_lock_of_its_owner(where):
    seen = []
    box = [Mortal(lambda _: seen.append(on_thread(read)))]
    if where == "ref":
        owner = po.Ref(box.pop())
        read, replace = owner.get, owner.reset
    elif where in ("item", "clear"):
        owner = po.RefList([box.pop()])
        read = lambda: owner.clear()  # noqa: E731
        replace = owner.clear if where == "clear" else lambda: owner.__setitem__(0, Node())
    else:
        owner, field = (Node(), Node.child) if where == "keyed" else (CNode(), CNode.left)
        field.__set__(owner, box.pop())
        read, replace = lambda: field.__get__(owner), lambda: field.__set__(owner, None)
    replace()
    assert seen == [None]


@isolated()
def test_a_finalizer_that_blocks_the_drain_thread_holds_up_only_deferred_releases():
    entered, leave = threading.Event(), threading.Event()
    foreign.release(owned_mortal(lambda _: (entered.set(), leave.wait())))
    entered.wait()
    foreign.release(unwrap(Node()))
    ring()
    assert po.drain(0.01) is False  # but it has done the other release
    assert po.live_count() == 3
    gc.collect()
    assert po.live_count() == 1
    leave.set()
    assert po.drain(60) is True
    assert po.live_count() == 0


@isolated()
def test_a_finalizer_that_blocks_a_collection_delays_frees_but_not_work():
    entered, leave = threading.Event(), threading.Event()
    mirrored, kept = Node(), ring()
    mirrored.child = Node()
    weak = weakref.ref(mirrored.child)
    ring().right = Mortal(lambda _: (entered.set(), leave.wait()))
    collecting = threading.Thread(target=gc.collect)
    collecting.start()
    entered.wait()
    del mirrored
    assert weak() is not None
    assert weakref.ref(Node())() is None
    assert is_whole(po.WeakRef(kept).lock()) and po.counts(kept) == (2, 0, True)
    leave.set()
    collecting.join()
    eventually(lambda: weak() is None)


@isolated("list", "fields", env={"MALLOC_PERTURB_": "165"})
def test_a_finalizer_may_grow_garbage_whose_edges_are_being_cleared(kind):
    names = [f"field{i}" for i in range(400)]
    filler, found = Node(), []

    def fill(owner, values):
        for name, value in zip(names, values, strict=False):
            owner.append(value) if kind == "list" else setattr(owner, name, value)

    def grow(_):
        found.extend(each for each in gc.get_objects() if isinstance(each, Garbage))
        for each in found:
            fill(each, [filler] * len(names))

    class Garbage(type("Wide", (po.RefList,), {name: po.Field() for name in names})):
        def __del__(self):
            fill(self, [self.field99, Mortal(grow), *[Node() for _ in range(80)]])

    garbage = Garbage([Node()])
    garbage.field99, garbage.field399 = Node(), garbage
    del garbage
    gc.collect()
    assert po.counts(filler).strong == 1 + len(found) * len(names)
