"""The memory behind tensors."""

import operator

from .._object import Object
from . import _native


class Storage(Object, native="pyobjpreserve.Storage"):
    """The memory that a tensor and its aliases share. A new one is ``nbytes`` of zeros."""

    __module__ = "pyobjpreserve.tensor"

    _last_layer_write: tuple[str, int] | None = None  # its name, and the version that it left

    def __init__(self, nbytes: int = 0) -> None:
        if operator.index(nbytes) not in range(1 << 48):
            raise ValueError(f"a Storage has from 0 bytes to under 256 TiB, not {nbytes}")
        _native.storage_initialize(self, nbytes)

    @property
    def nbytes(self) -> int:
        """Its size."""
        return _native.storage_facts(self)[1]

    def __buffer__(self, flags: int, /) -> memoryview:
        return _native.storage_bytes(self).data

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.nbytes} bytes at {id(self):#x}>"
