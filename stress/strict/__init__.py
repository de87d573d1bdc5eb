"""The library of strict.c, through each way in which a binder can reach a library."""

import contextlib
import ctypes
import functools
import hashlib
import io
import re
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..native.build import CACHE, build, load

HERE = Path(__file__).parent
FLAGS = ["-O1", "-g", "-fvisibility=default", "-I", str(HERE)]
HEADER = (HERE / "strict.h").read_text(encoding="utf-8")
WAYS = [
    "ctypes",
    "ctypes without argtypes",
    *["cffi ABI", "cffi API"] * (sys.version_info >= (3, 14)),
]


@dataclass(frozen=True)
class Library:
    lib: Any
    callback: Callable[[Any], Any]  # makes an int (*)(node *)
    buffer: Callable[[bytes], Any]
    null: Any
    int_type: Any
    double_type: Any
    ffi: Any = None


def _ctype(text: str) -> Any:
    simple = {"void": None, "int": ctypes.c_int, "long": ctypes.c_long}
    outputs = {"node **made": ctypes.c_void_p, "int *width": ctypes.c_int}
    outputs["double *height"] = ctypes.c_double
    if text in outputs:
        return ctypes.POINTER(outputs[text])
    return ctypes.c_void_p if "*" in text else simple[text.split()[0]]


def _with_ctypes(has_argtypes: bool) -> Library:
    lib = ctypes.CDLL(str(build("strict", [HERE / "strict.c"], FLAGS)))
    for result, name, parameters in re.findall(r"^(\w+ \**)(\w+)\((.*)\);", HEADER, re.MULTILINE):
        function = getattr(lib, name)
        function.restype = _ctype(result)
        if has_argtypes:
            function.argtypes = [_ctype(each) for each in parameters.split(", ") if each != "void"]
    callback = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
    return Library(lib, callback, ctypes.create_string_buffer, None, ctypes.c_int, ctypes.c_double)


def _compiled(ffi: Any) -> Any:
    """Build the API-mode module, with a copy of the library inside it."""
    ffi.set_source("_strict", '#include "strict.h"')
    digest = hashlib.sha256((HEADER + sys.version).encode())  # cffi's code depends on the build
    source = CACHE / f"strict-{digest.hexdigest()[:16]}" / "module.c"
    if not source.exists():
        source.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:  # others may be writing it too
            with contextlib.redirect_stdout(io.StringIO()):
                ffi.emit_c_code(str(partial := Path(folder, source.name)))
            partial.replace(source)
    return load("_strict", build("_strict", [source, HERE / "strict.c"], [*FLAGS, "-w"]))


def _with_cffi(is_compiled: bool) -> Library:
    import cffi

    ffi: Any = cffi.FFI()
    ffi.cdef(HEADER)
    if is_compiled:
        module = _compiled(ffi)
        ffi, lib = module.ffi, module.lib
    else:
        lib = ffi.dlopen(str(build("strict", [HERE / "strict.c"], FLAGS)))
    # Threads cannot share the decorator that ffi.callback(type) gives.
    callback = functools.partial(ffi.callback, "int(node *)")
    buffer = functools.partial(ffi.new, "char[]")
    return Library(lib, callback, buffer, ffi.NULL, ffi.typeof("int"), ffi.typeof("double"), ffi)


def library(way: str) -> Library:
    if way.startswith("ctypes"):
        return _with_ctypes(has_argtypes=way == "ctypes")
    return _with_cffi(is_compiled=way == "cffi API")
