"""Builds the C stress programs with the core and no Python, and runs them under a sanitizer."""

import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from .checks import ROOT, WORK, Check, Failed, Finished, build, compiler, execute, fresh_folder

PROGRAMS = sorted((ROOT / "verify" / "programs").glob("*.c"))
FLAGS = (
    *("-std=gnu11", "-O1", "-g", "-fno-omit-frame-pointer", "-pthread"),
    *("-Wall", "-Wextra", "-Werror", "-fno-sanitize-recover=all", "-DPOBJ_ASSERTIONS"),
    *(f"-I{ROOT / 'c'}", f"-I{ROOT / 'c' / 'include'}", f"-I{ROOT / 'verify' / 'harness'}"),
)
# These replace the caller's settings, so that nothing can be suppressed from outside.
OPTIONS = {
    "ASAN_OPTIONS": "detect_leaks=1:detect_stack_use_after_return=1",
    "LSAN_OPTIONS": "",
    "TSAN_OPTIONS": "halt_on_error=1",
    "UBSAN_OPTIONS": "print_stacktrace=1",
}


@dataclass(frozen=True)
class Sanitizer:
    name: str
    kinds: str
    programs: Sequence[Path]


# In the child of a threaded fork, TSan checks nothing and ASan's allocator may be left locked.
FORKING = [program for program in PROGRAMS if program.stem == "fork"]
OTHERS = [program for program in PROGRAMS if program not in FORKING]
SANITIZERS = {
    "tsan": Sanitizer("tsan", "thread", OTHERS),
    "asan": Sanitizer("asan", "address,undefined", OTHERS),
    "ubsan": Sanitizer("ubsan", "undefined", FORKING),
}


def require_runtime(kinds: str, folder: Path) -> None:
    (folder / "probe.c").write_text("int main(void) { return 0; }\n")
    probe = execute([*compiler(), f"-fsanitize={kinds}", "probe.c", "-o", "probe"], folder)
    if probe.status != 0:
        raise Failed(
            f"the compiler has no runtime for -fsanitize={kinds}: install it (for gcc, apt install "
            "libasan8 libtsan2 libubsan1; for clang, libclang-rt-dev)",
            probe.story,
        )
    probe = execute(["./probe"], folder, OPTIONS)
    if probe.status != 0:
        raise Failed(
            f"an empty program fails under -fsanitize={kinds}: older runtimes need less address "
            "randomisation (run this under `setarch -R`), and leak checks need ptrace",
            probe.story,
        )


def build_library(sanitizer: Sanitizer) -> str:
    folder = fresh_folder(sanitizer.name)
    require_runtime(sanitizer.kinds, folder)
    command = [*compiler(), *FLAGS, f"-fsanitize={sanitizer.kinds}", "-c"]
    core = [*ROOT.glob("c/core/*.c"), *ROOT.glob("c/tensor/*.c")]
    build([*command, "-fsanitize-coverage=trace-pc", *core], folder)  # see dawdle() in harness.c
    build([*command, *ROOT.glob("verify/harness/*.c")], folder)
    return ""


def first_complaint(run: Finished) -> str:
    pattern = (
        r"check failed: .*|pyobjpreserve: [^(]*|\w+Sanitizer: [\w -]+?(?= on| \(|$)|runtime error.*"
    )
    if found := re.search(pattern, run.output, re.MULTILINE):
        return found[0].strip()
    return f"exit status {run.status}" if run.status >= 0 else signal.Signals(-run.status).name


def run_program(sanitizer: Sanitizer, program: Path, iterations: int) -> str:
    folder = WORK / sanitizer.name
    inputs = [str(program), *sorted(path.name for path in folder.glob("*.o"))]
    build(
        [*compiler(), *FLAGS, f"-fsanitize={sanitizer.kinds}", *inputs, "-o", program.stem], folder
    )
    run = execute([f"./{program.stem}", str(iterations)], folder, OPTIONS, 120 + iterations / 200)
    if run.status != 0 or run.output:
        raise Failed(first_complaint(run), run.story)
    return f"{iterations:,} iterations"


def checks(name: str, iterations: int) -> list[Check]:
    sanitizer = SANITIZERS[name]
    runs = [
        Check(f"{name} {program.stem}", partial(run_program, sanitizer, program, iterations))
        for program in sanitizer.programs
    ]
    return [Check(f"{name} (build)", partial(build_library, sanitizer), runs)]
