"""Prints the table of docs/comparison.md: ./dev run python examples/comparison/run.py."""

import subprocess
import sys
import sysconfig
import tempfile
from importlib.metadata import version
from pathlib import Path

import nanobind
import pybind11

HERE = Path(__file__).resolve().parent
BINDINGS = {
    "`ffi.gc`": "WithGc",
    "`weakref.finalize`": "WithFinalize",
    "nanobind": "with_nanobind",
    "pybind11": "with_pybind11",
    "pyobjpreserve": "WithHandle",
}
# Each case, with its description and the number of objects that it makes.
CASES = {
    "dropped": ("A parent and its child are dropped", 2),
    "call_after_close": ("A call comes after `close()`", 1),
    "two_calls": ("Two threads call at once", 1),
    "close_during_call": ("One thread closes during another's call", 1),
    "cycle": ("A parent and its child refer to each other", 2000),
    "parent_closed": ("A parent is closed before its child", 2),
    "fork": ("A forked process drops an inherited object", 1),
}


def build(folder: str) -> None:
    def compile_to(name: str, compiler: str, *arguments: str | Path) -> None:
        command = [compiler, "-shared", "-fPIC", "-o", f"{name}.so", *arguments]
        subprocess.run(command, cwd=folder, check=True)

    compile_to("library", "cc", HERE / "library.c")
    peer = ["-std=c++17", f"-I{sysconfig.get_path('include')}", HERE / "peers.cpp", "./library.so"]
    compile_to("with_pybind11", "c++", *peer, f"-I{pybind11.get_include()}")
    home = Path(nanobind.include_dir()).parent
    flags = ["-DNB_FREE_THREADED", f"-I{home}/include", f"-I{home}/ext/robin_map/include"]
    compile_to("with_nanobind", "c++", *peer, *flags, home / "src" / "nb_combined.cpp")


def outcome(folder: str, binding: str, case: str, objects: int) -> str:
    command = [sys.executable, HERE / "cases.py", binding, case]
    done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True, check=True)
    said = done.stdout.split()
    if "misuse" in said:
        return "misuse"
    if said.count("freed") != objects:
        return "leak" if said.count("freed") < objects else "freed in both"
    return "right"


def main() -> None:
    print(sys.version, *(f"{name} {version(name)}" for name in ("cffi", "nanobind", "pybind11")))
    with tempfile.TemporaryDirectory() as folder:
        build(folder)
        print("| Case |", " | ".join(BINDINGS), "|\n|" + " --- |" * (len(BINDINGS) + 1))
        for case, (description, objects) in CASES.items():
            row = [outcome(folder, binding, case, objects) for binding in BINDINGS.values()]
            print("|", " | ".join([description, *row]), "|", flush=True)


if __name__ == "__main__":
    main()
