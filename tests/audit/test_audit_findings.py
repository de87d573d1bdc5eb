"""Each planted fault is found, once, in its simplest scenario."""

import re
import signal
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote, urlparse

import planted
import pytest

from pyobjpreserve.testing import audit
from pyobjpreserve.testing._audit import _scenarios
from pyobjpreserve.testing._audit._report import manual

pytestmark = [
    pytest.mark.thread_unsafe(reason="starts many processes"),
    pytest.mark.iterations(1),
    pytest.mark.skipif(sys.platform != "linux", reason="it needs fork, poison and /proc"),
]


def failed_audit(make, *operations):
    with pytest.raises(AssertionError) as caught:
        audit(make, *operations, seconds=0.2)
    assert str(caught.value) == str(caught.value.report)
    return caught.value.report


def summary(report):
    return {(found.scenario, found.fault, found.operations) for found in report.findings}


def run_script(finding):
    command = [sys.executable, finding.script]
    return subprocess.run(command, capture_output=True, text=True, cwd=finding.script.parent)


FAULTS = {
    "Unlocked": ("two threads on one object", "crash", (1,)),
    "SharesState": ("two threads on two objects", "crash", (1,)),
    "ClosesTwice": ("closing twice", "crash", ()),
    "ExitsTwice": ("closing twice, by a with block", "crash", ()),
    "WorksAfterClose": ("a call after closing", "crash", (1,)),
    "PeeksAfterClose": ("a call after closing", "freed memory", (1,)),
    "ClosesUnderACall": ("closing during a call", "crash", (1,)),
    "CursorIgnoresClose": ("a result after its object was closed", "crash", (1,)),
    "ViewKeepsNothing": ("a result after its object was dropped", "freed memory", (1,)),
    "CursorKeepsNoCycle": ("a result after its object was collected", "crash", (1,)),
    "FreedBeforeItsChild": ("cyclic garbage", "crash", (1,)),
    "BoundToItsThread": ("dropped on another thread", "crash", ()),
    "FreedAfterShutdown": ("left alive at exit", "crash", ()),
    "BoundToItsProcess": ("across fork", "crash", (1,)),
    "LeaksMemory": ("making and closing in a loop", "growth", (1,)),
    "LeaksDescriptors": ("making and closing in a loop", "growth", (1,)),
}
# One for each way in which a script runs or ends, with what it prints.
SCRIPTS = {
    "Unlocked": "Segmentation fault",
    "ViewKeepsNothing": "freed memory: ",
    "FreedAfterShutdown": "Segmentation fault",
    "BoundToItsProcess": "SIGABRT (Aborted) in the new process",
    "LeaksDescriptors": "more file descriptors",
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_found(planted_library, name):
    kind = getattr(planted, name)
    report = failed_audit(lambda: kind(planted_library), lambda thing: thing.work())
    assert summary(report) == {FAULTS[name]}
    if printed := SCRIPTS.get(name):
        done = run_script(report.findings[0])
        assert done.returncode and printed in done.stderr


def test_a_finding_says_what_happened_where_and_how_often(planted_library):
    report = failed_audit(
        lambda: planted.WorksAfterClose(planted_library), lambda t: t.read(), lambda t: t.work()
    )
    (finding,) = report.findings
    assert "A call after closing: crashed with SIGSEGV" in finding.text
    assert "op2: lambda t: t.work(), at test_audit_findings.py:" in finding.text
    assert "op1" not in finding.text
    assert re.search(r'planted\.py", line \d+ in work\n.*test_audit_findings\.py"', finding.text)
    assert "in 3 of 3 runs" in finding.text
    assert run_script(finding).returncode == -signal.SIGSEGV
    link = urlparse(re.search(r"To cure it: (\S+)", finding.text)[1])
    assert Path(unquote(link.path)).is_file() and link.fragment == "closing"


def test_a_fault_of_two_steps_is_cut_down_to_them_and_not_blamed_on_threads(planted_library):
    thing = planted.NeedsTwoSteps
    report = failed_audit(lambda: thing(planted_library), thing.work, thing.read, thing.arm)
    assert summary(report) == {("calls on one thread", "crash", (1, 3))}


def test_one_fault_hides_no_other(planted_library):
    report = failed_audit(
        lambda: planted.ClosesTwice(planted_library),
        lambda thing: planted.crash(),
        planted.SharesState.work,
    )
    assert summary(report) == {
        ("calls on one thread", "crash", (1,)),
        ("two threads on two objects", "crash", (2,)),
        ("closing twice", "crash", ()),
    }


def test_a_deadlock_is_found_with_both_stacks(planted_library):
    report = failed_audit(lambda: planted.Deadlocks(planted_library), lambda thing: thing.work())
    assert summary(report) == {("closing during a call", "hang", (1,))}
    assert " in close\n" in str(report) and " in work\n" in str(report)


def test_a_library_that_ends_the_process_is_no_pass():
    report = failed_audit(object, lambda obj: __import__("os")._exit(0))
    assert "an early exit with status 0" in report.findings[0].text


def test_every_kind_of_finding_has_its_section_in_the_manual():
    headings = re.findall(r"^#+ (.*)", manual().read_text(encoding="utf-8"), re.MULTILINE)
    kinds = [kind for kind in vars(_scenarios).values() if isinstance(kind, _scenarios.Kind)]
    sections = {"hangs", *(kind.section for kind in kinds)}
    assert sections <= {heading.lower().replace(" ", "-") for heading in headings}
