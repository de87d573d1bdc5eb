"""Every public name has a docstring, and the examples in them are true."""

import ast
import doctest
import enum
import functools
import importlib
import inspect
import itertools
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import pyobjpreserve as po

NAMES = ["", ".bind", ".userdata", ".testing", ".debug", ".tensor", ".distributed", ".guards"]
NAMES += [".ffi"] if sys.version_info >= (3, 14) else []
MODULES = [importlib.import_module(f"pyobjpreserve{name}") for name in NAMES]
ROOT = Path(__file__).parent.parent


def written_under_assignments():
    """The docstrings that only the source has, by the class or the package of their names."""
    found = {}
    for path in Path(po.__file__).parent.rglob("*.py"):
        tree = ast.parse(path.read_text(encoding="utf-8"))
        for scope in tree, *(node for node in tree.body if isinstance(node, ast.ClassDef)):
            place = getattr(scope, "name", path.parent.name if path.stem[0] == "_" else path.stem)
            for pair in itertools.pairwise(scope.body):
                match pair:
                    case (
                        ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)),
                        ast.Expr(ast.Constant(str(text))),
                    ):
                        found[place, name] = text
    return found


@functools.cache
def docstrings():
    """Of each module, what it exports, and the attributes that our own classes give those."""
    written, found = written_under_assignments(), {}

    def add(owner, path, name):
        value = getattr(owner, name)
        kinds = inspect.ismodule, inspect.isclass, inspect.isroutine, inspect.isdatadescriptor
        own = value.__doc__ if any(is_kind(value) for is_kind in kinds) else None
        if not isinstance(value, np.dtype | enum.Enum):
            found[f"{path}.{name}"] = written.get((path.rpartition(".")[2], name), own)
        return value

    for module in MODULES:
        found[module.__name__] = module.__doc__
        for name in sorted(set(module.__all__) - {"ffi", "lib"}):  # those two are cffi's objects
            if inspect.isclass(value := add(module, module.__name__, name)):
                ours = [c for c in value.__mro__ if c.__module__.startswith("pyobjpreserve")]
                for attribute in {a for c in ours for a in vars(c) if not a.startswith("_")}:
                    add(value, f"{module.__name__}.{name}", attribute)
    return found


def test_every_public_name_has_a_docstring():
    assert {"pyobjpreserve.Handle.close", "pyobjpreserve.tensor.Tensor.sin"} < docstrings().keys()
    assert [name for name, text in docstrings().items() if not text] == []


def test_every_c_function_has_a_comment():
    header = (ROOT / "c/include/pyobjpreserve.h").read_text(encoding="utf-8")
    functions = re.findall(r"^(.*)\nPOBJ_API [^(]*?(\w+)\(", header, re.MULTILINE)
    assert len(functions) > 60
    assert [name for above, name in functions if not above.endswith("*/")] == []


def test_the_main_names_have_examples():
    names = ["Object", "Field", "Handle", "testing.audit", "tensor.PyLayer"]
    names += [f"bind.{name}" for name in po.bind.__all__]
    assert [name for name in names if ">>>" not in docstrings()[f"pyobjpreserve.{name}"]] == []


@pytest.mark.thread_unsafe(reason="doctest replaces sys.stdout")
@pytest.mark.iterations(1)
@pytest.mark.parametrize("name", [n for n, text in docstrings().items() if ">>>" in (text or "")])
def test_the_example_is_true(name):
    if name.endswith(".audit"):
        pytest.importorskip("cloudpickle")
    example = doctest.DocTestParser().get_doctest(docstrings()[name], {}, name, None, 0)
    example.globs["__name__"] = "__main__"
    report = []
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    failed, _ = runner.run(example, out=report.append)
    assert not failed, "".join(report)
