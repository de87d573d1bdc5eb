"""Runs a test in a process of its own: for tests that can crash, hang, or need the test build.

The child runs this file and imports the test's module. It has no site-packages, so modules that use
``isolated`` do not import pytest, which would be most of the child's running time.
"""

import contextlib
import faulthandler
import gc
import importlib
import importlib.util
import os
import runpy
import signal
import site
import subprocess
import sys
import sysconfig
import warnings
from pathlib import Path
from types import SimpleNamespace

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
TIMEOUT = int(os.environ.get("POBJ_TEST_TIMEOUT", "60"))

# Why this machine cannot run a test that needs the key, or a false value.
LACKING = {
    "fork": os.environ.get("POBJ_NO_FORK")
    or (not hasattr(os, "fork") and "there is no fork() here"),
    "/proc": os.environ.get("POBJ_NO_FORK")
    or (sys.platform != "linux" and "it forks, and reads Linux's /proc"),
    "prompt freeing": sysconfig.get_config_var("Py_GIL_DISABLED")
    and (
        os.environ.get("PYOBJPRESERVE_PROMPT_FREE") == "0"
        or sys.version_info >= (3, 15)
        or hasattr(sys, "gettotalrefcount")
    )
    and "prompt freeing is off",
}
ABORTED = (3, 0xC0000409) if sys.platform == "win32" else (-signal.SIGABRT,)


def _installed_in():
    """The checkout, or the site-packages of a wheel that is being tested."""
    return str(Path(importlib.util.find_spec("pyobjpreserve").origin).parents[1])


def run_python(*arguments, env=None):
    return subprocess.run(
        [sys.executable, "-W", "error", *map(str, arguments)],
        cwd=ROOT,
        env={**os.environ, "POBJ_INSTALLED_IN": _installed_in(), **(env or {})},
        capture_output=True,
        text=True,
        timeout=TIMEOUT + 10,
    )


def builder():
    """stress.native.build, without its package, which would import the usual runtime."""
    return SimpleNamespace(**runpy.run_path(str(ROOT / "stress" / "native" / "build.py")))


def build_with_hooks():
    """Both extensions and the hooks, in one library."""
    import numpy

    sources = [*sorted(ROOT.glob("c/*/*.c")), HERE / "hooks.c"]
    return builder().build("testing", sources, ["-DPOBJ_TESTING", "-isystem", numpy.get_include()])


def isolated(*cases, hooks=False, env=None, aborts=None, prints="", needs_no_gil=False, needs=None):
    """Run the test in a child, once for each case. The child checks that nothing leaked.

    ``hooks`` selects the test build. ``aborts`` is the message with which the child must abort.
    ``needs`` is a key of LACKING.
    """

    def decorate(function):
        if "pytest" not in sys.modules:
            function.cases = cases
            return function
        import pytest

        def test(index):
            if needs_no_gil and not sysconfig.get_config_var("Py_GIL_DISABLED"):
                pytest.skip("a thread that waits for the paused one would keep the GIL")
            if needs and (reason := LACKING.get(needs)):
                pytest.skip(reason)
            library = build_with_hooks() if hooks else ""
            done = run_python(
                "-S", __file__, function.__module__, function.__name__, index, library, env=env
            )
            if aborts:
                assert done.returncode in ABORTED, done.stderr
                assert f"pyobjpreserve: {aborts} (object 0x" in done.stderr
            else:
                assert (done.returncode, done.stderr, done.stdout) == (0, "", prints), done.stderr

        names = [getattr(case, "__name__", str(case)) for case in cases] or ["alone"]
        test = pytest.mark.parametrize("index", range(len(names)), ids=names)(test)
        return pytest.mark.thread_unsafe(pytest.mark.iterations(1)(test))

    return decorate


def use_test_build(library):
    def find_spec(name, path=None, target=None):
        wanted = name in ("pyobjpreserve._runtime", "pyobjpreserve.tensor._native")
        return importlib.util.spec_from_file_location(name, library) if wanted else None

    sys.meta_path.insert(0, SimpleNamespace(find_spec=find_spec))


def main(module, name, index, library):
    faulthandler.enable()
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        faulthandler.register(signal.SIGALRM, chain=True)  # a watchdog that is not a thread
        signal.alarm(TIMEOUT)
    sys.path[:0] = [os.environ["POBJ_INSTALLED_IN"], str(ROOT)]
    if library:
        use_test_build(library)
    function = getattr(importlib.import_module(module), name)
    import pyobjpreserve as po

    gc.disable()
    before = po.live_count()
    outcome = function(*function.cases[int(index) :][:1])
    if outcome != "leaks":
        po.drain()
        gc.collect()
        assert po.live_count() == before, f"{po.live_count() - before} native objects leaked"


def tensors():
    """pyobjpreserve.tensor, for a child."""
    site.main()
    import pyobjpreserve.tensor

    return pyobjpreserve.tensor


@contextlib.contextmanager
def raises(kind, text=""):
    """pytest.raises, for a child."""
    try:
        yield
    except kind as error:
        assert text in str(error), error
    else:
        raise AssertionError(f"no {kind.__name__} was raised")


def in_fork(function):
    """Call function in a child of fork(), and require that it returns."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        pid = os.fork()
    if not pid:
        try:
            signal.alarm(TIMEOUT)
            function()
            os._exit(0)
        except BaseException as error:
            sys.excepthook(type(error), error, error.__traceback__)
            os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0


if __name__ == "__main__":
    main(*sys.argv[1:])
