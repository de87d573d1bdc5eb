"""Runs the Python tests with the extensions built for AddressSanitizer, in a copy of the tree."""

import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path

from .checks import ROOT, WORK, Check, Failed, build, compiler, execute, fresh_folder
from .sanitizers import require_runtime

FOLDER = WORK / f"python-{sysconfig.get_python_version()}{sys.abiflags}"
BUILD_FLAGS = {"CFLAGS": "-O1 -g -fno-omit-frame-pointer -fsanitize=address -DPOBJ_ASSERTIONS"}
# A fork while other threads allocate can leave the child ASan's own allocator lock, held for ever.
SELECTION = "not fork_while_native_threads"
LEFT_BEHIND = shutil.ignore_patterns(".*", "*.so", "*.egg-info", "__pycache__", "build", "dist")


def runtime_library(name: str) -> str:
    path = execute([*compiler(), f"-print-file-name={name}"], ROOT).output.strip()
    if not Path(path).is_file():
        raise Failed(f"no {name} to preload: use gcc, and install g++ and libasan8")
    return path


def environment() -> dict[str, str]:
    return {
        **BUILD_FLAGS,  # for the extensions that tests compile
        # The sanitizer can only follow C++ exceptions if their library is there when it starts.
        "LD_PRELOAD": " ".join(map(runtime_library, ["libasan.so", "libstdc++.so"])),
        # The interpreter leaks at exit by design. Reports go to files, where neither pytest's
        # capture nor a test that expects its subprocess to fail can lose them.
        "ASAN_OPTIONS": f"detect_leaks=0:allocator_may_return_null=1:log_path='{FOLDER}/report'",
        "PYTHONMALLOC": "debug",
        "PYTHONPATH": str(FOLDER),
    }


def build_copy() -> str:
    require_runtime("address", fresh_folder(FOLDER.name))
    shutil.copytree(ROOT, FOLDER, ignore=LEFT_BEHIND, dirs_exist_ok=True)
    build([sys.executable, "setup.py", "-q", "build_ext", "--inplace"], FOLDER, BUILD_FLAGS)
    # An editable install must not win over the copy, even from another folder.
    where = "from pyobjpreserve import _runtime; print(_runtime.__file__)"
    found = execute([sys.executable, "-c", where], WORK, environment())
    module = Path(found.output.strip())
    if found.status != 0 or FOLDER not in module.parents:
        raise Failed("the copy's extension is not the one that is imported", found.story)
    if b"__asan_report" not in module.read_bytes():
        raise Failed("the copy's extension was built without the sanitizer")
    return ""


def run_tests(paths: Sequence[str]) -> str:
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", SELECTION]
    # A folder of its own: two pytests that exit together race to clean up the default one.
    with tempfile.TemporaryDirectory() as scratch:
        command += [f"--basetemp={scratch}", *paths]
        run = execute(command, FOLDER, environment(), timeout=1200)
    reports = "".join(path.read_text(errors="replace") for path in sorted(FOLDER.glob("report.*")))
    if "ERROR: AddressSanitizer" in reports:
        raise Failed("AddressSanitizer made a report", f"{reports}\n{run.story}")
    summary = run.output.strip().rpartition("\n")[2]
    if run.status != 0:
        raise Failed(summary, run.story)
    return summary


def checks(paths: Sequence[str]) -> list[Check]:
    tests = Check("python tests under asan", lambda: run_tests(paths))
    return [Check("python (build)", build_copy, [tests])]
