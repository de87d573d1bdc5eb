"""What the targets share: running commands, foreign Pythons, and compiling the package."""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WORK = ROOT / ".dev" / "cross"
WARNINGS = ("-Wall", "-Wextra", "-Werror")
EXTENSIONS = {"_runtime": ("core", "tensor", "python", "handles"), "tensor/_native": ("autograd",)}
_LEFT_BEHIND = shutil.ignore_patterns(".*", "*.so", "*.egg-info", "__pycache__", "build", "dist")

type Command = Sequence[str | Path]


def run(command: Command, folder: Path = ROOT, env: Mapping[str, str] | None = None) -> None:
    words = [str(word) for word in command]
    if subprocess.run(words, cwd=folder, env={**os.environ, **(env or {})}).returncode:
        raise SystemExit(f"cross: this failed, in {folder}:\n{shlex.join(words)}")


def require(program: str, packages: str) -> str:
    if not (path := shutil.which(program)):
        raise SystemExit(
            f"cross: {program} is missing. On Debian or Ubuntu: apt install {packages}"
        )
    return path


def pip_install(folder: Path, *arguments: str) -> None:
    """Into a folder of its own, once."""
    done = folder / ".installed"
    if not done.exists() or done.read_text(encoding="utf-8") != repr(arguments):
        options = ["-qq", "--upgrade", "--only-binary", ":all:", "--no-compile", "--target"]
        run([sys.executable, "-m", "pip", "install", *options, folder, *arguments])
        done.write_text(repr(arguments), encoding="utf-8")


def wheels_for(platform: str) -> list[str]:
    """The options with which pip takes another platform's wheels for 3.14t."""
    return ["--platform", platform, "--python-version", "3.14", "--abi", "cp314t"]


def conda_python(platform: str) -> Path:
    """The prefix of conda-forge's free-threaded Python 3.14 for a platform."""
    prefix = WORK / platform / "python"
    if not any(prefix.glob("conda-meta/python-3*")):
        tool = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
        if tool is None:
            raise SystemExit("cross: install micromamba, mamba or conda, to fetch a foreign Python")
        options = ["-q", "-y", "--override-channels", "-c", "conda-forge", "--platform", platform]
        versions = {"CONDA_OVERRIDE_OSX": "14.0", "CONDA_OVERRIDE_GLIBC": "2.28"}
        run([tool, "create", *options, "-p", prefix, "python=3.14.*=*_cp314t"], env=versions)
    return prefix


def copy_of_project(name: str) -> Path:
    tree = WORK / name / "tree"
    shutil.rmtree(tree, ignore_errors=True)
    return Path(shutil.copytree(ROOT, tree, ignore=_LEFT_BEHIND))


def sources(*folders: str) -> list[Path]:
    return [path for folder in folders for path in sorted(ROOT.glob(f"c/{folder}/*.c"))]


@dataclass(frozen=True)
class Toolchain:
    compiler: Command
    python_headers: Path
    numpy_headers: Path
    suffix: str = ".so"
    libraries: Command = ()

    def build(self, library: Path, *arguments: str | Path) -> None:
        headers: Command = ["-I", ROOT / "c/include", "-isystem", self.python_headers]
        flags: Command = [
            "-std=gnu11",
            "-O2",
            "-shared",
            "-fPIC",
            *headers,
            "-isystem",
            self.numpy_headers,
        ]
        output = library.with_name(library.name + self.suffix)
        run([*self.compiler, *flags, *arguments, *self.libraries, "-o", output])

    def build_package(self, tree: Path, *flags: str) -> None:
        """Both extensions and the cffi binding, in a copy of the project."""
        from pyobjpreserve import get_ffi_builder

        package = tree / "pyobjpreserve"
        for name, folders in EXTENSIONS.items():
            self.build(package / name, *WARNINGS, "-fvisibility=hidden", *flags, *sources(*folders))
        get_ffi_builder().emit_c_code(str(tree / "_ffi.c"))
        self.build(package / "_ffi", "-w", tree / "_ffi.c")
