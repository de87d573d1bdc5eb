"""The targets that need no emulator: other compilers and versions, and ones that are only built."""

import re
import subprocess
import sys
import sysconfig
import tomllib
from collections.abc import Sequence
from pathlib import Path

import numpy

from .tools import (
    EXTENSIONS,
    ROOT,
    WARNINGS,
    WORK,
    Toolchain,
    conda_python,
    copy_of_project,
    pip_install,
    require,
    run,
    sources,
    wheels_for,
)

OWN_HEADERS, NUMPY_HEADERS = Path(sysconfig.get_path("include")), Path(numpy.get_include())
SHORT_TESTS = ("tests/runtime", "tests/autograd", "-k", "not (million or outrun or backlog)")


def clang(arguments: Sequence[str]) -> None:
    """This machine, built with clang and tested."""
    compiler, tree = require("clang", "clang"), copy_of_project("clang")
    suffix = sysconfig.get_config_var("EXT_SUFFIX")
    Toolchain([compiler], OWN_HEADERS, NUMPY_HEADERS, suffix).build_package(tree)
    pytest = [sys.executable, "-m", "pytest", "-q", "--check-native-leaks"]
    run([*pytest, *(arguments or SHORT_TESTS)], tree, {"CC": compiler, "PYTHONPATH": str(tree)})


def _zig(target: str) -> list[str | Path]:
    pip_install(WORK / "zig", "ziglang")
    return [WORK / "zig/ziglang/zig", "cc", "-target", target]


def macos(_: Sequence[str]) -> None:
    """macOS on Arm: compiled and linked with zig."""
    headers = conda_python("osx-arm64") / "include/python3.14t"
    site = WORK / "osx-arm64" / "packages"
    pip_install(site, *wheels_for("macosx_14_0_arm64"), "numpy")
    toolchain = Toolchain(
        _zig("aarch64-macos"),
        headers,
        site / "numpy/_core/include",
        libraries=["-undefined", "dynamic_lookup"],
    )
    toolchain.build_package(copy_of_project("osx-arm64"))


def musl(_: Sequence[str]) -> None:
    """Linux with musl: compiled and linked with zig."""
    toolchain = Toolchain(_zig("x86_64-linux-musl"), OWN_HEADERS, NUMPY_HEADERS)
    toolchain.build_package(copy_of_project("musl"))


def msvc(_: Sequence[str]) -> None:
    """The public header, for clang's MSVC target with no extensions but Microsoft's."""
    folder = WORK / "msvc"
    folder.mkdir(parents=True, exist_ok=True)
    # Microsoft's C library is not here, so these declare the little of it that the header uses.
    stubs = {
        "stdio.h": "extern void *stderr; int fprintf(void *, const char *, ...);",
        "stdlib.h": "void abort(void);",
        "user.c": "#include <pyobjpreserve.h>\nint use(void) { return pobj_import(); }",
    }
    for name, text in stubs.items():
        (folder / name).write_text(text + "\n", encoding="utf-8")
    target = [require("clang", "clang"), "--target=x86_64-pc-windows-msvc", "-ffreestanding"]
    flags = [*target, *WARNINGS, "-pedantic", "-Wgnu", "-I.", "-I", str(ROOT / "c/include")]
    flags += ["-Wno-language-extension-token", "-D__attribute__(x)=GNU_EXTENSION"]
    for language in (["-std=c11"], ["-x", "c++", "-std=c++17"]):
        run([*flags, *language, "-c", "user.c"], folder)


def free_threaded_3_15(_: Sequence[str]) -> None:
    """Free-threaded 3.15: compiled against the headers of 3.15, as they are with no GIL."""
    code = "import sysconfig; print(sysconfig.get_path('include'))"
    command = ["env", "PY=3.15", str(ROOT / "dev"), "run", "python", "-c", code]
    headers = Path(subprocess.check_output(command, text=True).strip())
    toolchain = Toolchain(["cc", "-DPy_GIL_DISABLED"], headers, NUMPY_HEADERS)
    WORK.mkdir(parents=True, exist_ok=True)
    for folders in EXTENSIONS.values():
        toolchain.build(WORK / "3.15t", *WARNINGS, *sources(*folders))


def oldest(arguments: Sequence[str]) -> None:
    """The oldest NumPy and cffi that pyproject.toml allows on this Python, built and tested."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    pins = [re.sub(r">=([\d.]+)[^;]*", r"==\1", need, count=1) for need in project["dependencies"]]
    name = f"oldest-{Path(sys.prefix).name}"
    pip_install(WORK / name / "packages", *pins)
    tree = copy_of_project(name)
    path = {"PYTHONPATH": f"{tree}:{WORK / name / 'packages'}"}
    run([sys.executable, "setup.py", "-q", "build_ext", "--inplace"], tree, path)
    run(
        [sys.executable, "-c", "import numpy, sys; print(sys.version, numpy.__version__)"],
        tree,
        path,
    )
    tests = arguments or ("tests/runtime", "tests/tensor", "tests/autograd")
    run([sys.executable, "-m", "pytest", "-q", "--check-native-leaks", *tests], tree, path)
