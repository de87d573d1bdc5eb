"""What an audit says: its progress, its findings with their scripts, and what it tried."""

import base64
import collections
import contextlib
import dataclasses
import os
import re
import shlex
import shutil
import sys
import sysconfig
import tempfile
import textwrap
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from . import _scenarios as table
from ._hangs import BLIND_PATIENCE, can_see_threads
from ._run import poisons_malloc
from ._scenarios import Scenario
from ._search import Search
from ._sending import Parcel

_HERE = Path(__file__).parent
_VERBS = {"crash": "crashed with", "hang": "hung:", "freed memory": "read", "growth": "leaked:"}
_NOISE = (f'File "{_HERE}', f'File "{threading.__file__}"', 'File "<string>"', "Extension modules")
_MOST_LINES = 40
_MOST_C_FRAMES = 6
_INTERPRETER_FRAME = re.compile(r'Binary file "[^"]*(python[^/"]*|libc\.so[^/"]*|libffi[^/"]*)"')


@dataclasses.dataclass(frozen=True)
class Finding:
    """One fault, in the simplest scenario that shows it."""

    fault: str
    scenario: str
    operations: tuple[int, ...]
    script: Path
    text: str = dataclasses.field(repr=False)


@dataclasses.dataclass(frozen=True)
class Report:
    """The findings, the rounds that each kind of scenario had, and what limited the audit."""

    findings: list[Finding]
    rounds: dict[str, int]
    notes: list[str]
    text: str = dataclasses.field(repr=False)

    def __str__(self) -> str:
        return self.text


@contextlib.contextmanager
def progress_line() -> Iterator[Callable[[str], None]]:
    """Give a function that rewrites one line of the terminal, if there is one."""
    stream = sys.stderr
    if not (stream and stream.isatty()):
        yield lambda text: None
        return
    width = shutil.get_terminal_size().columns - 1

    def show(text: str) -> None:
        print(f"\r{text[:width]:{width}}\r", end="", file=stream, flush=True)

    try:
        yield show
    finally:
        show("")


def manual() -> Path:
    """The page of cures: the checkout's own, or else the copy that a wheel installs."""
    package = _HERE.parent.parent
    in_checkout = (package.parent / "build_ffi.py").exists()
    return (package.parent if in_checkout else package) / "docs" / "audit.md"


def write_up(search: Search, parcel: Parcel) -> Report:
    scenarios = search.findings()
    findings = []
    if scenarios:
        folder = Path(tempfile.mkdtemp(prefix="audit-findings-"))
        for number, scenario in enumerate(scenarios, 1):
            findings.append(_finding(search, parcel, scenario, folder / f"finding_{number}.py"))
        parts = [f"The audit found {_count(len(findings), 'fault')}."]
        parts += [f"{number}. {finding.text}" for number, finding in enumerate(findings, 1)]
    else:
        parts = ["The audit found no fault, which is no proof that there is none."]
    rounds: collections.Counter[str] = collections.Counter()
    for scenario, answers in search.answers.items():
        rounds[scenario.kind.title] += sum(answer.rounds for answer in answers)
    variants = collections.Counter(scenario.kind.title for scenario in search.answers)
    tried = [f"In {time.monotonic() - search.began:.0f} s it tried:"]
    for title, count in rounds.items():
        tried.append(
            f"  {title}: {_count(count, 'round')} of {_count(variants[title], 'scenario')}"
        )
    notes = [*_notes_on_binding(search, parcel), *_notes_on_platform()]
    text = "\n\n".join([*parts, "\n".join(tried), *notes])
    return Report(findings, dict(rounds), notes, text)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _finding(search: Search, parcel: Parcel, scenario: Scenario, script: Path) -> Finding:
    answers = search.answers[scenario]
    faulty = [answer for answer in answers if answer.fault]
    # Two threads that crash at once write through each other.
    first = min(faulty, key=lambda answer: answer.stacks.count("Fatal Python error"))
    operations = tuple(dict.fromkeys(scenario.operations))
    names = ["make", *(f"op{number}" for number in operations)]
    heading = f"{scenario.title.capitalize()}: {_VERBS[str(first.fault)]} {first.detail}"
    legend = [f"{name}: {parcel.labels[name]}" for name in names]
    source = search.sources[scenario]
    patience = search.children.most_sleep  # a race that crashed once may hang the next time
    text = _script([heading, *legend], source, scenario.kind.mode, patience, parcel)
    script.write_text(text, encoding="utf-8", errors="backslashreplace")
    soonest = min(answer.rounds for answer in faulty)
    body = [
        *legend,
        f"It went wrong in {len(faulty)} of {_count(len(answers), 'run')}, "
        f"at the soonest in round {soonest:,}.",
        "",
        textwrap.indent(source, "    "),
        *([textwrap.indent(stacks, "    "), ""] if (stacks := _trim(first.stacks)) else []),
        f"To repeat it: {shlex.join([sys.executable, str(script)])}",
        f"To cure it: {manual().as_uri()}#{scenario.kind.section}",
    ]
    if first.fault == "hang":
        body[-1] += f" and {manual().as_uri()}#hangs"
    text = f"{heading}\n" + textwrap.indent("\n".join(body), "   ")
    return Finding(str(first.fault), scenario.title, operations, script, text)


def _trim(output: str) -> str:
    """The end of a child's output, without the frames of the audit and of the interpreter's C."""
    lines, c_frames = [], 0
    for line in output.splitlines():
        if "Binary file" in line:
            if _INTERPRETER_FRAME.search(line) or (c_frames := c_frames + 1) > _MOST_C_FRAMES:
                continue
        elif line.lstrip().startswith(_NOISE):
            continue
        if line.strip() and "<truncated rest of calls>" not in line:
            lines.append(line)
    if lines and "C stack trace" in lines[-1]:
        lines.pop()
    start = next((i for i, line in enumerate(lines) if "most recent call first" in line), None)
    lines = lines[max(0, (len(lines) if start is None else start) - 8) :]
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES // 2 : -_MOST_LINES // 2] = ["  ..."]
    return "\n".join(lines)


def _script(about: list[str], source: str, mode: str, patience: float, parcel: Parcel) -> str:
    comments = "".join(f"# {line}\n" for text in ["", *about] for line in text.splitlines())
    pickled = base64.encodebytes(parcel.pickled).decode()
    return f'''\
#
# This repeats a finding of pyobjpreserve.testing.audit. It runs the scenario in a loop.
#
{comments}
import sys

sys.path[:0] = {parcel.path!a}

from {__package__}._child import repeat


{source}

# make and the operations, pickled. repeat() defines them, and the rest that the scenario calls.
FUNCTIONS = """
{pickled}"""

repeat(scenario, {mode!r}, {patience:.0f}, FUNCTIONS)
'''


def _notes_on_binding(search: Search, parcel: Parcel) -> Iterator[str]:
    every = [answer for answers in search.answers.values() for answer in answers]
    if gil := next((answer.gil for answer in every if answer.gil), ""):
        yield (
            f"The GIL was turned back on, which hides most races. {gil} "
            "Set PYTHON_GIL=0 to audit without it."
        )
    for scenario, answers in search.answers.items():
        labels = "; ".join(parcel.labels[f"op{number}"] for number in scenario.operations)
        alone = scenario.kind is table.CALLS and len(scenario.operations) == 1
        if alone and (raised := answers[0].always_raised):
            yield f"An operation ({labels}) raised each time, so it may test little: {raised}"
        if search.is_unreadable(scenario):
            yield (
                f"The result of an operation ({labels}) was not audited. While its object was "
                f"open, reading it {_VERBS[str(answers[0].fault)]} {answers[0].detail}."
            )
        if doubt := answers[0].doubt:
            yield f"Give it more seconds to tell whether {scenario.title} leaks: {doubt}."
    if search.planned and not search.closers:
        yield "The object has no close() or __exit__, so closing was not tried."
    if not search.operations:
        yield "No operation was given, so only making and freeing were tried."
    if search.findings():
        yield "Scenarios that contain a finding were left out. Audit again when it is cured."
    if search.error:
        yield f"Some scenarios were cut short: {search.error}"


def _notes_on_platform() -> Iterator[str]:
    if not sysconfig.get_config_var("Py_GIL_DISABLED"):
        yield "This Python has a GIL, so calls overlapped only where they released it."
    if (os.process_cpu_count() or 1) < 2:
        yield "There was one CPU, so threads only took turns, and most races stayed hidden."
    if not hasattr(os, "fork"):
        yield "This platform has no fork, so that was not tried."
    if not poisons_malloc():
        yield "This platform cannot poison what C frees, so a use after free may have passed."
    if not can_see_threads():
        yield f"On this platform, a hang is a call that does not return in {BLIND_PATIENCE:.0f} s."
    if sys.platform == "win32":
        yield "On this platform, only the growth of Python's own memory is measured."
