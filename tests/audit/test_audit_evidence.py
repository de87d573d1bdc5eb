"""What counts as a hang or a leak, and what does not."""

import contextlib
import signal
import subprocess
import sys
import time

import pytest

from pyobjpreserve.testing._audit import _growth
from pyobjpreserve.testing._audit._hangs import Watch
from pyobjpreserve.testing._audit._steps import Found

pytestmark = [
    pytest.mark.thread_unsafe(reason="starts processes, and patches a module"),
    pytest.mark.iterations(1),
    pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc"),
]


@contextlib.contextmanager
def running(code):
    command = [sys.executable, "-c", f"import threading; print(flush=True)\n{code}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            yield process
        finally:
            process.kill()


def verdict(watch, process, looks):
    for _ in range(looks):
        if evidence := watch.verdict(process.pid, 0):
            return evidence
        time.sleep(0.02)
    return ""


def test_a_spin_is_a_hang_but_not_while_it_gets_no_cpu():
    with running("while True: pass") as process:
        watch = Watch(most_cpu=0.2, most_sleep=0.1)
        process.send_signal(signal.SIGSTOP)
        assert verdict(watch, process, looks=35) == ""
        process.send_signal(signal.SIGCONT)
        assert "of CPU time" in verdict(watch, process, looks=5000)


def test_a_wait_with_a_timeout_is_no_deadlock_but_may_last_too_long():
    with running("threading.Event().wait(600)") as process:
        assert "slept" in verdict(Watch(most_cpu=60, most_sleep=0.8), process, looks=5000)


@pytest.mark.parametrize(
    ("size_after", "leaks"),
    [
        (lambda rounds: 16 * rounds, True),
        (lambda rounds: 16 * max(0, rounds - 50), True),
        (lambda rounds: 1000 * min(rounds, 10_000), False),
        (lambda rounds: 2**20 * min(rounds, 128), False),
        (lambda rounds: 2**30 * (rounds > 100), False),
    ],
    ids=["small leak", "late leak", "large cache", "cache of large things", "one step"],
)
def test_a_leak_is_told_from_a_cache(monkeypatch, size_after, leaks):
    rounds = []
    gauge = _growth.Gauge("bytes", lambda: size_after(len(rounds)), 4, 2**28)
    monkeypatch.setattr(_growth, "_gauges", lambda: [gauge])
    monkeypatch.setattr(_growth.gc, "collect", lambda: None)
    with pytest.raises(Found) if leaks else contextlib.nullcontext():
        assert _growth.look_for_growth(lambda: rounds.append(None), 1e-9, grace=600) == ""
