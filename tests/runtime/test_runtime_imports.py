"""What importing does, and where it is refused."""

import importlib
import sys
import sysconfig

import pytest
from isolation import run_python

pytestmark = [pytest.mark.thread_unsafe, pytest.mark.iterations(1)]
FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))


def output_of(code):
    done = run_python("-c", code)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip()


def test_the_runtime_imports_neither_numpy_nor_cffi():
    code = """
import sys, pyobjpreserve
print([name for name in sys.modules if "numpy" in name or "ffi" in name])"""
    assert output_of(code) == "[]"


def test_no_module_turns_the_gil_on_or_warns():
    code = """
import importlib, pkgutil, sys, pyobjpreserve
for module in pkgutil.iter_modules(pyobjpreserve.__path__):
    if module.name[0] != "_" and (module.name != "ffi" or sys.version_info >= (3, 14)):
        importlib.import_module("pyobjpreserve." + module.name)
print(sys._is_gil_enabled())"""
    assert output_of(code) == str(not FREE_THREADED)


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="cffi supports this version")
def test_the_binding_says_why_it_is_missing_on_3_13():
    with pytest.raises(ImportError, match="cffi does not support free-threaded 3.13.*C extension"):
        importlib.import_module("pyobjpreserve.ffi")


def test_importing_again_shares_the_one_runtime():
    code = """
import gc, sys, pyobjpreserve as old
kept = old.RefList([old.Object()])
for name in [name for name in sys.modules if name.startswith("pyobjpreserve")]:
    del sys.modules[name]
import pyobjpreserve as new
print(new is old, new.live_count(), len(gc.callbacks), new.counts(kept[0]).strong)"""
    assert output_of(code) == "False 2 1 2"


@pytest.mark.parametrize("config", ["isolated", "legacy"])
@pytest.mark.parametrize("first", ["import pyobjpreserve", ""])
def test_a_subinterpreter_gets_an_import_error(config, first):
    code = f"""
import _interpreters
{first}
other = _interpreters.create({config!r})
failure = _interpreters.exec(other, "import pyobjpreserve")
_interpreters.destroy(other)
import pyobjpreserve as po
print(failure.type.__name__, "subinterpreter" in failure.msg, po.counts(po.Object()).strong)"""
    assert output_of(code) == "ImportError True 1"


def test_a_tied_class_that_a_decorator_makes_again_takes_over_the_tie():
    code = """
import dataclasses, pyobjpreserve as po
from stress.native import attached, take

@dataclasses.dataclass(slots=True)
class CNode(po.Object, native="probe.Node"):
    __module__ = "stress.native"
    left: po.Field

node = CNode(po.Object())
print(type(take(attached.node_new())) is CNode, po.counts(node.left).strong)"""
    assert output_of(code) == "True 2"
