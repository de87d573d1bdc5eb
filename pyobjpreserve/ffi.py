"""The cffi binding of the C API, on the same objects that Python holds. Needs Python 3.14.

``lib`` has every C function that takes no ``PyObject``, and ``ffi`` has their types.
"""

import sys

if sys.version_info < (3, 14):
    raise ImportError(
        "pyobjpreserve.ffi needs Python 3.14 or later, because cffi does not support free-threaded "
        "3.13. On 3.13, use Handle with ctypes, or include pyobjpreserve.h in a C extension and "
        "call pobj_import()."
    )

from ._ffi import ffi, lib
from ._runtime import borrow_cdata, from_cdata, open_cffi_door, to_cdata

__all__ = ["borrow_cdata", "ffi", "from_cdata", "lib", "to_cdata"]

open_cffi_door(ffi.cast("pobj_object *", 0))
