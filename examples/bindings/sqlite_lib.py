"""The functions of libsqlite3 that sqlite.py uses, through cffi or else through ctypes.

Set SQLITE_WITH_CTYPES=1 to use ctypes even where cffi would do. Free-threaded 3.13 has no cffi.
"""

import ctypes
import ctypes.util
import os
import sys
from typing import Any

PATH = ctypes.util.find_library("sqlite3")
if PATH is None:
    raise ImportError("libsqlite3 is not installed")

# The result, then the parameters: pointer, string, int, long long, double or void.
SIGNATURES = {
    "open_v2": "ispis", "close": "ip", "errmsg": "sp", "db_mutex": "pp", "memory_used": "l",
    "mutex_enter": "vp", "mutex_leave": "vp", "prepare_v2": "ipsipp", "finalize": "ip",
    "step": "ip", "column_count": "ip", "column_value": "ppi",
    "bind_null": "ipi", "bind_int64": "ipil", "bind_double": "ipid", "bind_text": "ipisil",
    "value_type": "ip", "value_int64": "lp", "value_double": "dp", "value_blob": "pp",
    "value_bytes": "ip", "create_function": "ipsiilppp", "user_data": "lp",
    "context_db_handle": "pp", "result_null": "vp", "result_int64": "vpl",
    "result_double": "vpd", "result_text": "vpsil", "result_error": "vpsi",
}  # fmt: skip

lib: Any
if sys.version_info >= (3, 14) and not os.environ.get("SQLITE_WITH_CTYPES"):
    import cffi

    ffi = cffi.FFI()
    names = ["void *", "const char *", "int", "long long", "double", "void"]
    for name, codes in SIGNATURES.items():
        result, *parameters = (names["psildv".index(code)] for code in codes)
        ffi.cdef(f"{result} sqlite3_{name}({', '.join(parameters) or 'void'});")
    lib, NULL, string = ffi.dlopen(PATH), ffi.NULL, ffi.string
    sql_function = ffi.callback("void(void *, int, void **)")

    def new_cell() -> Any:
        return ffi.new("void **")

    def read(pointer: Any, size: int) -> bytes:
        return ffi.buffer(pointer, size)[:]

else:
    lib, NULL, string, read = ctypes.CDLL(PATH), None, bytes, ctypes.string_at
    pointer, new_cell = ctypes.c_void_p, ctypes.c_void_p * 1
    types = [pointer, ctypes.c_char_p, ctypes.c_int, ctypes.c_longlong, ctypes.c_double, None]
    for name, codes in SIGNATURES.items():
        function = getattr(lib, f"sqlite3_{name}")
        result, *parameters = (types["psildv".index(code)] for code in codes)
        function.restype, function.argtypes = result, parameters
    sql_function = ctypes.CFUNCTYPE(None, pointer, ctypes.c_int, ctypes.POINTER(pointer))
