"""The libraries that we compare with. They are optional, and live in environments of their own."""

import functools
import importlib
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

from stress.native.build import ROOT, load

NATIVE = Path(__file__).with_name("native")
_VERSION = sysconfig.get_python_version() + sys.abiflags
_HOME = ROOT / ".dev" / "peers"


def install() -> None:
    _install(sys.executable, _VERSION, "torch==2.14.1", "nanobind==3.1.*")
    if old_python := shutil.which("python3.11"):
        _install(old_python, "paddle", "paddlepaddle==3.3.1", "setuptools")
    else:
        print("Paddle needs python3.11 on PATH; leaving it out")


def _install(python: str, name: str, *packages: str) -> None:
    if not (_HOME / name).exists():
        subprocess.run([python, "-m", "venv", _HOME / name], check=True)
    subprocess.run(
        [_HOME / name / "bin/python", "-m", "pip", "install", "-q", *packages], check=True
    )


def paddle_python() -> str | None:
    python = _HOME / "paddle/bin/python"
    return str(python) if python.exists() else None


def _import(name: str) -> Any:
    packages = _HOME / _VERSION / "lib" / f"python{_VERSION}" / "site-packages"
    if not (packages / name).exists():
        return None
    if str(packages) not in sys.path:
        sys.path.append(str(packages))  # last, so that both sides use our NumPy
    return importlib.import_module(name)


@functools.cache
def torch() -> Any:
    """PyTorch, or None."""
    module = _import("torch")
    if module is not None:
        module.set_num_threads(1)
    return module


@functools.cache
def nanobind() -> Any:
    """The module of ``native/nanobind_peer.cpp``, or None."""
    package = _import("nanobind")
    if package is None:
        return None
    home, source = Path(package.__file__).parent, NATIVE / "nanobind_peer.cpp"
    library = _HOME / f"nanobind_peer-{_VERSION}.so"
    newest = max(path.stat().st_mtime for path in NATIVE.iterdir())
    if not library.exists() or library.stat().st_mtime < newest:
        command = [
            os.environ.get("CXX", "c++"),
            "-std=c++17",
            "-O3",
            "-DNDEBUG",
            "-shared",
            "-fPIC",
        ]
        command += ["-fvisibility=hidden", "-fno-strict-aliasing", "-fno-stack-protector"]
        command += ["-DNB_FREE_THREADED"] if "t" in sys.abiflags else []
        folders = sysconfig.get_path("include"), home / "include", home / "ext/robin_map/include"
        command += [f"-I{folder}" for folder in folders]
        subprocess.run([*command, source, home / "src/nb_combined.cpp", "-o", library], check=True)
    return load("nanobind_peer", library)
