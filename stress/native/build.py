"""Compiles a C extension on demand, with ``$CC`` and ``$CFLAGS``, and keeps the result."""

import hashlib
import importlib.util
import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

ROOT = Path(__file__).parents[2]
CACHE = ROOT / ".dev" / "native"
SUFFIX = ".pyd" if sys.platform == "win32" else ".so"


def build(name: str, sources: Sequence[Path], flags: Sequence[str] = ()) -> Path:
    """Return the library, compiling it if a source, a header, a flag or the Python is new."""
    if prebuilt := os.environ.get("POBJ_PREBUILT"):  # by ./dev cross, where no compiler can run
        return Path(prebuilt, f"{name}{SUFFIX}")
    command = [
        *shlex.split(os.environ.get("CC", "cc")),
        *("-std=gnu11", "-shared", "-fPIC", "-pthread", "-fvisibility=hidden", "-Wall", "-Wextra"),
        *(["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []),
        *("-isystem", sysconfig.get_path("include"), "-I", str(ROOT / "c" / "include")),
        *flags,
        *shlex.split(os.environ.get("CFLAGS", "")),
        *map(str, sources),
        *(_windows_flags() if sys.platform == "win32" else []),
    ]
    folders = {ROOT / "c" / "include", *(source.parent for source in sources)}
    headers = sorted(header for folder in folders for header in folder.glob("*.h"))
    digest = hashlib.sha256(repr((command, sys.version)).encode())
    for path in (*sources, *headers):
        digest.update(path.read_bytes())
    library = CACHE / f"{name}-{digest.hexdigest()[:16]}{SUFFIX}"
    if not library.exists():
        _compile(command, library)
    return library


def _windows_flags() -> list[str]:
    """For mingw-w64, whose pthreads the helpers need."""
    free = sysconfig.get_config_var("Py_GIL_DISABLED")
    python = Path(sys.base_prefix, f"python3{sys.version_info.minor}{'t' if free else ''}.dll")
    return [*(["-DPy_GIL_DISABLED"] if free else []), str(python), "-static"]


def _compile(command: list[str], library: Path) -> None:
    CACHE.mkdir(parents=True, exist_ok=True)
    # A sanitizer that is preloaded for Python would report the compiler's own leaks.
    env = {key: value for key, value in os.environ.items() if key != "LD_PRELOAD"}
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:  # others may be building it too
        partial = Path(folder, library.name)
        done = subprocess.run([*command, "-o", partial], env=env, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{shlex.join(command)} failed:\n{done.stderr}")
        if not library.exists():
            partial.replace(library)


def load(name: str, library: Path) -> ModuleType:
    """Load the extension module ``name`` from a library, without entering it in sys.modules."""
    spec = importlib.util.spec_from_file_location(name, library)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
