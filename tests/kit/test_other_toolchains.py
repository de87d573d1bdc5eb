"""The C++ classes, the casters for nanobind and pybind11, Cython, and programs with no Python."""

import gc
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import weakref
from pathlib import Path

import pytest

import pyobjpreserve as po
from pyobjpreserve import debug

NATIVE = Path(__file__).with_name("native")
pytestmark = [pytest.mark.thread_unsafe(reason="runs a compiler"), pytest.mark.iterations(1)]


def run(*command, cwd=None):
    done = subprocess.run(command, capture_output=True, text=True, cwd=cwd)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def flags(option):
    return shlex.split(run(sys.executable, "-m", "pyobjpreserve", option))


def test_a_c_program_builds_with_no_python(compile_source, tmp_path):
    compile_source(NATIVE / "standalone_program.c", *flags("--standalone"), "-o", tmp_path / "main")
    assert run(tmp_path / "main") == "destroyed 2 of 2\n"


def test_includes_are_enough_for_an_extension():
    run("cc", "-fsyntax-only", *flags("--includes"), NATIVE / "slots_module.c")


@pytest.mark.skipif(not shutil.which("cmake"), reason="cmake is not installed")
def test_a_cpp_program_builds_with_the_cmake_package(tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.18)
        project(shapes CXX)
        set(CMAKE_CXX_STANDARD 17)
        find_package(pyobjpreserve CONFIG REQUIRED)
        add_executable(shapes "{NATIVE.as_posix()}/classes_program.cpp")
        target_link_libraries(shapes pyobjpreserve::standalone)
    """)
    run("cmake", f"-Dpyobjpreserve_DIR={flags('--cmake-dir')[0]}", ".", cwd=tmp_path)
    run("cmake", "--build", ".", cwd=tmp_path)
    assert run(tmp_path / "shapes") == ""


def nanobind_options():
    home = Path(pytest.importorskip("nanobind").__file__).parent
    options = ["-isystem", home / "include", "-isystem", home / "ext/robin_map/include"]
    free = ["-DNB_FREE_THREADED"] * bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
    return [*options, *free, "-Wno-error", home / "src/nb_combined.cpp"]


def pybind11_options():
    return ["-isystem", pytest.importorskip("pybind11").get_include()]


@pytest.mark.parametrize("options", [nanobind_options, pybind11_options])
def test_a_caster_preserves_wrappers_and_the_collector_sees_the_members(build_module, options):
    name = f"with_{options.__name__.removesuffix('_options')}"
    module = build_module(f"{name}.cpp", options=["-fvisibility=hidden", *options()])

    class Shape(po.Object, native=f"{name}.Shape"):
        area = property(module.area)

    whole = module.square(3)
    module.add(whole, module.square(2))
    module.part(whole, 0).note = "kept"
    part = module.part(whole, 0)
    assert (type(part), part.note, part.area, module.next(part)) == (Shape, "kept", 4, None)
    assert "parts[0]" in debug.to_dot(whole)
    for wrong in (po.Object(), 3):
        with pytest.raises(TypeError, match="incompatible function arguments"):
            module.area(wrong)
    with pytest.raises(ValueError, match="negative"):
        module.square(-1)
    with pytest.raises(TypeError, match="only C code makes"):
        Shape()
    module.link(part, whole)
    ref = weakref.ref(whole)
    del whole, part
    gc.collect()
    assert (ref(), module.alive()) == (None, 0)


def test_cython_can_cimport_the_api(build_module, tmp_path):
    pytest.importorskip("Cython")
    source = tmp_path / "with_cython.c"
    run(
        sys.executable,
        "-m",
        "cython",
        "-I",
        po.get_include(),
        NATIVE / "with_cython.pyx",
        "-o",
        source,
    )
    module, item = build_module(source, options=["-Wno-error"]), po.Object()
    assert list(module.listed(item)) == [item]
    assert po.counts(item).strong == 1
    with pytest.raises(TypeError, match="Object, not int"):
        module.listed(1)


def test_the_pxd_declares_every_function_and_constant():
    header, pxd = (Path(po.get_include(), n).read_text() for n in ("pyobjpreserve.h", "pobj.pxd"))
    names = re.findall(r"^POBJ_API .*?(pobj_\w+)\(", header, re.M) + re.findall(
        r"(POBJ_\w+) =", header
    )
    assert len(names) > 90 and set(names) <= set(re.findall(r"\w+", pxd))
