"""The public headers: how they compile, their versions, and their reference."""

import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

import pyobjpreserve as po

CURRENT = Path(po.get_include())
VERSION_1 = Path(__file__).parent / "native" / "v1"
REFERENCE = Path(__file__).parents[2] / "docs" / "c-api.md"
PYTHON = "#include <Python.h>\n"


def compiles(test):
    alone = pytest.mark.thread_unsafe(reason="starts a subprocess")
    return alone(pytest.mark.iterations(1)(test))


def text_of(folder):
    return "".join(path.read_text() for path in sorted(folder.glob("*.h")))


def table(folder):
    """Each entry's name, and its declaration without the spaces."""
    entries = re.findall(
        r"^ +F\(([^,]+),[ a-z]*, (\w+), (.*?)\)\)[ \\]*$", text_of(folder), re.M | re.S
    )
    return [(name, re.sub(r"[\s\\]", "", result + rest)) for result, name, rest in entries]


@compiles
@pytest.mark.parametrize(
    ("before", "after"), [("", ""), (PYTHON, ""), ("", PYTHON)], ids=["alone", "after", "before"]
)
@pytest.mark.parametrize(("suffix", "header"), [(".c", "h"), (".cpp", "hpp")])
def test_headers_compile(compile_source, tmp_path, suffix, header, before, after):
    source = tmp_path / f"user{suffix}"
    include = f"#include <pyobjpreserve.{header}>\n"
    use = "int use(void) { return pobj_import() < 0 || !pobj_wrap(pobj_list_new()); }\n"
    source.write_text(before + include + include + after + use)
    # Python.h defines this itself, but too late if it does not come first.
    feature = ["-D_GNU_SOURCE"] if after and suffix == ".c" else []
    compile_source(source, "-fsyntax-only", "-pedantic", "-Wshadow", "-Wconversion", *feature)


@compiles
def test_a_call_before_the_import_aborts_with_its_name(compile_source, tmp_path):
    source, program = tmp_path / "early.c", tmp_path / "early"
    source.write_text("#include <pyobjpreserve.h>\nint main(void) { return !pobj_list_new(); }\n")
    compile_source(source, "-o", program)
    done = subprocess.run([program], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == -signal.SIGABRT
    assert "pobj_list_new() was called before this module's pobj_import()" in done.stderr


@pytest.fixture(scope="module")
def old_module(build_module):
    return build_module("old_module.c", VERSION_1)


def test_a_module_built_for_version_1_works(old_module):
    source = (VERSION_1.parent / "old_module.c").read_text()
    assert [name for name, _ in table(VERSION_1) if f"pobj_{name}(" not in source] == []
    obj = po.Object()
    assert old_module.use_everything(obj) is obj
    assert po.counts(obj) == (1, 0, True)


@compiles
def test_a_module_built_for_a_later_version_is_refused(build_module, tmp_path):
    header = shutil.copytree(CURRENT, tmp_path / "later") / "pyobjpreserve.h"
    version = int(re.search(r"POBJ_API_VERSION (\d+)", header.read_text())[1])
    header.write_text(header.read_text().replace(f"VERSION {version}", f"VERSION {version + 1}"))
    message = f"built for version {version + 1} .* has version {version}: upgrade pyobjpreserve"
    with pytest.raises(ImportError, match=message):
        build_module("old_module.c", header.parent)


def test_the_reference_has_the_rules_of_every_function():
    rows = re.findall(r"^\| `[^|`]*\bpobj_(\w+)\(.*?` \|(.*)\|$", REFERENCE.read_text(), re.M)
    assert sorted(name for name, _ in rows) == sorted(
        ["import", "get_table", "use_table", *dict(table(CURRENT))]
    )
    for name, cells in rows:
        meaning, ownership, threads = map(str.strip, cells.split("|"))
        assert meaning and ownership, name
        assert threads.startswith(("Any", "Attached", "May wait", "Under the lock")), name
