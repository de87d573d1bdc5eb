"""The cffi binding of the C API, on the same objects that Python holds. Needs Python 3.14."""

import sys
from typing import Any

from . import _runtime
from ._object import Object

if sys.version_info < (3, 14):
    raise ImportError(
        "pyobjpreserve.ffi needs Python 3.14 or later, because cffi does not support free-threaded "
        "3.13. On 3.13, include pyobjpreserve.h in a C extension and call pobj_import()."
    )

from ._ffi import ffi, lib

__all__ = ["ffi", "from_cdata", "lib", "to_cdata"]

_POINTER = ffi.typeof("pobj_object *")
_ADDRESS = ffi.typeof("uintptr_t")


def to_cdata(obj: Object) -> Any:
    """Return a ``pobj_object *`` that owns one strong reference until the cdata is dropped."""
    # The Ref is the reference, and the destructor drops it on an attached thread. A reset() would
    # count as a native use of obj, which keeps garbage for one more collection.
    held = [_runtime.Ref(obj)]
    return ffi.gc(ffi.cast(_POINTER, _runtime.address_of(obj)), lambda _: held.clear())


def from_cdata(ptr: Any, steal: bool = False) -> Any:
    """Return the one wrapper of a ``pobj_object *``, or None for NULL.

    With ``steal=True`` the caller's reference is taken over, also if wrapping fails.
    """
    if not isinstance(ptr, ffi.CData) or not (ffi.typeof(ptr) is _POINTER or _is_null(ptr)):
        found = ffi.typeof(ptr).cname if isinstance(ptr, ffi.CData) else type(ptr).__name__
        raise TypeError(f"from_cdata() needs a cdata 'pobj_object *', not {found!r}")
    if not ptr:
        return None
    return _runtime.wrap_address(int(ffi.cast(_ADDRESS, ptr)), steal)


def _is_null(ptr: Any) -> bool:
    return ffi.typeof(ptr) is ffi.typeof(ffi.NULL) and not ptr
