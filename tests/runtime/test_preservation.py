"""G1 one wrapper, G2 weakrefs, G3 upgrades, G4 fields. The threads here share their objects."""

import collections
import itertools
import weakref

import pytest
from specimens import Mortal, Node

import pyobjpreserve as po
from pyobjpreserve.testing import race
from stress import native
from stress.native import BACK, CALLERS, LEFT, CNode, attached, borrow, take, unwrap, wrap

each_caller = pytest.mark.parametrize("caller", CALLERS, ids=lambda caller: caller.__name__)


class Slotted(po.Object):
    __slots__ = ("value",)


class Renamed(Slotted):
    __slots__ = ()


def test_g1_state_survives_while_only_native_code_holds_the_object():
    obj = Slotted()
    obj.value, obj.note, obj.__class__ = [1], "kept", Renamed
    identity, pointer = id(obj), unwrap(obj)
    del obj
    decoys = [Slotted() for _ in range(50)]
    obj = take(pointer)
    assert (id(obj), type(obj), obj.value, vars(obj)) == (identity, Renamed, [1], {"note": "kept"})
    assert obj not in decoys


@each_caller
def test_g1_a_retain_borrowed_from_the_wrapper_pins_it(caller):
    node = Node()
    node.note = "kept"
    caller.retain(pointer := borrow(node))
    del node
    assert take(pointer).note == "kept"


def test_g1_an_object_born_in_c_gets_its_wrapper_when_asked():
    pointer = attached.list_new()
    assert not attached.has_wrapper(pointer)
    wrap(pointer).note = "kept"
    assert (attached.has_wrapper(pointer), attached.strong(pointer)) == (1, 2)
    items = take(pointer)
    assert (type(items), items.note, po.counts(items)) == (po.RefList, "kept", (1, 0, True))


def test_g1_two_threads_that_wrap_first_get_one_wrapper():
    pointers = [attached.node_new() for _ in range(3000)]
    first, second = race(*[lambda: list(map(wrap, pointers))] * 2)
    assert first == second == list(map(take, pointers))
    assert {po.counts(wrapper) for wrapper in first} == {(1, 0, True)}


def test_wrap_and_unwrap_report_bad_arguments():
    with pytest.raises(TypeError, match="pobj_unwrap.. needs a pyobjpreserve.Object, not str"):
        unwrap("text")
    with pytest.raises(ValueError, match="not NULL"):
        wrap(0)


@each_caller
def test_g2_weakrefs_live_exactly_as_long_as_the_object(caller):
    node, calls = Node(), []
    ref, table = weakref.ref(node, calls.append), weakref.WeakValueDictionary(key=node)
    pointer = unwrap(node)
    del node
    assert ref() is table["key"] is wrap(pointer)
    assert calls == []
    caller.release(pointer)
    assert po.drain(60)
    assert (ref(), len(table), calls) == (None, 0, [ref])


def test_g2_a_native_weak_reference_keeps_no_weakref_alive():
    node = Node()
    weak, ref = po.WeakRef(node), weakref.ref(node)
    del node
    assert (ref(), weak.lock()) == (None, None)


@each_caller
def test_g3_an_upgrade_works_whoever_owns_the_object(caller):
    pointer = attached.node_new()
    caller.weak_retain(pointer)
    assert caller.upgrade(pointer) == pointer  # no wrapper
    attached.release(pointer)
    node = wrap(pointer)
    assert take(caller.upgrade(pointer)) is node  # both sides
    attached.release(pointer)
    assert take(caller.upgrade(pointer)) is node  # only the wrapper
    del node
    assert caller.upgrade(pointer) == 0
    caller.weak_release(pointer)


@each_caller
def test_g3_the_first_weak_reference_may_be_borrowed_from_the_wrapper(caller):
    node = Node()
    caller.weak_retain(pointer := borrow(node))
    assert po.drain(60)
    assert take(caller.upgrade(pointer)) is node
    caller.weak_release(pointer)
    assert po.counts(node) == (1, 0, True)


def test_g3_an_upgrade_racing_the_last_decref_gives_all_or_nothing():
    holder = CNode()
    owner = unwrap(holder)

    def drop():
        for _ in range(1500):
            node = CNode()
            node.left, node.note = CNode(), "whole"
            holder.back = node

    def upgrade():
        for _ in range(3000):
            node = holder.back
            assert node is None or (node.note == "whole" and node.left is not None)

    with native.looping("load_and_walk", owner, BACK, 1) as tally:
        race(drop, upgrade)
    attached.release(owner)
    assert po.drain(60)
    assert (tally.total, holder.back) == (0, None)


def test_g4_a_field_is_loaded_and_replaced_by_many_threads_at_once():
    shared, keyed = CNode(), Node()
    owner = unwrap(shared)

    def work():
        for _ in range(1500):
            shared.left = keyed.child = CNode()
            assert type(shared.left) is type(keyed.child) is CNode

    with native.looping("shuffle", owner, threads=2) as tally:
        race(work, work, rounds=20)
    attached.release(owner)
    assert po.drain(60)
    shared.left = shared.right = None
    assert (tally.total, po.counts(keyed.child).strong) == (0, 2)


def test_g4_exchange_hands_each_value_to_one_thread():
    shared = CNode()
    owner, nodes = unwrap(shared), [CNode() for _ in range(1000)]

    def work(part):
        return [take(native.detached.exchange(owner, LEFT, borrow(node))) for node in part]

    parts = race(lambda: work(nodes[::2]), lambda: work(nodes[1::2]))
    seen = collections.Counter([*itertools.chain(*parts), take(owner).left])
    assert seen == collections.Counter([None, *nodes])


def test_g4_reflist_loses_and_repeats_nothing():
    items, nodes = po.RefList(), [Node() for _ in range(3000)]

    def work(part, end):
        return [items.append(node) or items.pop(end) for node in part]

    for _ in range(40):
        parts = race(lambda: work(nodes[::2], 0), lambda: work(nodes[1::2], -1))
        assert set(itertools.chain(*parts)) == set(nodes)
    assert (len(items), {po.counts(node).strong for node in nodes}) == (0, {1})


def test_g4_a_finalizer_sees_the_field_already_replaced():
    owner, fresh, seen = Node(), Node(), []
    owner.child = Mortal(lambda _: seen.append(owner.child))
    owner.child = fresh
    assert seen == [fresh]
