"""Loads a library through cffi, or else through ctypes, so that one example can show both.

A binding of your own would choose one of them, and need none of this. Free-threaded 3.13 has no
cffi. Set EXAMPLES_WITH_CTYPES=1 to use ctypes elsewhere too.
"""

import ctypes
import ctypes.util
import os
import re
import sys
from collections.abc import Buffer
from typing import Any

WITH_CFFI = sys.version_info >= (3, 14) and not os.environ.get("EXAMPLES_WITH_CTYPES")

if WITH_CFFI:
    import cffi

    ffi = cffi.FFI()
    typeof, new, callback, string = ffi.typeof, ffi.new, ffi.callback, ffi.string

    def _open(path: str, declarations: str) -> Any:
        (own := cffi.FFI()).cdef(declarations)
        return own.dlopen(path)

    def read(pointer: Any, size: int) -> bytes:
        return ffi.buffer(ffi.cast("char *", pointer), size)[:]

    def address(data: bytes) -> int:
        return int(ffi.cast("size_t", ffi.from_buffer(data)))

    def writable(buffer: Buffer) -> Any:
        return ffi.from_buffer(buffer, require_writable=True)

else:
    string, read = bytes, ctypes.string_at
    typeof = {
        "void": None,
        "int": ctypes.c_int,
        "unsigned": ctypes.c_uint,
        "long long": ctypes.c_longlong,
        "size_t": ctypes.c_size_t,
        "double": ctypes.c_double,
        "const char *": ctypes.c_char_p,
        "void *": ctypes.c_void_p,
        "void **": ctypes.POINTER(ctypes.c_void_p),
        "unsigned *": ctypes.POINTER(ctypes.c_uint),
        "size_t[2]": ctypes.c_size_t * 2,
    }.__getitem__

    def _types(result: str, parameters: str) -> list[Any]:
        named = re.findall(r"(const char \*|long long|\w+ \*+|\w+)[^,]*", parameters)
        return [typeof(result.strip()), *(typeof(each) for each in named if each != "void")]

    def _open(path: str, declarations: str) -> Any:
        lib = ctypes.CDLL(path)
        for result, name, parameters in re.findall(r"([^;]+?)(\w+)\((.*?)\);", declarations, re.S):
            function = getattr(lib, name)
            function.restype, *function.argtypes = _types(result, parameters)
        return lib

    def new(kind: Any, items: list[int]) -> Any:
        return kind(*items)

    def callback(signature: str) -> Any:
        return ctypes.CFUNCTYPE(*_types(*signature.removesuffix(")").split("(")))

    def address(data: bytes) -> int:
        return ctypes.cast(ctypes.c_char_p(data), ctypes.c_void_p).value

    def writable(buffer: Buffer) -> Any:
        return (ctypes.c_char * memoryview(buffer).nbytes).from_buffer(buffer)


def load(name: str, declarations: str) -> Any:
    """Return the library, with the functions that these lines of C declare."""
    if (path := ctypes.util.find_library(name)) is None:
        raise ImportError(f"lib{name} is not installed")
    return _open(path, declarations)
