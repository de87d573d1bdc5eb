"""The C API through cffi, on the objects that Python holds."""

import ctypes
import gc
import sys
import uuid
import weakref

import pytest
from specimens import Node, once_mirrored

import pyobjpreserve as po
from pyobjpreserve.testing import race

if sys.version_info < (3, 14):
    pytest.skip("cffi does not support free-threaded 3.13", allow_module_level=True)

from pyobjpreserve.ffi import borrow_cdata, ffi, from_cdata, lib, to_cdata

HEAD = ffi.sizeof("pobj_object")


def new_name():
    return f"tests.{uuid.uuid4().hex}"


def declare(name, fields=(("next", HEAD, 0), ("prev", HEAD + 8, 1)), size=HEAD + 24, **more):
    text = [ffi.new("char[]", each.encode()) for each in (name, *(field[0] for field in fields))]
    rows = [(label, *field[1:]) for label, field in zip(text[1:], fields, strict=True)]
    specs = ffi.new("pobj_field_spec[]", [*rows, (ffi.NULL, 0, 0)])
    spec = {"name": text[0], "size": size, "fields": specs, **more}
    return lib.pobj_type_declare(ffi.new("pobj_type_spec *", spec))


def field_at(pointer, index):
    return ffi.cast("pobj_field *", ffi.cast("char *", pointer) + HEAD) + index


def test_a_cdata_owns_one_reference():
    node = Node()
    node.note, weak = "kept", weakref.ref(node)
    pointer = to_cdata(node)
    assert lib.pobj_word(pointer) == 1 << 63 | 1 << 32 | 2
    del node
    assert from_cdata(pointer) is weak() and weak().note == "kept"
    del pointer
    assert weak() is None


def test_g6_one_collection_frees_a_cycle_that_holds_a_cdata_of_itself():
    first, second = Node(), Node()
    first.child, second.child = second, first
    first.pointer = to_cdata(second)
    outside = first.other = Node()
    del first, second
    gc.collect()
    assert po.counts(outside).strong == 1


def test_counts_are_the_same_through_both_doors():
    node = Node()
    pointer = to_cdata(node)
    lib.pobj_retain(pointer)
    lib.pobj_weak_retain(pointer)
    assert po.counts(node) == (3, 1, True)
    assert from_cdata(pointer, steal=True) is node
    lib.pobj_weak_release(pointer)
    assert po.counts(node) == (2, 0, True)


def test_g3_an_upgrade_gives_the_object_and_then_nothing():
    node = Node()
    weak = ffi.cast("pobj_object *", owner := to_cdata(node))
    lib.pobj_weak_retain(weak)
    del owner
    assert from_cdata(lib.pobj_upgrade(weak), steal=True) is node
    del node
    assert (lib.pobj_upgrade(weak), lib.pobj_word(weak)) == (ffi.NULL, 1 << 32)
    with pytest.raises(ReferenceError, match="destroyed object"):
        from_cdata(weak)
    lib.pobj_weak_release(weak)


def test_g5_a_release_inside_a_call_is_finished_by_drain():
    owner = to_cdata(Node())
    weak, pointer = weakref.ref(from_cdata(owner)), ffi.cast("pobj_object *", owner)
    lib.pobj_retain(pointer)
    del owner
    lib.pobj_release(pointer)
    assert po.drain(60)
    assert weak() is None


def test_null_is_harmless():
    for function in (
        lib.pobj_retain,
        lib.pobj_release,
        lib.pobj_weak_retain,
        lib.pobj_weak_release,
    ):
        function(ffi.NULL)
    for function in (lib.pobj_upgrade, lib.pobj_new, lib.pobj_type_of, lib.pobj_type_declare):
        assert function(ffi.NULL) == ffi.NULL
    assert (lib.pobj_word(ffi.NULL), from_cdata(ffi.NULL)) == (0, None)


def test_conversions_refuse_other_things():
    for value in (None, 4096, ffi.new("int *"), ffi.cast("void *", 8), ffi.cast("int", 0)):
        with pytest.raises(TypeError, match="needs a cdata 'pobj_object .', not"):
            from_cdata(value)
    with pytest.raises(TypeError, match="needs a pyobjpreserve.Object, not int"):
        to_cdata(1)


def test_lists():
    nodes = [Node() for _ in range(3)]
    a, b, c = map(to_cdata, nodes)
    raw = lib.pobj_list_new()
    assert [lib.pobj_list_append(raw, item) for item in (a, b, a)] == [lib.POBJ_OK] * 3
    assert lib.pobj_word(raw) >> 63 == 0
    items = from_cdata(raw)
    assert type(items) is po.RefList
    assert lib.pobj_list_set(raw, -1, c) == lib.POBJ_OK
    assert (list(items), lib.pobj_list_size(raw)) == (nodes, 3)
    assert from_cdata(lib.pobj_list_get(raw, 1), steal=True) is nodes[1]
    assert from_cdata(lib.pobj_list_pop(raw, 0), steal=True) is nodes[0]
    assert lib.pobj_list_get(raw, 2) == lib.pobj_list_pop(raw, -3) == ffi.NULL
    assert lib.pobj_list_set(raw, 2, a) == lib.POBJ_ERR_INDEX
    wrong = [lib.pobj_list_append(a, b), lib.pobj_list_append(raw, ffi.NULL), lib.pobj_list_size(a)]
    assert {*wrong, lib.pobj_list_set(a, 0, b), lib.pobj_list_clear(a)} == {lib.POBJ_ERR_TYPE}
    assert (lib.pobj_list_clear(raw), len(items)) == (lib.POBJ_OK, 0)
    assert [po.counts(node).strong for node in nodes] == [2, 2, 2]
    assert from_cdata(raw, steal=True) is items


def test_a_declared_type_shares_its_fields_with_its_class():
    kind = declare(name := new_name())
    assert kind == declare(name) == lib.pobj_type_find(name.encode()) != ffi.NULL
    cls = type("Job", (po.Object,), {}, native=name)
    job = from_cdata(lib.pobj_new(kind), steal=True)
    first, second = Node(), Node()
    owner, a, b = map(to_cdata, (job, first, second))
    assert (type(job), lib.pobj_type_of(to_cdata(cls()))) == (cls, kind)
    strong, weak = field_at(owner, 0), field_at(owner, 1)
    lib.pobj_field_store(owner, strong, a)
    job.prev = second
    assert (job.next, po.counts(second)) == (first, (2, 1, True))
    assert from_cdata(lib.pobj_field_load(owner, weak), steal=True) is second
    assert from_cdata(lib.pobj_field_exchange(owner, strong, b), steal=True) is first
    assert lib.pobj_field_compare_exchange(owner, strong, a, ffi.NULL) == 0
    assert lib.pobj_field_compare_exchange(owner, strong, b, a) == 1
    assert (job.next, po.counts(first).strong, po.counts(second).strong) == (first, 3, 2)


def test_only_c_stores_to_a_read_only_field():
    declare(name := new_name(), [("next", HEAD, 0, 1)])
    job, value = type("Job", (po.Object,), {}, native=name)(), Node()
    owner = to_cdata(job)
    lib.pobj_field_store(owner, field_at(owner, 0), to_cdata(value))
    for change in (lambda: setattr(job, "next", Node()), lambda: delattr(job, "next")):
        with pytest.raises(AttributeError, match="Job.next is read-only"):
            change()
    assert job.next is value


def test_invalid_types_are_refused():
    for fields in (
        [("in_the_header", 8, 0)],
        [("misaligned", HEAD + 1, 0)],
        [("outside", HEAD + 24, 0)],
        [("a", HEAD, 0), ("b", HEAD, 0)],
        [("a", HEAD, 0), ("a", HEAD + 8, 0)],
    ):
        name = new_name()
        assert declare(name, fields) == ffi.NULL
        assert lib.pobj_type_find(name.encode()) == ffi.NULL
    assert declare(name, (), size=HEAD - 1) == ffi.NULL
    assert declare(name) != ffi.NULL == declare(name, size=HEAD + 32)
    with pytest.raises(TypeError, match="Job.next hides a Field"):
        type("Job", (po.Object,), {"next": 1}, native=name)


def test_init_and_destroy_run_once_and_init_can_fail():
    events, answers = [], [0, 1, 1]
    init = ffi.callback("int(pobj_object *)", lambda _: events.append("init") or answers.pop(0))
    destroy = ffi.callback("void(pobj_object *)", lambda _: events.append("destroy"))
    kind = declare(name := new_name(), init=init, destroy=destroy)
    assert type(from_cdata(lib.pobj_new(kind), steal=True)) is po.Object  # it has no class yet
    assert lib.pobj_new(kind) == ffi.NULL
    with pytest.raises(MemoryError, match="could not allocate or initialise"):
        type("Job", (po.Object,), {}, native=name)()
    assert events == ["init", "destroy", "init", "init"]


@pytest.mark.parametrize(
    ("module", "error"), [(b"no_such_module", ImportError), (b"sys", TypeError)]
)
def test_wrapping_fails_if_the_module_gives_no_class(module, error):
    pointer = lib.pobj_new(declare(new_name(), module=ffi.new("char[]", module)))
    with pytest.raises(error, match=module.decode()):
        from_cdata(pointer)
    assert lib.pobj_word(pointer) == 1 << 32 | 1
    lib.pobj_release(pointer)


def test_racing_declarations_agree():
    name = new_name()
    first, second = race(lambda: declare(name), lambda: declare(name))
    assert first == second != ffi.NULL


def test_a_tensor_keeps_its_storage_until_the_last_reader_is_done():
    freed, data = [], ffi.new("float[]", list(range(8)))
    deleter = ffi.callback("void(void *, void *)", lambda *args: freed.append(args))
    storage = lib.pobj_storage_new(data, 32, deleter, data + 1)
    assert (lib.pobj_storage_data(storage), lib.pobj_storage_size(storage)) == (data, 32)
    tensor = lib.pobj_tensor_new(storage, lib.POBJ_FLOAT32, 2, [2, 3], ffi.NULL, 8)
    view = ffi.new("pobj_tensor_view *")
    assert lib.pobj_tensor_read(storage, view) == lib.POBJ_ERR_TYPE
    assert (lib.pobj_storage_data(tensor), lib.pobj_storage_size(tensor)) == (ffi.NULL, 0)
    lib.pobj_release(storage)
    assert lib.pobj_tensor_read(tensor, view) == lib.POBJ_OK
    lib.pobj_release(tensor)
    assert (view.dtype, view.ndim, view.readonly, view.data) == (lib.POBJ_FLOAT32, 2, 0, data + 2)
    assert view.itemsize == 4
    assert (list(view.shape[0:2]), list(view.strides[0:2]), freed) == ([2, 3], [12, 4], [])
    lib.pobj_release(view.storage)
    assert freed == [(data, data + 1)]


@pytest.mark.parametrize(
    ("dtype", "shape", "strides", "offset", "fits"),
    [
        (10, [8], None, 0, True),
        (10, [], None, 28, True),
        (10, [0, 99], None, 32, True),
        (10, [8], [-4], 28, True),
        (10, [99], [0], 0, True),
        (10, [1] * 64, None, 0, True),
        (10, [9], None, 0, False),
        (10, [8], None, 1, False),
        (10, [8], [-4], 24, False),
        (10, [0], None, 33, False),
        (10, [-1], None, 0, False),
        (10, [2**62, 4], None, 0, False),
        (10, [3], [2**62], 0, False),
        (10, [1] * 65, None, 0, False),
        (15, [1], None, 0, False),
        (-1, [1], None, 0, False),
    ],
)
def test_a_tensor_must_lie_inside_its_storage(dtype, shape, strides, offset, fits):
    data = ffi.new("float[8]")
    storage = lib.pobj_storage_new(data, 32, ffi.NULL, ffi.NULL)
    tensor = lib.pobj_tensor_new(storage, dtype, len(shape), shape, strides or ffi.NULL, offset)
    assert (tensor != ffi.NULL, lib.pobj_word(storage) & 0xFFFFFFFF) == (fits, 1 + fits)
    lib.pobj_release(tensor)
    lib.pobj_release(storage)


@pytest.mark.thread_unsafe
def test_live_count_is_the_same_through_both_doors():
    assert po.drain()
    before = po.live_count()
    pointer = lib.pobj_list_new()
    assert lib.pobj_live_count() == po.live_count() == before + 1
    lib.pobj_release(pointer)
    assert po.live_count() == before


def test_none_is_null_and_a_borrowed_pointer_owns_nothing():
    node = Node()
    assert to_cdata(None) == borrow_cdata(None) == ffi.NULL
    assert ffi.typeof(to_cdata(None)) is ffi.typeof("pobj_object *")
    pointer = borrow_cdata(node)
    assert from_cdata(ptr=pointer) is node and po.counts(node).strong == 1


def test_removing_a_cdatas_destructor_hands_its_reference_to_c():
    node = Node()
    pointer = to_cdata(obj=node)
    ffi.gc(pointer, None)
    del pointer
    assert po.counts(node).strong == 2
    from_cdata(borrow_cdata(node), True)
    ffi.release(kept := to_cdata(node))
    assert po.counts(node).strong == 1 and kept


def cdata_of_a_node():
    node = Node()
    node.note = "whole"
    return to_cdata(node)


@pytest.mark.thread_unsafe(reason="drives the collector")
def test_g6_a_reference_that_is_handed_to_c_after_the_walk_keeps_its_object_whole():
    pointer = cdata_of_a_node()
    with once_mirrored(lambda: ffi.gc(pointer, None)):
        gc.collect()
    assert vars(from_cdata(pointer, steal=True)) == {"note": "whole"}


@pytest.mark.thread_unsafe(reason="drives the collector")
def test_g6_so_does_one_that_garbage_hands_over():
    def hand_over(_):
        """As a __del__ would, but sure to come before the cdata's own finalizer."""
        ffi.gc(ctypes.cast(address, ctypes.py_object).value, None)

    owner = Node()
    owner.me, owner.pointer = owner, cdata_of_a_node()
    address, raw = id(owner.pointer), ffi.cast("pobj_object *", owner.pointer)
    reference = weakref.ref(owner, hand_over)
    del owner
    gc.collect()
    assert reference() is None and vars(from_cdata(raw, steal=True)) == {"note": "whole"}


def test_dropping_a_cdata_runs_no_python_code_that_could_swallow_a_ctrl_c():
    pointer, calls = to_cdata(Node()), []
    sys.setprofile(lambda frame, event, arg: event == "call" and calls.append(frame))
    del pointer
    sys.setprofile(None)
    assert calls == []


def test_g12_a_destructor_can_call_python_while_an_exception_unwinds():
    ran = []
    destroy = ffi.callback("void(pobj_object *)", lambda pointer: ran.append(str(pointer)))
    declare(name := new_name(), destroy=destroy)
    Resource = type("Resource", (po.Object,), {}, native=name)
    with pytest.raises(KeyError, match="mine"):
        [Resource(), {}["mine"]]
    assert len(ran) == 1
