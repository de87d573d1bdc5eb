"""Builds free-threaded CPythons with ThreadSanitizer or with assertions, and keeps them.

The source is Debian's package, from whichever archive this machine's apt uses.
"""

import os
import shutil
import sys
import tarfile
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path

from .checks import ROOT, Failed, build, compiler, execute

# It may be a link to another checkout's.
CACHE = (ROOT / ".dev" / "cpython").resolve()
SOURCE = CACHE / "source"
SUPPRESSIONS = SOURCE / "Tools" / "tsan" / "suppressions_free_threading.txt"
VERSION, SUITE = "3.13", "trixie"
KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
PACKAGES = ("hypothesis", "numpy", "pytest", "pytest-run-parallel", "setuptools")
_fetching = threading.Lock()


@dataclass(frozen=True)
class Interpreter:
    name: str
    configure: tuple[str, ...]

    @property
    def prefix(self) -> Path:
        return CACHE / self.name

    @property
    def python(self) -> Path:
        return self.prefix / "bin" / "python3"


TSAN = Interpreter("tsan", ("--with-thread-sanitizer", "OPT=-O1 -g1"))
DEBUG = Interpreter("debug", ("--with-pydebug", "OPT=-Og -g1"))


def debian_archive() -> str:
    if shutil.which("apt-get") and KEYRING.exists():
        query = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian"]
        if archives := execute(query, ROOT).output.split():
            return archives[0]
    raise Failed(
        f"apt knows no Debian archive: run apt-get update, or unpack the source of CPython "
        f"{VERSION} as {SOURCE}"
    )


def mend(source: Path) -> None:
    """Take out three races that CPython 3.13 has with itself, even without our code."""
    final = " info->flags |= DICTFLAG_FINAL;"  # set on the type anew for each instance
    body = "memset(obj + 1, 0, size - sizeof *obj);"  # a list's lock-free read may see the header
    for name, old, new in [
        ("Objects/typeobject.c", r"memset(obj, '\0', size);", body),
        ("Modules/_ctypes/_ctypes.c", final, f" if (!(info->flags & DICTFLAG_FINAL)){final}"),
        ("Objects/memoryobject.c", "self->exports++", "_Py_atomic_add_ssize(&self->exports, 1)"),
        ("Objects/memoryobject.c", "self->exports--", "_Py_atomic_add_ssize(&self->exports, -1)"),
    ]:
        path = source / name
        path.write_text(path.read_text(encoding="utf-8").replace(old, new), encoding="utf-8")


def fetch_source() -> None:
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as name:
        folder = Path(name)
        # apt gets a list and a state of its own, so that the machine's are left as they are.
        sources = folder / "sources.list"
        sources.write_text(f"deb-src [signed-by={KEYRING}] {debian_archive()} {SUITE} main\n")
        (folder / "lists" / "partial").mkdir(parents=True)
        places = {
            "Etc::SourceList": sources,
            "Etc::SourceParts": "-",
            "State::Lists": folder / "lists",
            "Cache": folder,
        }
        apt = ["apt-get", *(f"-oDir::{key}={place}" for key, place in places.items())]
        for step in (["update", "--error-on=any"], ["source", "-d", f"python{VERSION}"]):
            if (finished := execute([*apt, *step], folder)).status != 0:
                raise Failed("could not fetch the source of CPython", finished.story)
        with tarfile.open(next(folder.glob("*.orig.tar.xz"))) as archive:
            archive.extractall(folder, filter="data")
        mend(unpacked := next(folder.glob("Python-*")))
        unpacked.rename(SOURCE)


def install(interpreter: Interpreter) -> None:
    configure: list[str | Path] = [SOURCE / "configure", f"--prefix={interpreter.prefix}"]
    configure += ["--disable-gil", "--disable-test-modules", "--without-ensurepip"]
    configure += ["--without-static-libpython", f"CC={' '.join(compiler())}"]
    env = {"TSAN_OPTIONS": "report_bugs=0"}
    with tempfile.TemporaryDirectory(dir=CACHE) as name:
        build([*configure, *interpreter.configure], Path(name), env, timeout=1200)
        build(["make", "-s", f"-j{os.process_cpu_count()}"], Path(name), env, timeout=3600)
        # -h skips compiling the whole library, which takes an instrumented Python minutes.
        build(["make", "-s", "install", "COMPILEALL_OPTS=-h"], Path(name), env)


def add_packages(interpreter: Interpreter) -> None:
    target = interpreter.prefix / "lib" / f"python{VERSION}t" / "site-packages"
    pip = [sys.executable, "-m", "pip", "install", "-q", "--only-binary=:all:", "--no-compile"]
    pip += [f"--python-version={VERSION}", f"--abi=cp{VERSION.replace('.', '')}t", "--upgrade"]
    build([*pip, f"--target={target}", *PACKAGES], ROOT)


def provide(interpreter: Interpreter) -> str:
    """Make whatever the cache lacks of this interpreter."""
    with _fetching:
        if not SOURCE.exists():
            fetch_source()
    for step, recipe in ((install, interpreter.configure), (add_packages, PACKAGES)):
        stamp = interpreter.prefix / f"{step.__name__}.done"
        if not stamp.exists() or stamp.read_text() != repr(recipe):
            step(interpreter)
            stamp.write_text(repr(recipe))
    return execute([interpreter.python, "-V"], ROOT).output.strip()
