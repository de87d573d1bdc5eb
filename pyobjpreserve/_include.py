"""What another package needs in order to build against this one."""

import os
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import cffi


def get_include() -> str:
    """Return the folder that holds ``pyobjpreserve.h``."""
    return os.path.join(os.path.dirname(os.path.abspath(__file__)), "include")


def get_ffi_builder() -> "cffi.FFI":
    """Return the cffi builder of the C API, for your own builder to ``include()``.

    Your module then shares ``pobj_object *`` and the other types with ``pyobjpreserve.ffi``.
    """
    if sys.version_info < (3, 14):
        raise ImportError(
            "get_ffi_builder() needs Python 3.14 or later, because cffi does not support "
            "free-threaded 3.13. On 3.13, include pyobjpreserve.h in a C extension and call "
            "pobj_import()."
        )
    from ._ffi_builder import make_builder

    return make_builder(get_include())
