"""Runs the Python tests and the stress scenarios on instrumented builds, in copies of the tree."""

import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from . import interpreters
from .checks import ROOT, WORK, Check, Failed, Finished, build, compiler, execute, fresh_folder
from .sanitizers import require_runtime

LEFT_BEHIND = shutil.ignore_patterns(".*", "*.so", "*.egg-info", "__pycache__", "build", "dist")


@dataclass(frozen=True)
class Build:
    """The extensions, compiled with their assertions for one interpreter."""

    name: str
    sanitizer: str
    # Reports go to files that begin with the given path. There, neither pytest's capture nor a
    # test that expects its subprocess to fail can lose them.
    settings: Callable[[Path], dict[str, str]]
    interpreter: interpreters.Interpreter | None = None  # else this one
    selection: str = ""  # for pytest -k
    more_flags: str = ""

    @property
    def python(self) -> Path:
        return self.interpreter.python if self.interpreter else Path(sys.executable)

    @property
    def folder(self) -> Path:
        version = "" if self.interpreter else f"-{sysconfig.get_python_version()}{sys.abiflags}"
        return WORK / f"{self.name}{version}"

    @property
    def flags(self) -> dict[str, str]:
        sanitize = f" -fsanitize={self.sanitizer}" if self.sanitizer else ""
        usual = "-O1 -g -fno-omit-frame-pointer -DPOBJ_ASSERTIONS"
        return {"CFLAGS": f"{usual}{sanitize} {self.more_flags}"}

    def environment(self, reports: Path) -> dict[str, str]:
        # The flags are for the extensions that tests compile.
        return {**self.flags, **self.settings(reports), "PYTHONPATH": str(self.folder)}


def runtime_library(name: str) -> str:
    path = execute([*compiler(), f"-print-file-name={name}"], ROOT).output.strip()
    if not Path(path).is_file():
        raise Failed(f"no {name} to preload: use gcc, and install g++ and libasan8")
    return path


def asan_settings(reports: Path) -> dict[str, str]:
    return {
        # The sanitizer can only follow C++ exceptions if their library is there when it starts.
        "LD_PRELOAD": " ".join(map(runtime_library, ["libasan.so", "libstdc++.so"])),
        # The interpreter leaks at exit by design.
        "ASAN_OPTIONS": f"detect_leaks=0:allocator_may_return_null=1:log_path='{reports}'",
        "PYTHONMALLOC": "debug",
    }


def tsan_settings(reports: Path) -> dict[str, str]:
    return {
        "TSAN_OPTIONS": f"suppressions='{interpreters.SUPPRESSIONS}':handle_segv=0"
        f":allocator_may_return_null=1:log_path='{reports}'",
        "POBJ_NO_FORK": "ThreadSanitizer does not follow a threaded process into its child",
        "POBJ_TEST_TIMEOUT": "600",
        "OPENBLAS_NUM_THREADS": "1",
    }


BUILDS = {
    each.name: each
    for each in (
        # A fork while other threads allocate can leave the child ASan's own allocator lock, held.
        # To an audit, the freed memory that ASan holds back looks like a leak.
        Build("python", "address", asan_settings, selection="not (fork_while_native or audit)"),
        # In the usual model, glibc frees the variables of a thread that has ended on some other
        # thread, and orders the two in a way that ThreadSanitizer cannot see.
        Build(
            "python-tsan",
            "thread",
            tsan_settings,
            interpreters.TSAN,
            more_flags="-ftls-model=initial-exec",
        ),
        Build("python-debug", "", lambda _: {"POBJ_TEST_TIMEOUT": "230"}, interpreters.DEBUG),
    )
}


def build_copy(kind: Build) -> str:
    folder = fresh_folder(kind.folder.name)
    if kind.sanitizer:
        require_runtime(kind.sanitizer, folder)
    version = interpreters.provide(kind.interpreter) if kind.interpreter else ""
    shutil.copytree(ROOT, folder, ignore=LEFT_BEHIND, dirs_exist_ok=True)
    build([kind.python, "setup.py", "-q", "build_ext", "--inplace"], folder, kind.flags, 1200)
    # An editable install must not win over the copy, even from another folder.
    where = "from pyobjpreserve import _runtime; print(_runtime.__file__)"
    found = execute([kind.python, "-c", where], WORK, kind.environment(folder / "report"))
    module = Path(found.output.strip())
    if found.status != 0 or folder not in module.parents:
        raise Failed("the copy's extension is not the one that is imported", found.story)
    if kind.sanitizer and f"__{kind.sanitizer[0]}san_init".encode() not in module.read_bytes():
        raise Failed("the copy's extension was built without the sanitizer")
    return version


def run_module(kind: Build, arguments: Sequence[str], timeout: float) -> Finished:
    with tempfile.TemporaryDirectory(dir=kind.folder, prefix="reports-") as folder:
        env = kind.environment(Path(folder, "report"))
        run = execute([kind.python, "-m", *arguments], kind.folder, env, timeout)
        reports = [path.read_text(errors="replace") for path in sorted(Path(folder).iterdir())]
    if found := [report for report in reports if "SUMMARY: " in report]:
        raise Failed(
            f"the sanitizer reported on {len(found)} processes", "".join(found) + run.story
        )
    if run.status != 0:
        raise Failed(last_line(run), run.story)
    return run


def last_line(run: Finished) -> str:
    return run.output.strip().rpartition("\n")[2]


def run_tests(kind: Build, paths: Sequence[str]) -> str:
    pytest = ["pytest", "-q", "-p", "no:cacheprovider", "-k", kind.selection]
    # A folder of its own: two pytests that exit together race to clean up the default one.
    with tempfile.TemporaryDirectory() as scratch:
        return last_line(run_module(kind, [*pytest, f"--basetemp={scratch}", *paths], 7200))


def run_stress(kind: Build, scenarios: Sequence[str], seconds: float) -> str:
    # These builds are ten to thirty times slower, and a sanitizer's own memory grows as it runs.
    options = [f"--seconds={seconds}", "--iterations=100", "--timeout=600", "--growth=inf"]
    return last_line(run_module(kind, ["stress", *scenarios, *options], 7200 + 100 * seconds))


def run_fuzzer(seconds: float) -> str:
    command = [sys.executable, "-m", "stress", "g6-fuzz", f"--seconds={seconds}"]
    run = execute(command, ROOT, timeout=seconds + 300)
    if run.status != 0:
        raise Failed("the fuzzer found a fault", run.story)
    return f"no fault in {seconds:g} seconds"


def checks(
    name: str, tests: Sequence[str] | None, scenarios: Sequence[str] | None, seconds: float = 0
) -> list[Check]:
    """An empty list means all the tests or scenarios, and None means none."""
    kind, runs = BUILDS[name], []
    if tests is not None:
        runs.append(Check(f"{name} tests", partial(run_tests, kind, tests)))
    if scenarios is not None:
        runs.append(Check(f"{name} stress", partial(run_stress, kind, scenarios, seconds)))
    return [Check(f"{name} (build)", partial(build_copy, kind), runs)]
