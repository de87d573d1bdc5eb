"""G10: each allocation of each operation fails in turn, in the core and in the interpreter."""

import gc
import itertools
import weakref

from isolation import isolated
from pauses import hooks
from specimens import Node, is_whole, ring

import pyobjpreserve as po
from pyobjpreserve import _runtime
from stress.native import LEFT, CNode, attached, borrow, probe, unwrap, wrap


class Pointer(po.Handle):
    pass


def attempts(prepare):
    """Yield (what prepare returned, the call's outcome), failing one allocation after another."""
    for nth in itertools.count(1):
        function, *args = call = prepare()
        fired, outcome = hooks().failing(nth, function, tuple(args))
        if not fired:
            assert nth > 1, f"{function} allocates nothing"
            assert not isinstance(outcome, BaseException), outcome
            return
        assert isinstance(outcome, MemoryError) or not isinstance(outcome, BaseException), outcome
        yield call, outcome


def count_errors(prepare):
    return sum(isinstance(outcome, MemoryError) for _, outcome in attempts(prepare))


def wrapperless_list():
    items = po.RefList()
    for _ in range(3):
        attached.list_append(borrow(items), item := attached.node_new())
        attached.release(item)
    return items


def wrapperless_child():
    node = CNode()
    attached.store(borrow(node), LEFT, child := attached.node_new())
    attached.release(child)
    return node


@isolated(hooks=True)
def test_g10_python_calls_raise_memory_error_and_leak_nothing():
    node, addresses = Node(), itertools.count(1)
    for prepare in (
        lambda: (po.Object,),
        lambda: (CNode,),
        lambda: (po.Field,),
        lambda: (po.Ref, node),
        lambda: (po.WeakRef, Node()),
        lambda: (po.RefList, [node] * 3),
        lambda: (po.RefSet, [node]),
        lambda: (po.RefSet().add, node),
        lambda: (Pointer, next(addresses)),
        lambda: (Pointer.of, next(addresses), Pointer(next(addresses))),
        lambda: (getattr, wrapperless_child(), "left"),
        lambda: (wrapperless_list().pop,),
        lambda: (wrapperless_list().__getitem__, 0),
        lambda: (wrapperless_list().__getitem__, slice(2)),
        lambda: (_runtime.edges, wrapperless_list()),
        lambda: (_runtime.census, True),
        lambda: (_runtime.make_attributes, po.Object, "probe.Node"),
    ):
        assert count_errors(prepare) > 0
        assert (po.live_count(), po.counts(node)) == (1, (1, 0, True))


@isolated(hooks=True)
def test_g10_a_failed_store_changes_nothing():
    value, fields = Node(), [po.Field() for _ in range(4)]
    wide = type("Wide", (po.Object,), {f"f{i}": field for i, field in enumerate(fields)})

    def filled(count):
        owner = wide()
        for field in fields[:count]:
            field.__set__(owner, value)
        return setattr, owner, f"f{count}", value

    for count in (1, 3):  # the first table, and a larger one
        for (_, owner, _, _), outcome in attempts(lambda count=count: filled(count)):
            assert isinstance(outcome, MemoryError)
            assert [field.__get__(owner) for field in fields] == ([value] * count + [None] * 4)[:4]
    del owner
    for (append, _), outcome in attempts(lambda: (po.RefList([value]).append, value)):
        assert isinstance(outcome, MemoryError)
        assert (list(append.__self__), po.counts(value).strong) == ([value], 2)


@isolated(hooks=True)
def test_g10_c_calls_return_null_or_a_status():
    def fails(operation, *arguments):
        call = (probe.operations[operation], *arguments)
        fired, outcome = hooks().failing(1, probe.attached, call)
        assert fired
        return outcome

    storage, items = attached.storage_new(8), attached.list_new()
    assert fails("node_new") == fails("list_new") == fails("declare_node") == 0
    assert fails("storage_new", 8) == fails("tensor_new", storage, 8) == 0
    assert fails("list_append", items, storage) == -1
    assert (attached.strong(storage), attached.buffers_freed(), po.live_count()) == (1, 0, 2)
    assert count_errors(lambda: (wrap, items)) == 1
    attached.release(storage)
    attached.release(items)


@isolated(hooks=True)
def test_g10_a_release_that_cannot_make_its_weakref_still_releases():
    node = Node()
    pointer = unwrap(node)
    weak = po.WeakRef(node)
    assert hooks().failing(1, probe.attached, (probe.operations["release"], pointer)) == (True, 0)
    assert (po.counts(node), weak.lock()) == ((1, 1, True), None)
    po.Ref(node)  # the next 2->1 tries again
    assert weak.lock() is node


@isolated(hooks=True)
def test_g10_a_collection_without_memory_clears_nothing_live_and_the_next_one_works():
    (callback,) = gc.callbacks
    kept = po.RefList([ring(), wrapperless_list(), *(wrapperless_child() for _ in range(30))])
    weak, size, garbage = po.WeakRef(kept[0]), po.live_count(), []

    def prepare():
        garbage.append(weakref.ref(ring()))
        return callback, "start", {"generation": 2}

    for _, outcome in attempts(prepare):
        assert outcome is None
        gc.callbacks.clear()
        gc.collect()  # with whatever the failed start has left
        gc.callbacks.append(callback)
        gc.collect()
        assert is_whole(weak.lock())
        assert (po.live_count(), garbage[-1]()) == (size, None)
    assert len(garbage) > 36  # each wrapperless child has a proxy
    callback("stop", {})


@isolated(hooks=True)
def test_g10_garbage_that_cannot_be_put_in_order_waits_for_the_next_collection():
    (callback,) = gc.callbacks

    def prepare():
        ring()
        callback("start", {"generation": 2})
        gc.callbacks.clear()
        gc.collect()
        gc.callbacks.append(callback)
        return callback, "stop", {}

    left = []
    for _ in attempts(prepare):
        left.append(po.live_count())
        gc.collect()
        assert po.live_count() == 0
    assert left[:2] == [2, 2]
