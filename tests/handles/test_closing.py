"""What close() does, what holds off a free, and which pointer is freed. Addresses are made up."""

import copy
import ctypes
import gc
import itertools
import pickle
import random
import sys
import threading
import time
import weakref

import pytest

import pyobjpreserve as po
from pyobjpreserve.testing import race

collects = pytest.mark.thread_unsafe(reason="drives the collector")


def family(**options):
    freed = []
    fields = {"item": po.Field(), "items": po.Field()}
    return type("Thing", (po.Handle,), fields, **{"free": freed.append} | options), freed


def test_a_cell_that_is_used_again_does_not_change_the_handle():
    Thing, freed = family()
    cell, things = ctypes.c_void_p(), []
    for cell.value in 1, 2:
        things.append(Thing(cell))
    things[0].pointer.value = 5
    with things[0].borrow() as pointer:
        pointer.value = 6
    things.clear()
    assert sorted(each.value for each in freed) == [1, 2]


def test_the_copy_keeps_the_memory_that_ctypes_kept_for_the_pointer():
    Thing, _ = family()
    ref = weakref.ref(number := ctypes.c_int(5))
    thing = Thing(pointer := ctypes.pointer(number))
    pointer.contents = ctypes.c_int(6)
    del number, pointer
    assert ref() is not None and thing.pointer[0] == 5


@pytest.mark.parametrize("form", ["int", "ctypes", "cffi", "cffi array"])
def test_what_pointer_gives_keeps_the_handle_alive(form):
    Thing, freed = family()
    if form.startswith("cffi"):
        ffi = pytest.importorskip("cffi").FFI()
        pointer = Thing(
            ffi.new("int[]", [4, 5]) if "array" in form else ffi.new("int *", 4)
        ).pointer
        assert pointer[0] == 4 and ("array" not in form or list(pointer) == [4, 5])
    else:
        pointer = Thing(4 if form == "int" else ctypes.c_void_p(4)).pointer
    assert not freed and Thing.find(pointer) is not None
    del pointer
    assert len(freed) == 1


def test_an_int_reaches_a_ctypes_free_whole_with_no_argtypes():
    seen = []
    callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(seen.append)
    bare = ctypes.CDLL(None if sys.platform != "win32" else "msvcrt")._FuncPtr(
        ctypes.cast(callback, ctypes.c_void_p).value
    )
    family(free=bare)[0](1 << 40).close()
    assert seen == [1 << 40]


def test_of_never_gives_the_handle_of_an_unrelated_owner():
    Thing, _ = family()
    Texture, _ = family(free=None)
    first, second = Thing(1), Thing(2)
    texture = Texture.of(9, owner=first)
    assert Texture.of(9) is Texture.of(9, owner=Thing(3, first)) is texture
    with pytest.raises(ValueError, match="whose owner is unrelated"):
        Texture.of(9, owner=second)


@collects
def test_a_handle_that_a_finalizer_revives_stays_open_and_can_be_found():
    Thing, freed = family()
    pool = []

    class Lease:
        def __del__(self):
            assert Thing.find(1) is Thing.of(1) is self.thing
            pool.append(self.thing)

    pool.append(Thing(1))
    for _ in range(3):
        lease = Lease()
        lease.me, lease.thing = lease, pool.pop()
        lease.thing.notes = ["whole"]
        del lease
        gc.collect()
        assert Thing.of(1) is pool[0] and pool[0].notes == ["whole"] and not freed
    pool[0].me = pool[0]
    pool.clear()
    gc.collect()
    assert freed == [1] and gc.get_debug() == 0 and not gc.garbage


def test_a_handle_that_its_own_finalizer_revives_is_freed_whole_the_next_time():
    pool, seen = [], []

    class Pooled(po.Handle, free=lambda pointer: seen.append(Pooled.find(pointer).note)):
        def __del__(self):
            pool.append(self)

    Pooled(1).note = "whole"
    assert not pool[0].closed
    pool.clear()
    assert (seen, pool) == (["whole"], [])


@collects
def test_what_a_free_revives_is_not_cleared_and_the_other_garbage_is():
    gc.collect()
    kept = []
    Thing, _ = family(free=lambda pointer: pointer == 1 and kept.append(Thing.find(1).notes))
    for address in 1, 2:
        thing = Thing(address)
        thing.notes, thing.item = [{"thing": thing}], po.RefList([thing])
    before = po.live_count()
    del thing
    gc.collect()
    thing = kept[0][0]["thing"]
    assert (thing.closed, thing.item[0], before - po.live_count()) == (True, thing, 2)
    kept.clear()  # 3.13t never frees the class, whose free refers to this


@collects
def test_of_on_another_thread_makes_no_second_owner_for_garbage():
    Thing, freed = family()
    errors = []

    def take():
        try:
            Thing.of(1)
        except ValueError as error:
            errors.append(str(error))

    class Watcher:
        def __del__(self):
            (thread := threading.Thread(target=take)).start()
            thread.join()

    thing = Thing(1)
    thing.me, thing.watcher = thing, Watcher()
    del thing
    gc.collect()
    assert freed == [1] and "free is still to come" in errors[0]


@collects
@pytest.mark.parametrize("ours_is_skipped", [False, True])
def test_garbage_is_not_found_once_it_is_too_late_to_revive_it(ours_is_skipped):
    def earlier(phase, info):
        if phase == "stop":
            found.append(Thing.find(1))
            if ours_is_skipped:
                gc.callbacks.remove(earlier)

    (Thing, freed), found = family(), []
    thing = Thing(1)
    thing.me = thing
    del thing
    gc.callbacks.insert(0, earlier)
    gc.collect()
    if not ours_is_skipped:
        gc.callbacks.remove(earlier)
    found.append(Thing.find(1))
    gc.collect()
    assert found == [None, None] and freed == [1]


@collects
def test_a_live_handle_that_is_put_in_gc_garbage_stays_open():
    Thing, freed = family()
    live, thing = Thing(1), Thing(2)
    thing.me = thing
    thing.other = type("Parker", (list,), {"__del__": lambda me: gc.garbage.extend(me)})([live])
    del thing
    gc.collect()
    assert freed == [2] and not live.closed


@collects
def test_a_program_that_saves_all_garbage_keeps_its_handles_open():
    Thing, freed = family()
    thing = Thing(1)
    thing.me = thing
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    del thing
    gc.collect()
    assert gc.get_debug() == gc.DEBUG_SAVEALL and Thing.find(1) in gc.garbage
    gc.set_debug(0)
    gc.garbage.clear()
    gc.collect()
    assert freed == [1]


@pytest.mark.parametrize("container", [None, po.RefSet, po.RefList])
@pytest.mark.parametrize("end", ["close", "drop", "replace", "remove"])
def test_an_open_holder_holds_off_the_free_of_a_closed_item(container, end):
    Thing, freed = family()
    holder, item = Thing(1), Thing(2)
    holder.item = items = container([item]) if container else item
    item.close()
    assert item.closed and freed == []
    if end == "close":
        holder.close()
    elif end == "drop":
        del holder
    elif end == "remove" and container:
        items.clear()
    else:
        holder.item = None
    assert freed == ([1, 2] if end in ("close", "drop") else [2])


@pytest.mark.parametrize("seed", range(5))
def test_a_list_holds_off_exactly_the_items_that_it_has_however_it_is_edited(seed):
    Thing, freed = family()
    choose, addresses = random.Random(seed), itertools.count(2)
    holder, plain, closed = Thing(1), [], set()
    holder.items = items = po.RefList()
    others = po.RefSet()  # so that an item which has left the list still has an edge
    for _ in range(1500):
        edit = choose.choice(["append", "append", "set", "pop", "close"] if plain else ["append"])
        item = choose.choice(plain) if plain else None
        if edit != "close" and (not plain or choose.random() < 0.7):
            others.add(item := Thing(address := next(addresses)))
            item.address = address
        index = choose.choice([0, -1, choose.randrange(len(plain) or 1)])
        for each in items, plain:
            if edit == "append":
                each.append(item)
            elif edit == "set":
                each[index] = item
            elif edit == "pop":
                each.pop(index)
        if edit == "close":
            item.close()
            closed.add(item.address)
        assert set(freed) == closed - {each.address for each in plain}


def test_only_handles_hold_off_a_free_and_an_owner_never_does():
    class Plain(po.Object):
        item = po.Field()

    Thing, freed = family()
    root, plain = Thing(1), Plain()
    plain.item = item = Thing(3, Thing(2, root))
    others = po.RefSet([item]), po.Ref(item)
    root.items = item.owner.items = others[0]
    item.close()
    assert freed == [3]


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 2, 0)])
def test_a_cycle_of_closed_handles_is_freed_once_nothing_else_holds_it(order):
    Thing, freed = family()
    ring, outside = [Thing(1), Thing(2), Thing(3)], Thing(4)
    ring[0].item, ring[1].item, ring[2].item = ring[1], ring[2], ring[0]
    outside.item = ring[1]
    with ring[0].borrow():
        for index in order:
            ring[index].close()
        outside.close()
        assert freed == [4]
    assert sorted(freed) == [1, 2, 3, 4]


@pytest.mark.thread_unsafe(reason="large")
@pytest.mark.parametrize("shape", ["one set", "one item", "a list both ways"])
def test_closing_a_hundred_thousand_held_handles_ends(shape):
    """A cost that grew with the square would take hours."""
    Thing, _ = family(free=id)
    root = Thing(1)
    things = [Thing(address, root) for address in range(2, 100_002)]
    if shape == "one set":
        things[0].items = po.RefSet(things[1:])
    for before, each in itertools.pairwise(things):
        if shape == "one item":
            each.item = things[0]
        elif shape == "a list both ways":
            before.item, each.items = each, before
    for each in things if shape != "a list both ways" else ():
        each.close()
    root.close()
    assert Thing(1).pointer == 1  # so the root has been freed, after all the others


def test_an_owner_calls_each_close_method_while_it_is_still_open():
    Thing, freed = family()

    class Flushing(Thing):
        def close(self):
            freed.append((self.pointer, self.owner.closed, Thing.find(4) is not None))
            if self.pointer == 5:
                self.owner.close()
            super().close()

    with Thing(1) as root:
        leaf = Thing(4, Flushing(3, Thing(2, root)))
    assert freed == [(3, False, True), 4, 3, 2, 1] and leaf.closed
    child = Flushing(5, Thing(6))
    child.owner.close()
    assert freed[-2:] == [5, 6]
    freed.clear()


def test_close_raises_what_the_frees_raised_after_running_them_all():
    def free(pointer):
        freed.append(pointer)
        if pointer % 2:
            raise OSError(pointer)

    Thing, freed = family(free=free)[0], []
    with pytest.raises(OSError, match="3"), Thing(2) as root:
        child = Thing(3, root)
    with pytest.raises(ExceptionGroup) as group, Thing(5) as root:
        child = Thing(7, root)
    assert [each.args for each in group.value.exceptions] == [(7,), (5,)]
    assert freed == [3, 2, 7, 5] and child.close() is root.close() is None


def test_a_subclass_that_says_how_can_be_copied_and_pickled():
    for copied in copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)):
        for cls in WithState, WithReduce:
            original = cls(2 * threading.get_native_id())
            assert copied(original).pointer == original.pointer + 1


class WithState(po.Handle):
    def __getstate__(self):
        return self.pointer

    def __setstate__(self, address):
        self.__init__(address + 1)


class WithReduce(po.Handle):
    def __reduce__(self):
        return WithReduce, (self.pointer + 1,)


@pytest.mark.thread_unsafe(reason="blocks the drain thread")
def test_no_free_runs_inside_a_release_by_c_or_the_creation_of_an_object():
    lock, release = threading.RLock(), ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(po.userdata.RELEASE)

    def free(pointer):
        with lock:
            freed.append(pointer)

    Job, freed = family(free=free)[0], []
    Event, _ = family(free=None)
    (pointers,) = race(lambda: [po.userdata.new(Job(address)) for address in range(1, 13)])
    with lock:
        for pointer in pointers:
            release(pointer)
            time.sleep(0.003)
            Event.of(1), po.Object(), po.userdata.release(po.userdata.new(5))
        assert freed == []
    deadline = time.monotonic() + 60
    while po.drain(60) and len(freed) < 12 and time.monotonic() < deadline:
        time.sleep(0.001)
    assert len(freed) == 12


def test_a_free_that_closes_its_owner_does_not_wait_for_its_own_thread():
    Thing, freed = (
        family(free=lambda pointer: (root.close(wait=True), freed.append(pointer)))[0],
        [],
    )
    children = Thing(2, root := Thing(1)), Thing(3, root)
    root.close()
    assert sorted(freed) == [1, 2, 3] and children[0].closed
    root = None  # 3.13t never frees the class, whose free refers to it


@collects
def test_garbage_with_a_handle_and_a_coroutine_is_cleared_and_the_collector_is_left_as_it_was():
    gc.collect()

    def fail_to_make_another(pointer):
        with pytest.raises(ValueError):
            Other(1)

    Thing, _ = family(free=fail_to_make_another)
    Other, _ = family()

    async def never_awaited(thing):
        await thing

    taken, thing, before = Other(1), Thing(1), po.live_count()
    thing.task = never_awaited(thing)
    del thing
    with pytest.warns(RuntimeWarning, match="never awaited"):
        gc.collect()
    gc.collect()
    assert (before - po.live_count(), gc.get_debug(), taken.closed) == (1, 0, False)


@collects
def test_a_free_sees_the_changes_to_a_base_of_a_class_that_is_garbage():
    def free(pointer):
        cls = type(Base.find(pointer))
        for Base.note in [1], [2]:
            seen.append(cls.note[0])

    Base, seen = family(free=free)[0], []
    thing = type("Local", (Base,), {})(1)
    thing.me = thing
    del thing
    gc.collect()
    assert seen == [1, 2]
