"""Python wrappers that live exactly as long as either Python or native code needs them."""

from . import bind, userdata
from ._handles import Handle
from ._include import get_ffi_builder, get_include
from ._object import Object, RefList, RefSet, counts
from ._runtime import Field, Ref, WeakField, WeakRef, drain, live_count

__version__ = "0.3.0"

__all__ = [
    "Field",
    "Handle",
    "Object",
    "Ref",
    "RefList",
    "RefSet",
    "WeakField",
    "WeakRef",
    "bind",
    "counts",
    "drain",
    "get_ffi_builder",
    "get_include",
    "live_count",
    "userdata",
]
