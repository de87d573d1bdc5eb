"""Calling audit: clean results, refusals, and what becomes of its children."""

import contextlib
import ctypes
import functools
import hashlib
import os
import signal
import subprocess
import sys
import sysconfig
import threading
import time
import zlib
from pathlib import Path

import planted
import pytest

import pyobjpreserve as po
from pyobjpreserve.testing import audit
from pyobjpreserve.testing._audit import _report

pytestmark = [
    pytest.mark.iterations(1),
    pytest.mark.skipif(sys.platform != "linux", reason="it needs fork, poison and /proc"),
]
alone = pytest.mark.thread_unsafe(reason="starts many processes")
quickly = functools.partial(audit, seconds=0.2)
libc = ctypes.CDLL(None)


def test_a_sound_binding_is_clean_and_the_report_says_what_was_tried(planted_library):
    report = quickly(lambda: planted.Thing(planted_library), planted.Thing.work, lambda t: t.typo)
    assert not report.findings and "no proof" in str(report)
    assert len(report.rounds) == 22 and min(report.rounds.values()) > 0
    assert "rounds of 3 scenarios" in str(report)
    (note,) = (note for note in report.notes if "raised each time" in note)
    assert "lambda t: t.typo" in note and "AttributeError" in note


@alone
@pytest.mark.parametrize(
    ("make", "operation"),
    [
        (hashlib.sha256, lambda digest: digest.update(b"x" * 5000)),
        (zlib.compressobj, lambda stream: stream.compress(b"x" * 5000)),
    ],
)
def test_the_standard_library_is_clean(make, operation, capsys):
    report = quickly(make, operation)
    assert capsys.readouterr() == (f"{report}\n", "")
    assert "no close() or __exit__" in str(report)


@alone
def test_data_that_looks_freed_is_no_finding():
    report = quickly(object, lambda obj: bytearray(b"\xdd" * 64))
    assert "was not audited" in str(report)


@alone
def test_a_library_that_is_a_global_of_a_module_can_be_sent():
    assert "raised each time" not in str(quickly(object, lambda obj: libc.getpid()))


@alone
@pytest.mark.parametrize("trouble", ["thread", "process"])
def test_a_binding_that_minds_a_fork_is_not_forked_for_speed(tmp_path, monkeypatch, trouble):
    (tmp_path / f"minds_{trouble}.py").write_text(f"""
import os, threading
home = os.getpid()
helper = threading.Thread(target=threading.Event().wait, daemon=True)
{"helper.start()" if trouble == "thread" else ""}
def make():
    if not {"helper.is_alive()" if trouble == "thread" else "os.getpid() == home"}:
        os.abort()
""")
    monkeypatch.syspath_prepend(tmp_path)
    assert not quickly(__import__(f"minds_{trouble}").make).findings


@alone
@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="the GIL is always on")
def test_it_says_when_the_binding_turns_the_gil_on(tmp_path, monkeypatch):
    (tmp_path / "old.c").write_text("""#include <Python.h>
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "old"};
PyMODINIT_FUNC PyInit_old(void) { return PyModuleDef_Init(&module); }
""")
    options = ["-shared", "-fPIC", "-I", sysconfig.get_path("include")]
    subprocess.run(["cc", *options, "old.c", "-o", "old.so"], cwd=tmp_path, check=True)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("PYTHON_GIL", raising=False)
    (note,) = (note for note in quickly(lambda: __import__("old")).notes if "GIL" in note)
    assert "turned back on" in note and "'old'" in note


@alone
def test_it_says_what_the_platform_lacks(monkeypatch):
    monkeypatch.delattr(os, "fork")
    monkeypatch.setattr(_report, "poisons_malloc", lambda: False)
    report = quickly(object)
    assert "across fork" not in report.rounds
    assert "no fork" in str(report) and "cannot poison" in str(report)


@alone
def test_a_make_that_fails_is_an_error():
    with pytest.raises(RuntimeError, match=r"(?s)make\(\) raised in round 1.*ZeroDivisionError"):
        quickly(lambda: 1 / 0)


@alone
def test_a_make_that_fails_only_later_is_an_error_too():
    made = []

    def make():
        made.append(None)
        assert len(made) < 100, "no more"

    with pytest.raises(RuntimeError, match=r"(?s)make\(\) raised in round 100.*no more"):
        quickly(make)


@alone
def test_what_a_child_cannot_load_is_an_error():
    class Unloadable:
        def __reduce__(self):
            return int, ("not a number",)

    thing = Unloadable()
    with pytest.raises(RuntimeError, match=r"(?s)could not load.*not a number"):
        quickly(lambda: thing)


def test_what_cannot_be_sent_is_an_error():
    lock = threading.Lock()
    with pytest.raises(TypeError, match=r"cannot send op1 \(lambda obj: lock, at .*_thread.lock"):
        quickly(object, lambda obj: lock)

    class Local(po.Handle, free=print):
        pass

    with pytest.raises(TypeError, match="Local is not in an importable module"):
        quickly(lambda: Local(1))


def test_bad_arguments():
    with pytest.raises(TypeError, match="not a list"):
        audit(object, [len])
    for seconds in (0, -1, float("nan"), float("inf"), "1"):
        with pytest.raises(ValueError, match="seconds"):
            audit(object, seconds=seconds)


@alone
def test_functions_of_main_and_progress_on_a_terminal():
    import pty

    code = "from pyobjpreserve.testing import audit\ndef make(): return []\n"
    code += "audit(make, lambda items: items.append(1), seconds=0.2)"
    ours, theirs = pty.openpty()
    with subprocess.Popen([sys.executable, "-c", code], stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while chunk := terminal.read(4096):
                shown += chunk
    assert process.returncode == 0
    assert b" s, 0 found; two threads on one object" in shown and b"no proof" in shown


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] not in "ZX"
    except OSError:
        return False


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@alone
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_no_child_outlives_the_caller(tmp_path, ending):
    pids = tmp_path / "pids"
    code = f"""
import os, pathlib, signal, subprocess, time
from pyobjpreserve.testing import audit
def linger(obj):
    helper = subprocess.Popen(["sleep", "600"])
    pathlib.Path({str(pids)!r}).write_text(f"{{os.getpid()}} {{os.getppid()}} {{helper.pid}}")
    time.sleep(600)
signal.signal(signal.SIGINT, signal.default_int_handler)
audit(object, linger, seconds=600)
"""
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    command = [sys.executable, "-c", code]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, env=environment) as caller:
        try:
            wait_until(lambda: pids.exists() and pids.read_text())
        finally:
            caller.send_signal(ending)
    assert caller.returncode == -ending
    if ending == signal.SIGKILL:
        wait_until(lambda: not any(map(is_running, pids.read_text().split())))
    else:
        assert not any(map(is_running, pids.read_text().split()))
        assert list(tmp_path.iterdir()) == [pids]
