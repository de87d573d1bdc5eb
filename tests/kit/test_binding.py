"""What the author of a C++ or cffi module relies on."""

import gc
import sys
import weakref

import pytest

import pyobjpreserve as po
from pyobjpreserve import debug
from pyobjpreserve.testing import assert_no_leaks, race

needs_cffi = pytest.mark.skipif(sys.version_info < (3, 14), reason="cffi needs 3.14")
once = pytest.mark.iterations(1)


def test_cpp_pointers_count_correctly(cpp):
    assert cpp.check_pointers() is True


def test_a_cpp_pointer_preserves_a_subclass(cpp):
    class Special(cpp.Cell):
        pass

    cell = Special()
    cell.note, cell.next = "kept", cpp.Cell()
    held, ref = cpp.hold(cell), weakref.ref(cell)
    del cell
    assert cpp.get(held) is ref()
    assert (type(ref()), ref().note, type(ref().next)) == (Special, "kept", cpp.Cell)


def test_an_object_born_in_c_gets_one_wrapper_of_its_class(cpp):
    held = cpp.hold_new_cell()
    first, second = race(*[lambda: cpp.get(held)] * 2)
    assert first is second
    assert type(first) is cpp.Cell


@pytest.mark.thread_unsafe(reason="drives the collector")
def test_a_cycle_through_a_declared_field_is_collected(cpp):
    cell = cpp.get(cpp.hold_new_cell())
    cell.next = cell
    ref = weakref.ref(cell)
    del cell
    gc.collect()
    assert ref() is None


def test_misuse_of_the_capsule_is_an_exception(cpp):
    with pytest.raises(TypeError, match="Object, not int"):
        cpp.hold(3)
    with pytest.raises(ValueError, match="NULL"):
        cpp.wrap_null()
    with pytest.raises(TypeError, match="Object or None, not str"):
        cpp.Cell().next = "text"
    with pytest.raises(LookupError, match="pobj_type_declare"):
        type("Typo", (po.Object,), {}, native="cpp_module.Cel")
    with pytest.raises(TypeError, match="already tied"):
        type("Rival", (po.Object,), {}, native="cpp_module.Cell")


@once
@pytest.mark.thread_unsafe(reason="walks the whole process")
def test_why_alive_counts_references_from_c(cpp):
    cell = cpp.Cell()
    cell.next = po.Object()
    held, outer, inner = [cpp.hold(cell), cpp.hold(cell)], weakref.ref(cell), weakref.ref(cell.next)
    del cell
    assert debug.why_alive(outer()).splitlines()[1:] == ["- 2 references from C code"]
    held.pop()
    first, step = debug.why_alive(inner()).splitlines()[1:]
    assert first.startswith("- 1 reference from C code -> ") and first.endswith(".Cell")
    assert step == "    .next (native) -> pyobjpreserve.Object"


@once
@pytest.mark.thread_unsafe(reason="counts the whole process")
def test_a_leak_that_python_never_saw_is_found(cpp):
    expected = r"Cell\n    1 made in C code\n\n.* is held by:\n- 1 reference from C code$"
    with pytest.raises(AssertionError, match=expected), assert_no_leaks():
        held = cpp.hold_new_cell()
    assert type(cpp.get(held)) is cpp.Cell


@pytest.mark.thread_unsafe(reason="counts the whole process")
def test_an_object_born_in_c_has_the_line_that_first_received_it(cpp):
    with debug.tracking():
        older = cpp.hold_new_cell()
        with assert_no_leaks():
            cpp.get(older)  # which does not make it new
        cell, line = cpp.get(cpp.hold_new_cell()), sys._getframe().f_lineno
    name = f"{type(cell).__module__}.{type(cell).__qualname__}"
    assert debug.live_objects().sites[name][f"{__file__}:{line}"] >= 1


@needs_cffi
def test_misuse_of_cffi_is_an_exception():
    from pyobjpreserve.ffi import ffi, from_cdata, lib, to_cdata

    assert from_cdata(ffi.NULL) is None
    for wrong in (ffi.new("int *"), 4096, None, po.Object()):
        with pytest.raises(TypeError, match=r"pobj_object \*"):
            from_cdata(wrong)
    with pytest.raises(TypeError, match="Object, not int"):
        to_cdata(3)
    with pytest.raises(TypeError, match=r"pobj_object \*"):
        lib.pobj_retain(po.Object())


@needs_cffi
@once
@pytest.mark.thread_unsafe(reason="cffi's parser is not for threads")
def test_another_builder_can_include_ours(tmp_path):
    import cffi

    builder = cffi.FFI()
    builder.include(po.get_ffi_builder())
    builder.cdef("typedef struct { pobj_object head; pobj_field next; } cell;")
    builder.set_source("other", "")
    builder.emit_c_code(str(tmp_path / "other.c"))
    assert '"pyobjpreserve._ffi"' in (tmp_path / "other.c").read_text()
    assert builder.offsetof("cell", "next") == 80


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="only 3.13 lacks cffi")
def test_the_builder_says_what_to_use_on_3_13():
    with pytest.raises(ImportError, match="3.14.*pobj_import"):
        po.get_ffi_builder()
