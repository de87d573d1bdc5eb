"""The checks of ``./dev lint`` that hold the floors reject an upward call that is planted."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from verify import floors

pytestmark = [pytest.mark.thread_unsafe(reason="starts subprocesses"), pytest.mark.iterations(1)]


def plant(path, text):
    path.write_text(path.read_text() + text)


@pytest.fixture
def package(tmp_path):
    ignore = shutil.ignore_patterns("*.so", "__pycache__", "c", "include", "docs")
    shutil.copytree(floors.ROOT / "pyobjpreserve", tmp_path / "pyobjpreserve", ignore=ignore)
    shutil.copy(floors.ROOT / "pyproject.toml", tmp_path)
    return tmp_path / "pyobjpreserve"


def test_upward_calls_in_c_are_rejected(tmp_path):
    folder = shutil.copytree(floors.ROOT / "c/autograd", tmp_path / "autograd")
    plant(folder / "mode.c", "int node_setup(void);\nint planted(void) { return node_setup(); }\n")
    plant(folder / "policy.c", "moment planted(void) { return moment_now(); }\n")
    plant(folder / "arrays.c", '#include "passes.h"\n')
    (folder / "new.c").touch()
    assert list(floors.c_faults(tmp_path, **floors.extensions()["tensor"])) == [
        "autograd/new.c is on no floor: add it to floors.toml",
        "autograd/arrays.c includes autograd/passes.h, of a higher floor",
        "autograd/mode.c uses node_setup, but autograd/node.c is above it",
        "autograd/policy.c uses moment_now, but autograd/moments.c is above it",
    ]


def test_only_a_declared_hook_may_be_called_from_below(tmp_path):
    sources = {
        "hooks.h": "/* Not other(). */ void hook(void);",
        "low.c": "/**/ void hook(void), other(void); void low(void) { hook(), other(); }",
        "high.c": "void hook(void) {} void other(void) {}",
    }
    (tmp_path / "a").mkdir()
    for name, text in sources.items():
        (tmp_path / "a" / name).write_text(text)
    assert list(floors.c_faults(tmp_path, ["a: hooks.h low.c", "a: high.c"], "a/hooks.h")) == [
        "a/high.c does not open with a comment that says what it is for",
        "a/low.c uses other, but a/high.c is above it",
    ]


def test_an_upward_import_is_rejected(package):
    pytest.importorskip("importlinter")
    plant(package / "tensor/_graph/_node.py", "def planted():\n    from .._engine import grad\n")
    done = subprocess.run(
        [Path(sys.executable).with_name("lint-imports"), "--no-cache"],
        cwd=package.parent,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 1
    assert "tensor._graph._node -> pyobjpreserve.tensor._engine" in done.stdout


@pytest.mark.parametrize(
    "line",
    ["from .. import grad", "import pyobjpreserve.tensor", "from pyobjpreserve import tensor"],
)
def test_a_name_from_the_top_of_the_package_is_rejected(package, line):
    plant(package / "tensor/_graph/_node.py", f"def planted():\n    {line}\n")
    (fault,) = floors.python_faults(package.parent, "pyobjpreserve.tensor")
    assert fault.startswith("pyobjpreserve/tensor/_graph/_node.py imports pyobjpreserve.tensor")
