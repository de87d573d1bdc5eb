"""Field, WeakField, RefList, Ref and WeakRef."""

import random
import weakref

import pytest
from specimens import Node

import pyobjpreserve as po
from stress.native import BACK, CNode, attached, borrow

STRONG = [(Node, "child"), (CNode, "left")]
WEAK = [(Node, "parent"), (CNode, "back")]


@pytest.mark.parametrize(("cls", "name"), STRONG)
def test_a_field_is_a_native_edge(cls, name):
    owner, target = cls(), Node()
    assert getattr(owner, name) is None
    setattr(owner, name, target)
    assert getattr(owner, name) is target
    assert (po.counts(target), vars(owner)) == ((2, 0, True), {})
    setattr(owner, name, target)
    assert po.counts(target).strong == 2
    delattr(owner, name)
    assert (getattr(owner, name), po.counts(target).strong) == (None, 1)


@pytest.mark.parametrize(("cls", "name"), WEAK)
def test_a_weak_field_reads_none_once_its_target_is_gone(cls, name):
    owner, target = cls(), Node()
    setattr(owner, name, target)
    assert getattr(owner, name) is target
    assert po.counts(target) == (1, 1, True)
    del target
    assert getattr(owner, name) is None


@pytest.mark.parametrize(("cls", "name"), STRONG + WEAK)
def test_a_field_refuses_other_values_and_keeps_its_own(cls, name):
    owner, target = cls(), Node()
    setattr(owner, name, target)
    for value in (1, Node, po.Ref(target)):
        with pytest.raises(TypeError, match=f"{cls.__name__}.{name} holds a pyobjpreserve.Object"):
            setattr(owner, name, value)
    assert getattr(owner, name) is target


def test_compare_exchange_sees_a_lapsed_weak_field_as_empty():
    owner, first, second = CNode(), Node(), Node()
    owner.back = first
    assert attached.compare_exchange(borrow(owner), BACK, 0, borrow(second)) == 0
    del first
    assert attached.compare_exchange(borrow(owner), BACK, 0, borrow(second)) == 1
    assert owner.back is second


def test_a_field_needs_an_object_as_its_owner():
    class Plain:
        child = po.Field()

    with pytest.raises(TypeError, match="needs a pyobjpreserve.Object, not Plain"):
        Plain().child = None
    with pytest.raises(TypeError, match="needs a native probe.Node"):
        CNode.left.__get__(Node())
    with pytest.raises(TypeError, match="takes no arguments"):
        po.Field(Node)
    assert repr(Node.parent) == "<pyobjpreserve.WeakField parent>"


def test_fields_are_inherited_and_can_be_added_late():
    class Wide(Node):
        pass

    wide = Wide()
    wide.child = child = Node()
    for i in range(100):
        setattr(Wide, f"f{i}", po.Field())
        setattr(wide, f"f{i}", Node())
        getattr(wide, f"f{i}").number = i
    assert [getattr(wide, f"f{i}").number for i in range(100)] == list(range(100))
    last = weakref.ref(wide.f99)
    assert wide.child is child
    del wide
    assert (last(), po.counts(child).strong) == (None, 1)


def test_reflist_agrees_with_list():
    chance = random.Random(1)
    pool = [Node() for _ in range(5)]
    ours, theirs = po.RefList(iter(pool)), list(pool)

    def outcome(sequence, name, *args):
        try:
            return getattr(sequence, name)(*args)
        except IndexError:
            return IndexError

    for step in range(1500):
        index, item = chance.randint(-len(theirs) - 2, len(theirs) + 1), chance.choice(pool)
        calls = [("append", item)] * 4 + [("pop",), ("pop", 0), ("pop", index)]
        calls += [("__getitem__", index), ("__getitem__", slice(index, None, -2))]
        calls += [("__setitem__", index, item), ("__delitem__", index), ("append", item)]
        call = ("clear",) if step % 400 == 399 else chance.choice(calls)
        assert outcome(ours, *call) == outcome(theirs, *call)
        assert (list(ours), len(ours), bool(ours)) == (theirs, len(theirs), bool(theirs))
        assert po.counts(item).strong == 1 + theirs.count(item)
    assert list(reversed(ours)) == theirs[::-1]
    assert (pool[0] in ours) == (pool[0] in theirs)


def test_reflist_refuses_bad_items_and_indexes():
    item = Node()
    items = po.RefList(items=[item])
    for call in (items.append, lambda x: items.__setitem__(0, x), lambda x: po.RefList([item, x])):
        for value in (None, "text"):
            with pytest.raises(TypeError, match="RefList needs a pyobjpreserve.Object"):
                call(value)
    with pytest.raises(TypeError, match="not iterable"):
        po.RefList(3)
    with pytest.raises(TypeError):
        items["0"]
    for index in (2**63 - 1, -(2**63), 10**30):
        with pytest.raises(IndexError):
            items[index]
    assert (list(items), po.counts(item).strong) == ([item], 2)


def test_reflist_iterates_over_one_moment():
    nodes = [Node(), Node()]
    items = po.RefList(nodes)
    iterator = iter(items)
    items.clear()
    assert list(iterator) == nodes


def test_reflist_is_an_object():
    class Named(po.RefList):
        owner = po.Field()

    holder = Node()
    holder.child = Named([Node()])
    holder.child.owner, holder.child.name = Node(), "kept"
    assert (len(holder.child), holder.child.name, type(holder.child.owner)) == (1, "kept", Node)
    assert repr(holder.child).startswith("<Named of 1 at 0x")


def test_ref_holds_until_it_is_reset_or_dropped():
    first, second = po.Ref(Node()), po.Ref(obj=Node())
    weak = [weakref.ref(first.get()), weakref.ref(second.get())]
    first.reset()
    first.reset()
    assert (first.get(), weak[0](), weak[1]()) == (None, None, second.get())
    del second
    assert weak[1]() is None


def test_weakref_locks_while_either_side_holds_the_object():
    node = Node()
    weak = po.WeakRef(node)
    assert weak.lock() is node
    ref = po.Ref(node)
    del node
    assert weak.lock() is ref.get() is not None
    del ref
    assert weak.lock() is None
