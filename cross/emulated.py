"""The targets whose tests run, under an emulator."""

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from .tools import (
    ROOT,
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

TESTS = ("tests/runtime", "tests/tensor", "tests/autograd", "tests/bindings")
PACKAGES = ("numpy", "cffi", "scipy", "cloudpickle", "hypothesis", "pytest", "pytest-run-parallel")
SLOWER = {"POBJ_TEST_TIMEOUT": "600", "OPENBLAS_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": ""}


def _pytest(arguments: Sequence[str]) -> list[str]:
    plugin = ["-p", "_pyobjpreserve_pytest", "--check-native-leaks"]
    patience = ["-o", "faulthandler_timeout=1200"]
    return ["-m", "pytest", "-q", "-rs", *plugin, *patience, *(arguments or TESTS)]


def aarch64(arguments: Sequence[str]) -> None:
    """Linux on Arm: built with gcc, tested under qemu."""
    packages = "gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user"
    compiler, qemu = require("aarch64-linux-gnu-gcc", packages), require("qemu-aarch64", packages)
    prefix, tree = conda_python("linux-aarch64"), copy_of_project("linux-aarch64")
    site = prefix / "lib/python3.14t/site-packages"
    older = ["--platform", "manylinux2014_aarch64"]
    pip_install(site, *older, *wheels_for("manylinux_2_28_aarch64"), *PACKAGES)
    toolchain = Toolchain([compiler], prefix / "include/python3.14t", site / "numpy/_core/include")
    toolchain.build_package(tree, "-flto=auto")
    # On qemu's default processor, which has SVE, plain NumPy's matrix products are wrong.
    machine = [qemu, "-cpu", "neoverse-n1", "-L", "/usr/aarch64-linux-gnu"]
    start = shlex.join([*machine, str(prefix / "bin/python3.14")])
    # Tests start interpreters, and the kernel knows only how to start this script.
    python = prefix / "bin" / "emulated"
    python.write_text(f'#!/bin/sh\nPYTHONEXECUTABLE="$0" exec {start} "$@"\n', encoding="utf-8")
    python.chmod(0o755)
    no_fork = {"POBJ_NO_FORK": "qemu itself aborts in the child of a process that has threads"}
    run(
        [python, *_pytest(arguments)],
        tree,
        SLOWER | no_fork | {"CC": compiler, "PYTHONPATH": str(tree)},
    )


def windows(arguments: Sequence[str]) -> None:
    """Windows on x86-64: built with mingw-w64, tested under Wine."""
    packages = "gcc-mingw-w64-x86-64 wine wine64"
    compiler, wine = require("x86_64-w64-mingw32-gcc", packages), require("wine", packages)
    prefix, tree = conda_python("win-64"), copy_of_project("win-64")
    site = prefix / "Lib/site-packages"
    pip_install(site, *wheels_for("win_amd64"), *PACKAGES, "colorama")
    # Wine's WMI never answers Python's platform module.
    (site / "wine.pth").write_text("import sys; sys.modules['_wmi'] = None\n", encoding="utf-8")
    toolchain = Toolchain(
        # gcc 12 takes mingw's own way of reading the thread's id for an overrun.
        [compiler, "-DPy_GIL_DISABLED", "-Wno-array-bounds"],
        prefix / "include",
        site / "numpy/_core/include",
        ".pyd",
        [prefix / "python314t.dll", "-static", "-pthread"],
    )
    toolchain.build_package(tree)
    # The helpers that the tests would compile for themselves.
    toolchain.build(tree / "probe", *sorted(ROOT.glob("stress/native/*.c")))
    toolchain.build(
        tree / "testing", "-DPOBJ_TESTING", *sources("*"), ROOT / "tests/runtime/hooks.c"
    )
    settings = {
        "WINEPREFIX": str(WORK / "win-64" / "wine"),
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": "ucrtbase=n,b;mscoree=;mshtml=",  # conda's C runtime; no Mono or Gecko
        "WINEPATH": _in_wine(prefix / "Library/bin"),
        "POBJ_PREBUILT": _in_wine(tree),
        "PYTHONPATH": _in_wine(tree),
    }
    sys.stdout.flush()
    # Wine cannot make console handles of files, so Python gets pipes.
    command = shlex.join([wine, str(prefix / "python.exe"), *_pytest(arguments)])
    run(["bash", "-o", "pipefail", "-c", f"true | {command} 2>&1 | cat"], tree, SLOWER | settings)


def _in_wine(path: Path) -> str:
    return "Z:" + str(path).replace("/", "\\")
